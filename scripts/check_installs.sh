#!/usr/bin/env bash
# Install the wheel, and then the last commit by its git URL, each with no extras in a new environment,
# and run the main example with each from outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
cp "$checkout"/examples/digits.{py,csv.gz} .

check() {
    echo "== $1"
    "$2/bin/python" -m pip install --quiet --disable-pip-version-check "$1"
    test -f "$2"/lib/python*/site-packages/feedline/py.typed
    "$2/bin/feedline" peek digits.csv.gz --help > /dev/null
    "$2/bin/python" digits.py
}

"${PYTHON:-python3}" -m venv from-wheel
from-wheel/bin/python -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir dist "$checkout"
check dist/feedline-*.whl from-wheel

"${PYTHON:-python3}" -m venv from-git
check "git+file://$checkout" from-git
