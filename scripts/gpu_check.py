"""Run the tests marked `gpu` and print a short table, then time a 1B model and run the fault benchmark.

The GPU machine needs torch, numpy and PyYAML, and no installation of fp8guard. If it has no network or
lacks other packages, run `--prepare` in a development checkout first and copy the bundle along.
The tests of MXFP8 and NVFP4 layers need a Blackwell GPU and its own compiled torchao. Those of torchtitan's
layers also need torchtitan and a nightly torchao.

Exit code: 0 if tests ran and nothing failed, 1 if not, 2 without a GPU.
"""

import argparse
import collections
import importlib.metadata
import importlib.util
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
PURE_WHEELS = (
    *("transformer-engine", "einops", "packaging", "torchao", "nvidia-ml-py", "prometheus-client", "tqdm"),
    *("charset-normalizer", "pytest", "pluggy", "iniconfig", "pygments"),
)
BENCHMARKS = (["gpu.py"], ["faults.py", "--only-guarded", "--no-healthy", "--seeds", "0"])
KERNELS = """
from fp8guard.hooks import reference
print("on the reference kernels, so its own kernels are not tested" if reference.install() else "compiled")
"""
# pydantic has no pure-Python wheel, and only the rule loader needs it. This takes the loader's place.
PREPARED_LOADER = """
import pickle
from pathlib import Path


class Loader:
    def __init__(self):
        self.packs = pickle.loads(Path({packs!r}).read_bytes())

    def load(self, source):
        return self.packs.get(source) or self.parse("")

    def parse(self, text):
        for rules in self.packs.values():
            if rules.dump() == text:
                return rules
        import pytest

        pytest.skip("its rules are not in the bundle, and reading YAML rules needs pydantic")
"""


def present(module):
    return importlib.util.find_spec(module) is not None


def pack_sources():
    """What the prepared packs were made from, to notice a stale bundle."""
    files = sorted([*(ROOT / "rules").glob("*.py"), *(ROOT / "rules/packs").glob("*.yaml")])
    return b"".join(path.read_bytes() for path in files)


def prepare_packs(bundle):
    from fp8guard.rules import load_rules, pack_names

    bundle.mkdir(parents=True, exist_ok=True)
    (bundle / "packs.pickle").write_bytes(pickle.dumps({name: load_rules(name) for name in pack_names()}))
    (bundle / "packs.source").write_bytes(pack_sources())


def prepare_wheels(bundle):
    installed = {
        dist.name.lower().replace("_", "-"): dist.version for dist in importlib.metadata.distributions()
    }
    pins = [f"{name}=={installed[name]}" if name in installed else name for name in PURE_WHEELS]
    options = ["--quiet", "--upgrade", "--no-deps", "--no-compile", "--only-binary=:all:", "--platform=any"]
    for pin in pins:
        target = bundle / "wheels" / pin.partition("=")[0]
        subprocess.run(
            [sys.executable, "-m", "pip", "install", *options, "--target", target, pin], check=True
        )


def link_bundle(view, bundle):
    """Lend what the machine lacks. Its own packages, such as a compiled TE, always come first."""
    for wheel in sorted(bundle.glob("wheels/*")):
        try:
            importlib.metadata.version(wheel.name)
        except importlib.metadata.PackageNotFoundError:
            for entry in wheel.iterdir():
                if not (view / entry.name).exists():
                    (view / entry.name).symlink_to(entry)
            yield wheel.name


def link_package(view, bundle):
    """Make this checkout importable as fp8guard, and say where its rules come from."""
    package = view / "fp8guard"
    (package / "rules").mkdir(parents=True)
    for entry in (*(ROOT / "guard").iterdir(), ROOT / "hooks", ROOT / "dashboards"):
        (package / entry.name).symlink_to(entry)
    for entry in (ROOT / "rules").iterdir():
        if entry.name != "__pycache__":
            (package / "rules" / entry.name).symlink_to(entry)
    if present("pydantic"):
        return "read from YAML"
    source = bundle / "packs.source"
    fresh = source.exists() and source.read_bytes() == pack_sources()
    packs = bundle / "packs.pickle" if fresh else view / "no-packs.pickle"
    if not fresh:
        packs.write_bytes(pickle.dumps({}))
    (package / "rules/loader.py").unlink()
    (package / "rules/loader.py").write_text(PREPARED_LOADER.format(packs=str(packs)))
    if fresh:
        return "no pydantic, so the packs come ready-parsed from the bundle; tests of other rule files skip"
    return "no pydantic and no up-to-date bundle, so every test that reads rules skips; see --prepare"


def outcome(case):
    """The verdict and its reason, from one test of a JUnit report."""
    for problem in (*case.findall("failure"), *case.findall("error")):
        missing = re.search(r"No module named '(?!fp8guard|tests)([^']+)'", problem.text or "")
        if missing and problem.get("message") == "collection failure":
            return "skipped", f"needs {missing[1]}"
        return "FAILED", problem.get("message", "").partition("\n")[0]
    skipped = case.find("skipped")
    return ("passed", "") if skipped is None else ("skipped", skipped.get("message", ""))


def print_table(report):
    """One line for each test function and outcome. Returns the count of each verdict."""
    rows, totals = collections.Counter(), collections.Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        verdict, reason = outcome(case)
        name = f"{case.get('classname', '').rpartition('.')[2]} {case.get('name').partition('[')[0]}"
        rows[name.strip(), verdict, reason[:100]] += 1
        totals[verdict] += 1
    width = max((len(name) for name, _, _ in rows), default=0)
    for (name, verdict, reason), count in rows.items():
        print(f"{name:<{width}}  {count:>3} {verdict:<7}  {reason}".rstrip())
    print("\n" + (", ".join(f"{count} {verdict}" for verdict, count in totals.items()) or "No test ran."))
    return totals


def run_tests(files, bundle, benchmarks=()):
    with tempfile.TemporaryDirectory() as scratch:
        view, report = Path(scratch, "view"), Path(scratch, "report.xml")
        print(f"Rules: {link_package(view, bundle)}")
        print(f"From the bundle: {', '.join(link_bundle(view, bundle)) or 'nothing'}")
        path = os.pathsep.join(filter(None, [str(view), os.environ.get("PYTHONPATH")]))
        environment = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", **os.environ, "PYTHONPATH": path}
        probe = subprocess.run(
            [sys.executable, "-c", KERNELS], env=environment, capture_output=True, text=True
        )
        print(f"Transformer Engine: {(probe.stdout or probe.stderr).strip().splitlines()[-1]}")
        options = ["-q", "-m", "gpu", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
        command = [sys.executable, "-m", "pytest", *options, f"--junitxml={report}", *files]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        if not report.exists():
            print(f"pytest did not finish:\n{result.stdout}{result.stderr}", file=sys.stderr)
            return 1
        print()
        totals = print_table(report)
        for script, *arguments in benchmarks:
            print(f"\nbenchmarks/{script}", flush=True)
            command = [sys.executable, ROOT / "benchmarks" / script, *arguments]
            totals["missed"] += bool(subprocess.run(command, cwd=ROOT, env=environment).returncode)
    if totals["FAILED"]:
        print(result.stdout, file=sys.stderr)
    failed = totals["FAILED"] or totals["missed"] or result.returncode not in (0, 1)
    return 0 if totals["passed"] and not failed else 1


def describe_machine():
    """Print what the tests will run on. Returns whether there is a GPU."""
    if not present("torch"):
        print("No GPU check ran: torch is not installed.", file=sys.stderr)
        return False
    import torch

    if not torch.cuda.is_available():
        print(f"No GPU check ran: torch {torch.__version__} finds no CUDA device.", file=sys.stderr)
        return False
    capability = ".".join(map(str, torch.cuda.get_device_capability()))
    print(
        f"GPU: {torch.cuda.device_count()} x {torch.cuda.get_device_name()}, compute capability {capability}"
    )
    print(f"torch: {torch.__version__}")
    for library in ("torchao", "torchtitan"):
        print(f"{library}: {importlib.metadata.version(library) if present(library) else 'not installed'}")
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--bundle", type=Path, default=ROOT / "build/gpu-check", help="default: build/gpu-check"
    )
    parser.add_argument("--prepare", action="store_true", help="fill the bundle; needs a network and no GPU")
    parser.add_argument("--tests-only", action="store_true", help="skip the two benchmarks")
    args = parser.parse_args()
    bundle = args.bundle.resolve()
    if args.prepare:
        prepare_packs(bundle)
        prepare_wheels(bundle)
        print(f"Copy {bundle} to the GPU machine together with this checkout.")
        return 0
    if not describe_machine():
        return 2
    # Other test files may import what this machine lacks, so they are not even collected.
    files = [
        path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text("utf-8")
    ]
    return run_tests(files, bundle, () if args.tests_only else BENCHMARKS)


if __name__ == "__main__":
    sys.exit(main())
