"""Export the Grafana dashboards with a Prometheus setup, or push them to a running Grafana."""

import argparse
import json
import os
import re
import shlex
import sys
from pathlib import Path

from fp8guard.daemon.settings import GRAFANA_VARIABLE
from fp8guard.dashboards import bundle
from fp8guard.dashboards.grafana import TOKEN_VARIABLE, Grafana, GrafanaError
from fp8guard.errors import GuardError


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(required=True, metavar="ACTION")
    about = "Write the dashboards, alert rules, provisioning files and a compose file to a folder."
    export = actions.add_parser("export", help=about, description=about)
    export.set_defaults(action=_export)
    add = export.add_argument
    add("folder", metavar="DIR", type=Path, nargs="?", default="monitoring", help="default: %(default)s")
    add(
        "--target",
        action="append",
        metavar="HOST:PORT",
        help=f"a daemon to scrape; repeat it for more (default: {bundle.TARGET})",
    )
    for server, port in (("prometheus", bundle.PROMETHEUS_PORT), ("grafana", bundle.GRAFANA_PORT)):
        add(f"--{server}-port", type=int, default=port, metavar="N", help="default: %(default)s")
    add("--runbook-url", metavar="URL", help="where your team reads docs/runbook.md; alerts then link to it")
    add("--force", action="store_true", help="replace files that differ")

    about = f"Create or update the dashboards in a running Grafana, with the token in ${TOKEN_VARIABLE}."
    push = actions.add_parser("push", help=about, description=about)
    push.set_defaults(action=_push)
    add = push.add_argument
    add("--url", help=f"Grafana's root (default: ${GRAFANA_VARIABLE})")
    add(
        "--folder",
        default=bundle.FOLDER_UID,
        metavar="UID",
        help="the Grafana folder, created if it is missing (default: %(default)s)",
    )
    add(
        "--prometheus-url",
        metavar="URL",
        help="also create a data source for this Prometheus, as Grafana reaches it; needs the Admin role",
    )
    for action in (export, push):
        action.add_argument("--json", action="store_true", help="print the result as JSON")


def run(args: argparse.Namespace) -> int:
    try:
        args.action(args)
    except (bundle.ExportError, GrafanaError) as error:
        raise GuardError(str(error)) from None
    return 0


def _export(args: argparse.Namespace) -> None:
    targets = args.target or [bundle.TARGET]
    texts = bundle.files(targets, args.prometheus_port, args.grafana_port, args.runbook_url)
    bundle.export(args.folder, texts, force=args.force)
    url = f"http://127.0.0.1:{args.grafana_port}/"
    if args.json:
        print(json.dumps({"folder": str(args.folder), "files": list(map(str, texts)), "url": url}, indent=2))
    else:
        compose = shlex.quote(str(args.folder / "compose.yaml"))
        print(f"{len(texts)} files are in {args.folder}. With `fp8guard serve` running, start the servers:")
        print(f"  docker compose -f {compose} up -d\nThen open {url}")


def _push(args: argparse.Namespace) -> None:
    if not (url := args.url or os.environ.get(GRAFANA_VARIABLE)):
        raise GuardError(f"no Grafana is named. Give --url or set ${GRAFANA_VARIABLE}.")
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,40}", args.folder):
        raise GuardError(f"--folder is a uid of up to 40 letters, digits, - and _, not {args.folder!r}.")
    if args.prometheus_url is not None and not re.fullmatch(r"https?://[^\s@/]+(/\S*)?", args.prometheus_url):
        raise GuardError("--prometheus-url must be like http://127.0.0.1:9090, without a user or password.")
    grafana, items = Grafana(url, lambda text: print(f"fp8guard: {text}", file=sys.stderr)), []

    def report(kind: str, uid: str, outcome: str, page: str) -> None:
        items.append({"kind": kind, "uid": uid, "outcome": outcome, "url": grafana.url + page})
        if not args.json:  # at once, so that a failure shows what went before it
            print(f"{outcome:12}{kind:11}{grafana.url}{page}", flush=True)

    report("folder", args.folder, grafana.put_folder(args.folder, args.folder), f"dashboards/f/{args.folder}")
    source_uid = None
    if args.prometheus_url:
        source = bundle.datasource(args.prometheus_url)
        source_uid = source["uid"]
        page = f"connections/datasources/edit/{source_uid}"
        report("datasource", source_uid, grafana.put_datasource(source), page)
    for dashboard in bundle.dashboards(source_uid):
        uid = dashboard["uid"]
        report("dashboard", uid, grafana.put_dashboard(dashboard, args.folder), f"d/{uid}")
    if args.json:
        print(json.dumps({"items": items}, indent=2))
    elif any(item["outcome"] == "provisioned" for item in items):
        print("Grafana reads provisioned dashboards from files. Update those with `fp8guard grafana export`.")
