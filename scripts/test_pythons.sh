#!/usr/bin/env bash
# Run the engine's tests on the oldest Python that feedline supports and the newest one here.
set -euo pipefail
unset PYTHONDONTWRITEBYTECODE
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Prints "version path" for each working Python 3.11 or newer, oldest first.
pythons() {
    local python
    for python in $(compgen -c python3 | grep -E '^python3(\.[0-9]+)?$' | sort -u) \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python3; do
        "$python" -c 'import ensurepip, platform, sys
if sys.version_info >= (3, 11): print(platform.python_version(), sys.executable)' 2> /dev/null || true
    done | sort -V
}

# PyTorch is an extra, and a download of gigabytes for most Pythons, so the modules that use it are left out.
modules=$(grep -r -L --include 'test_*.py' torch tests/{core,workers,stages,run,loader,model,testing/test_check_pipe.py} | sort)
found=$(pythons)
oldest=$(grep -m 1 '^3\.11\.' <<< "$found") || { echo "This check needs Python 3.11." >&2; exit 1; }

while read -r version python; do
    echo "== Python $version"
    "$python" -m venv "$scratch/$version"
    "$scratch/$version/bin/python" -m pip install --quiet --disable-pip-version-check -r requirements/core-tests.txt
    "$scratch/$version/bin/python" -m pytest -q -n 2 -m "not slow" $modules < /dev/null
done < <(printf '%s\n' "$oldest" "$(tail -n 1 <<< "$found")" | sort -u -k 1,1)
