"""Every operation that holds items takes its limit in the same way. They are found by their signatures."""

import inspect

import numpy as np
import pytest

import feedline as fl
from feedline.core.stage import walk
from tests.resuming import Counter

pytestmark = pytest.mark.filterwarnings("error")

OPERATIONS = {
    name: fn
    for owner in (fl.Pipe, fl)
    for name, fn in inspect.getmembers(owner, inspect.isfunction)
    if not name.startswith("_") and "buffer_size" in inspect.signature(fn).parameters
}

# By the name of the parameter, so that most new operations need nothing added here.
REQUIRED = {
    "num_instances": 2,
    "sequence_length": 2,
    "classifier_fn": lambda item: 1,
    "group_key_fn": lambda item: 0,
    "key_fn": lambda item: tuple(item[0].tolist()),
    "batch_size": 1,
    "max_token_count": 2,
    "length": 2,
}
TO_HOLD_ITEMS = {"pack": {"split": False}}


def item(n):
    """A sequence of length 2 that takes 1,000 bytes."""
    return np.full((2, 125), n, np.int32)


def build(name, buffer_size, source=None):
    source = fl.items(source or Counter(40)).map(item)
    fn = OPERATIONS[name]
    _, *parameters = inspect.signature(fn).parameters.values()
    # No two items share a key, so bucket_by holds them as long as a batch has room for two.
    known = REQUIRED | {"ref": source} | ({"batch_size": 2} if name == "bucket_by" else {})
    arguments = {each.name: known[each.name] for each in parameters if each.default is each.empty}
    first = fl.items([item(39)]) if "ref" in arguments else source
    built = fn(first, **arguments, **TO_HOLD_ITEMS.get(name, {}), buffer_size=buffer_size)
    return fl.Pipe.concat(*built) if isinstance(built, list) else built


def buffers(pipe):
    return [value for stage in walk(pipe._stage) for value in vars(stage).values() if isinstance(value, fl.BufferSpec)]


def test_the_search_finds_the_operations_that_hold_items():
    named = {"fork", "demux", "unzip", "groupby", "shuffle", "max_token_bucketize", "zip_with_iter"}
    assert set(OPERATIONS) >= named | {"bucketbatch", "pack"}


@pytest.mark.parametrize("name", OPERATIONS)
class TestEachOperation:
    def test_has_the_one_default(self, name):
        assert inspect.signature(OPERATIONS[name]).parameters["buffer_size"].default is fl.DEFAULT_BUFFER

    def test_turns_a_number_or_none_into_a_spec(self, name):
        assert buffers(build(name, 7)) == buffers(build(name, np.int64(7))) == [fl.BufferSpec(7)]
        assert buffers(build(name, None)) == [fl.UNBOUNDED_BUFFER]

    def test_runs_with_no_limit_and_no_warning(self, name):
        assert list(build(name, None))

    @pytest.mark.parametrize("bad", [0, -1, -5, True, False, 2.0, "3"])
    def test_refuses_other_values_and_names_none(self, name, bad):
        with pytest.raises((TypeError, ValueError), match=r"buffer_size must be .*None"):
            build(name, bad)

    @pytest.mark.parametrize("spec", [fl.BufferSpec(5), fl.BufferSpec(None, max_bytes=5000)], ids=["items", "bytes"])
    def test_reads_no_further_than_its_limit(self, name, spec):
        source = Counter(40)
        run = iter(build(name, spec, source))
        if name in ("fork", "demux", "unzip", "zip_with_iter", "in_memory_cache"):
            with pytest.raises(BufferError, match=rf"{name}\(buffer_size={spec.buffer_size}.* is full"):
                list(run)
            assert source.reads == 6
        else:
            next(run)
            assert source.reads == 5

    def test_has_its_buffer_replaced(self, name):
        old, new = fl.BufferSpec(5), fl.BufferSpec(6)
        pipe = build(name, old)
        assert buffers(pipe.replace_buffer(old, new))[0] is new
        assert buffers(pipe)[0] is old


def test_replace_buffer_swaps_every_use_of_one_object_and_keeps_a_fork_shared():
    old, twin, source = fl.BufferSpec(2), fl.BufferSpec(2), Counter(9)
    a, b = fl.items(source).fork(2, old)
    pipe = a.shuffle(old).concat(b.shuffle(twin)).replace_buffer(old, None)
    assert [spec.buffer_size for spec in buffers(pipe)] == [None, None, 2]
    assert sorted(pipe) == sorted([*range(9)] * 2)
    assert source.reads == 9
    with pytest.raises(TypeError, match="old must be the BufferSpec"):
        pipe.replace_buffer(2, 3)
