#!/usr/bin/env bash
# Run the engine's tests on other Pythons than `make test` uses: 3.14 and its free-threaded build from conda-forge, or
# without micromamba the newest Python that is installed.
set -euo pipefail
unset PYTHONDONTWRITEBYTECODE
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

newest_installed() {
    local python
    for python in $(compgen -c python3 | grep -E '^python3(\.[0-9]+)?$' | sort -u) \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python3; do
        "$python" -c 'import ensurepip, platform, sys
if sys.version_info >= (3, 11): print(platform.python_version(), sys.executable)' 2> /dev/null || true
    done | sort -V | tail -n 1 | cut -d ' ' -f 2-
}

if command -v micromamba > /dev/null; then
    for package in python python-freethreading; do
        micromamba create --quiet --yes --prefix "$scratch/$package" --channel conda-forge "$package=3.14"
        pythons+=("$scratch/$package/bin/python")
    done
else
    pythons=("$(newest_installed)")
fi

# PyTorch is an extra, and a download of gigabytes for most Pythons, so the modules that use it or its kin are left out.
modules=$(grep -r -L -E --include 'test_*.py' 'torch|jax|transformers|tokenizers|datasets|albumentations|h5py|PIL' \
    tests/{core,workers,stages,run,loader,model,testing/test_check_pipe.py} | sort)

for python in "${pythons[@]}"; do
    "$python" -VV
    "$python" -m venv --clear "$scratch/venv"
    "$scratch/venv/bin/python" -m pip install --quiet --disable-pip-version-check \
        -c requirements/pins.txt -r requirements/core-tests.txt
    "$scratch/venv/bin/python" -m pytest -q -n 2 -m "not slow" $modules < /dev/null
done
