"""Compare two runs or logs: the loss gap and its uncertainty, with speed and memory where known.

Give the baseline first, such as the BF16 run. Each may be anything that `fp8guard replay` reads.
"""

import argparse
import json
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "In the JSON, `verdict` is `b_worse`, `b_better`, `same`, `within_noise`, `nonfinite` (a run ends "
        "in NaN or Inf) or `too_short` (under 8 shared points). `loss` covers the last fifth of the shared "
        "points, and at least 16. It has the means `a` and `b`, `gap` (B minus A), `relative_gap`, "
        "`noise`, `standard_error`, `margin` and `consistent`. `overall_loss` is the same over all shared "
        "points. `nonfinite` counts each run's non-finite losses, which the means leave out. `validation` "
        "has the loss, the perplexity and their gaps at the last shared evaluation. `tokens_per_second`, "
        "`step_seconds`, `mfu` and `memory_bytes` have each run's median (for memory, its peak) and their "
        "`ratio`. `run_names` names each side that is a run directory. What is unknown is null, and "
        "non-finite numbers are strings."
    )
    parser.add_argument("a", metavar="A", help="the baseline run or log")
    parser.add_argument("b", metavar="B", help="the run or log to judge")
    parser.add_argument(
        "--loss-column",
        metavar="NAME",
        action="append",
        help="the series that is the training loss; give it twice if A and B differ",
    )
    parser.add_argument(
        "-o", "--output", dest="plot", metavar="FILE", type=Path, help="also write the plots as one HTML file"
    )
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> int:
    from fp8guard.errors import GuardError
    from fp8guard.logs import refuse_to_overwrite
    from fp8guard.record.jsonfiles import jsonable
    from fp8guard.record.summary import printable
    from fp8guard.report.comparison import compare, plot_page, read_curves, summary_lines
    from fp8guard.report.run import write_page

    columns = args.loss_column or [None]
    if len(columns) > 2:
        raise GuardError("give --loss-column once for both runs, or twice: for A and for B.")
    if args.plot:
        refuse_to_overwrite(args.plot, [args.a, args.b])
    a, b = read_curves(args.a, columns[0]), read_curves(args.b, columns[-1])
    result = compare(a, b)
    if args.plot:
        write_page(plot_page(a, b, result), args.plot)
    if args.json:
        print(json.dumps(jsonable(result)))
    else:
        print("\n".join(map(printable, summary_lines(result))))
        if args.plot:
            print(f"Wrote {args.plot}")
    return 0
