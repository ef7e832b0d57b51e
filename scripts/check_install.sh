#!/usr/bin/env bash
# Install the committed tree from a wheel and from a git URL, and run each outside the checkout.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$root/.venv/bin/python
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$root" clone
"$python" -m build --outdir dist clone >build.log 2>&1 || { cat build.log; exit 1; }  # an sdist, then its wheel
# Both borrow torch and TE from the development environment, and come before its editable install.
"$python" -m pip install --quiet --no-deps --target wheel dist/*.whl
"$python" -m pip install --quiet --no-deps --target git "git+file://$scratch/clone"
diff --recursive --brief --exclude __pycache__ wheel/fp8guard git/fp8guard

for way in wheel git; do
    export PYTHONPATH=$scratch/$way
    "$python" -c "import fp8guard; assert fp8guard.__file__.startswith('$PYTHONPATH'), fp8guard.__file__"
    "$python" -m fp8guard rules test default
    "$python" -m fp8guard grafana export "monitoring-$way" >/dev/null
done
# The two trees are identical, so one demo speaks for both.
"$python" -m fp8guard demo --run-dir run 2>demo.log || { cat demo.log; exit 1; }
"$python" -m fp8guard explain run >/dev/null
