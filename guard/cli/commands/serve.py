"""Serve a run's live page and Prometheus metrics, watch its GPUs and send notifications.

The daemon is a process of its own that follows the run directory, so it can be started, killed and
restarted at any time. Its HTTP side is read-only.
"""

import argparse
import logging
import math
import os
from pathlib import Path

from fp8guard.daemon.settings import (
    DEFAULT_PORT,
    GRAFANA_VARIABLE,
    HOST_VARIABLE,
    MAX_LAYERS,
    WEBHOOK_VARIABLE,
    Settings,
    default_host,
)
from fp8guard.errors import GuardError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("root", metavar="DIR", type=Path, help="a run directory, or a folder of them")
    add("--port", type=int, default=DEFAULT_PORT, help="default: %(default)s; 0 picks a free one")
    add(
        "--host", default=default_host(), help=f"the address to bind (default: ${HOST_VARIABLE} or 127.0.0.1)"
    )
    add(
        "--max-layers",
        type=int,
        default=MAX_LAYERS,
        metavar="N",
        help="export series for the worst N layers of a run (default: %(default)s)",
    )
    add(
        "--stall-seconds",
        type=float,
        metavar="S",
        help="call a run stalled after S seconds without a step (default: 60, more if its steps are slow)",
    )
    add("--gpus-only", action="store_true", help="watch only this node's GPUs; for a job's other nodes")
    add(
        "--webhook-url",
        default=os.environ.get(WEBHOOK_VARIABLE),
        metavar="URL",
        help=f"post incidents to this Slack-compatible webhook (default: ${WEBHOOK_VARIABLE})",
    )
    add(
        "--grafana-url",
        default=os.environ.get(GRAFANA_VARIABLE),
        metavar="URL",
        help=f"annotate incidents in this Grafana (default: ${GRAFANA_VARIABLE})",
    )
    add("--systemd-unit", action="store_true", help="print a systemd unit that runs this command, and exit")


def run(args: argparse.Namespace) -> int:
    if args.max_layers < 0:
        raise GuardError(f"--max-layers must be 0 or more, not {args.max_layers}.")
    if args.stall_seconds is not None and not 0 < args.stall_seconds < math.inf:
        raise GuardError(f"--stall-seconds must be a positive number, not {args.stall_seconds}.")
    settings = Settings(
        root=args.root,
        max_layers=args.max_layers,
        stall_seconds=args.stall_seconds,
        gpus_only=args.gpus_only,
        webhook_url=args.webhook_url,
        grafana_url=args.grafana_url,
    )
    if args.systemd_unit:
        from fp8guard.daemon.systemd import unit

        print(unit(settings, args.host, args.port), end="")
        return 0
    from fp8guard.record.summary import printable

    root = printable(str(args.root))
    if not args.root.is_dir():
        problem = "is not a directory" if args.root.exists() else "does not exist"
        raise GuardError(
            f"{root} {problem}. Give a run directory or a folder of runs; an empty folder is watched "
            "until a run appears."
        )
    from fp8guard.daemon.listener import listen, url_of
    from fp8guard.daemon.service import Service, stop_on_signals

    logging.basicConfig(format="fp8guard: %(message)s")
    logging.getLogger("fp8guard.daemon").setLevel(logging.INFO)
    stop = stop_on_signals()
    with listen(args.host, args.port) as listener, Service(settings, listener):
        print(f"serving {root} at {url_of(listener)} (metrics at /metrics)", flush=True)
        stop.wait()
    return 0
