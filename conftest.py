"""What the tests and the docstring examples share."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent

NO_CALLS_OUT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "NO_GCE_CHECK": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def pytest_configure(config):
    """Set the environment before any module is collected, so that imports and child processes see it too."""
    patch = pytest.MonkeyPatch()
    cache = tempfile.mkdtemp(prefix="feedline-tests-")
    config.add_cleanup(patch.undo)
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))
    for name, value in NO_CALLS_OUT.items():
        patch.setenv(name, value)
    # A downloaded tokenizer is worth keeping between runs. Nothing else in the user's cache folder is touched.
    patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
    patch.setenv("HF_DATASETS_CACHE", os.path.join(cache, "datasets"))
    patch.setenv("XDG_CACHE_HOME", cache)
    patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)


def pytest_ignore_collect(collection_path):
    """Under tests/, only test modules are collected. The rest is support code, scripts and data."""
    inside = collection_path.is_relative_to(ROOT / "tests")
    if inside and collection_path.is_file() and not collection_path.match("test_*.py"):
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """These packages' examples start a whole framework."""
    for item in items:
        if isinstance(item, pytest.DoctestItem) and item.name.startswith(("feedline.huggingface.", "feedline.jax.")):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def _examples_run_in_an_empty_folder(request):
    if isinstance(request.node, pytest.DoctestItem):
        import feedline

        request.getfixturevalue("doctest_namespace")["fl"] = feedline
        request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of a test's name. An archive holds the time, and xdist's workers must agree on the names."""
    return argname if isinstance(val, bytes) else None
