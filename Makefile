# Each target sets up the environment that it needs. ARGS goes to the program: make bench ARGS="engine --quick"
PYTHON ?= python3

# Without cached bytecode, every worker that a test or benchmark starts would first compile feedline.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-floors lint bench soak pins clean

demo: .venv-demo/ready
	.venv-demo/bin/python examples/digits.py $(ARGS)

test: .venv-dev/ready
	.venv-dev/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m "not slow" $(ARGS)

test-slow: .venv-dev/ready
	.venv-dev/bin/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal -m slow $(ARGS)

# The tests of what calls a dependency, with the oldest releases that pyproject.toml allows. It takes about 20 minutes.
FLOOR_TESTS = tests/torch tests/huggingface tests/jax tests/ray tests/run/lanes/test_agreement.py tests/core \
	tests/io/formats/test_parquet.py tests/io/formats/test_tfrecord.py tests/io/formats/test_text.py \
	tests/io/tables/test_arrow.py tests/io/test_images.py tests/io/test_audio.py tests/io/test_video.py \
	tests/io/test_compression.py tests/io/writing/test_shards.py tests/io/cache/test_cached_map.py \
	tests/io/remote/test_stores.py tests/io/remote/test_gcs.py tests/io/remote/test_connections.py \
	tests/io/remote/test_web.py tests/stages/text tests/stages/test_devices.py tests/stages/test_collate.py \
	tests/workers/test_by_name.py tests/loader/test_progress.py
test-floors: .venv-floors/ready
	.venv-floors/bin/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile $(FLOOR_TESTS) $(ARGS)

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/python scripts/check_imports.py

bench: .venv-bench/ready .venv-bench/ffmpeg .venv-bench/dali
	.venv-bench/bin/python -m bench $(ARGS)

soak: .venv-dev/ready
	.venv-dev/bin/python -m tests.soak $(ARGS)

# After changing a requirement: install the newest releases that fit, and write them down.
pins:
	rm -rf .venv-pins && $(PYTHON) -m venv .venv-pins
	.venv-pins/bin/python -m pip install --quiet -r requirements/torch.txt
	.venv-pins/bin/python -m pip install --quiet -r requirements/dev.txt
	.venv-pins/bin/python -m pip freeze --exclude-editable | sed 's/+cpu$$//' > requirements/pins.txt
	rm -rf .venv-pins

clean:
	rm -rf .venv-demo .venv-dev .venv-floors .venv-bench .bench_cache dist

INSTALL = $(@D)/bin/python -m pip install --quiet --disable-pip-version-check

define new-environment
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "feedline needs Python 3.11 or newer: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@D)
endef

# Two releases of TorchData cannot share an environment, so each gets a folder inside it.
define torchdata-folder
	$(INSTALL) --upgrade --no-deps --target $(@D)/torchdata-$(1) torchdata==$(1).0 portalocker
endef

.venv-demo/ready: pyproject.toml
	$(new-environment)
	$(INSTALL) -e .
	@touch $@

.venv-dev/ready: pyproject.toml requirements/torch.txt requirements/dev.txt requirements/core-tests.txt requirements/pins.txt requirements/token-formats.txt
	$(new-environment)
	$(INSTALL) -c requirements/pins.txt -r requirements/torch.txt
	$(INSTALL) -c requirements/pins.txt -r requirements/dev.txt
	$(call torchdata-folder,0.9)
	$(call torchdata-folder,0.11)
	$(INSTALL) --upgrade --no-deps --target $(@D)/token-formats -r requirements/token-formats.txt
	@touch $@

.venv-floors/ready: pyproject.toml requirements/floors.txt requirements/dev.txt scripts/install_floors.sh
	PYTHON=$(PYTHON) bash scripts/install_floors.sh $(@D)
	@touch $@

.venv-bench/ready: pyproject.toml requirements/torch.txt requirements/bench.txt requirements/bench-token-formats.txt requirements/token-formats.txt
	$(new-environment)
	$(INSTALL) -r requirements/torch.txt
	$(INSTALL) -r requirements/bench.txt
	$(call torchdata-folder,0.9)
	$(INSTALL) --upgrade --no-deps --target $(@D)/token-formats -r requirements/bench-token-formats.txt
	@touch $@

# Two peers for images. Where one cannot be installed, the workloads say so and go on without it.
.venv-bench/ffmpeg: | .venv-bench/ready
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge 'ffmpeg=7.*=lgpl*' || rm -rf $@

.venv-bench/dali: | .venv-bench/ready
	$(INSTALL) --no-deps --target $@ -r requirements/dali.txt || rm -rf $@
