import feedline as fl
from feedline.core.context import Context, RunState
from feedline.core.read_ahead import ReadAheadChunk
from feedline.pipe.base import stage_of
from feedline.run.compile import lower, name_nodes


def opened(pipe):
    plan = lower(name_nodes(stage_of("pipe", pipe)))
    return Context(RunState(), plan).open(plan)


def test_a_chunk_ends_at_the_item_that_reaches_max_bytes():
    stream = opened(fl.items([bytes(2**20)] * 10))
    chunk = ReadAheadChunk(stream, 8, demanded=True, max_bytes=5 * 2**19)
    assert (len(chunk.items), chunk.nbytes, chunk.after.count, chunk.ended) == (3, 3 * 2**20, 3, False)
