"""What is exported is a promise, so a change to it has to be made here too."""

import importlib
import inspect
import subprocess
import sys

import pytest

import feedline as fl
from tests.testing.cases import CASES

EXPORTS = {
    "feedline": """
        BufferSpec DEFAULT_BUFFER DataError FeedlineError Loader NetworkError Origin Pipe StateError UNBOUNDED_BUFFER
        WorkerError causal_lm center_crop decode_audio decode_image decode_video download files image_folder items
        merge_states mix normalize per_worker profile random_resized_crop read_arrow read_bytes read_csv read_json
        read_jsonl read_lines read_mds read_parquet read_tar read_tfrecord read_tokens read_webdataset read_zip
        schedule traverse write_shards
    """,
    "feedline.extend": """
        Backlog Block Context Cursor FileIndex FileList Format RandomFile RecordBlock ScannedIndex Source Unary attach
        read_files
    """,
    "feedline.testing": "check_pipe",
}


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


@pytest.mark.parametrize("name", EXPORTS)
def test_a_module_exports_the_names_listed_here(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(EXPORTS[name].split())
    assert set(module.__all__) <= public(module)


def test_no_other_function_or_class_shows_at_the_top():
    assert {name for name in public(fl) if not inspect.ismodule(getattr(fl, name))} == set(fl.__all__)


def test_a_pipe_has_only_its_operations_and_explain():
    assert public(fl.items([])) - set(CASES) == {"explain"}


def test_a_loader_has_the_members_listed_here():
    members = "advance close epoch explain load_state_dict origins set_epoch state_dict stats"
    assert public(fl.Loader(fl.items([]))) == set(members.split())


def test_importing_and_running_a_plain_pipe_loads_only_the_light_part_of_the_standard_library():
    program = """
import sys
before = set(sys.modules)
import feedline as fl
list(fl.items(range(3)).map(str).batch(2))
print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""
    loaded = set(
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    )
    assert loaded - sys.stdlib_module_names == {"feedline"}
    assert loaded & {"asyncio", "email", "http", "multiprocessing", "ssl", "tarfile", "unittest"} == set()
