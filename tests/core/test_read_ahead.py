import pickle

import pytest

import feedline as fl
from feedline.core.context import Context
from feedline.core.read_ahead import ReadAheadChunk
from feedline.core.run_state import RunState
from feedline.core.traces import Traces
from feedline.pipe.base import stage_of
from feedline.run.compile import lower, name_nodes


def opened(pipe):
    plan = lower(name_nodes(stage_of("pipe", pipe)))
    return Context(RunState(), plan).open(plan)


def test_a_chunk_ends_at_the_item_that_reaches_max_bytes():
    stream = opened(fl.items([bytes(2**20)] * 10))
    chunk = ReadAheadChunk(stream, 8, demanded=True, max_bytes=5 * 2**19)
    assert (len(chunk.items), chunk.nbytes, chunk.after.count, chunk.ended) == (3, 3 * 2**20, 3, False)


@pytest.fixture
def files(tmp_path):
    for file in range(3):
        (tmp_path / f"{file}.jsonl").write_text("".join("\n" * (n % 40 == 9) + f"{n}\n" for n in range(100 + file)))
    return str(tmp_path / "*.jsonl")


@pytest.mark.parametrize(
    "build",
    [
        lambda files: fl.read_jsonl(files),
        lambda files: fl.read_jsonl(files, interleave=2).map(str),
        lambda files: fl.read_jsonl(files).shuffle(50).prefetch(3).shuffle(7),
        lambda files: fl.read_jsonl(files).shuffle(303),
        lambda files: fl.read_jsonl(files).shuffle(1000),
        lambda files: fl.items(range(700)).shuffle().shuffle(20),
    ],
)
def test_recalled_traces_are_those_that_each_item_had(build, files):
    one_by_one, chunked = opened(build(files)), opened(build(files))
    expected = [one_by_one.trace() for _ in one_by_one.items] + [one_by_one.trace()]
    found = []
    while not (chunk := ReadAheadChunk(chunked, 37, demanded=True)).ended:
        assert isinstance(chunk.traces, Traces)
        traces = pickle.loads(pickle.dumps(chunk.traces))
        found += [*traces[:20], *(traces[at] for at in range(-17, 0))]
    one_by_one.close(), chunked.close()
    assert pickle.loads(pickle.dumps([*found, *chunk.traces])) == pickle.loads(pickle.dumps(expected))


def test_a_skip_waits_for_the_item_that_it_came_with(tmp_path):
    (tmp_path / "a.jsonl").write_text("0\n1\n2\n3\n4\nbad\n5\n6\n")
    stream = opened(fl.read_jsonl(tmp_path / "a.jsonl", on_error="skip"))
    chunk = ReadAheadChunk(stream, 20, demanded=True)
    assert (chunk.items, list(chunk.effects), stream.ctx.run.skips) == ([0, 1, 2, 3, 4, 5, 6], [5], 0)
    chunk.reach(5)
    assert stream.ctx.run.skips == 1


def test_a_chunk_ends_when_its_time_is_up():
    assert ReadAheadChunk(opened(fl.items(range(100))), 50, demanded=True, max_seconds=0).items == [0]
