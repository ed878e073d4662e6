#!/usr/bin/env bash
# Fill a folder with an environment that has the oldest release of every dependency, for `make test-floors`.
set -euo pipefail
folder=$1
cd "$(dirname "$0")/.."
rm -rf "$folder"

# PyPI's builds of an old torch bring gigabytes of CUDA libraries, and conda-forge has one for the CPU.
if command -v micromamba > /dev/null; then
    torch=$(sed -n 's/^torch==//p' requirements/floors.txt)
    micromamba create --quiet --yes --prefix "$(realpath -m "$folder")" --channel conda-forge \
        python=3.11 pip "pytorch=$torch=cpu_generic*"
    grep -v '^torch==' requirements/floors.txt > "$folder/floors.txt"
    "$folder/bin/python" -m pip list --format=freeze | grep '^torch==' >> "$folder/floors.txt"
else
    "${PYTHON:-python3}" -m venv "$folder"
    cp requirements/floors.txt "$folder/floors.txt"
fi

# The tests' own libraries are left free to fit the floors. pip would try hundreds of releases to find them.
"$folder/bin/python" -m pip install --quiet --disable-pip-version-check uv
cp requirements/core-tests.txt "$folder"
sed 's/==.*//' requirements/dev.txt > "$folder/dev.txt"
# Later releases that fit the floors cannot train on a CPU (trl), or split a shuffled stream by shard (datasets).
printf '%s\n' 'trl<0.25' 'datasets<5' >> "$folder/dev.txt"
"$folder/bin/python" -m uv pip install --quiet -r "$folder/floors.txt" -r "$folder/dev.txt"
"$folder/bin/python" -m uv pip install --quiet --no-deps torchdata==0.11.0
