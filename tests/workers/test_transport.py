import gc
import mmap
import os
import pickle
import resource

import numpy as np
import psutil
import pytest
import torch

import feedline as fl
from feedline.stages.collate import Collate
from feedline.workers.memory import SLOTS, Outbox
from feedline.workers.pickling import Parcel, unpack
from feedline.workers.pool import Job
from feedline.workers.processes import ProcessPool
from feedline.workers.stacks import Stack, deferring
from tests.workers.probes import is_shared, run

FILL = Job(lambda n, beacon: np.full(50_000, n), "fill")


def travelled(value):
    return unpack(memoryview(bytearray(Parcel(value, reply=True).tobytes())), copy=False)


GRID = np.arange(60_000).reshape(200, 300)
ARRAYS = {
    "plain": GRID,
    "fortran": GRID.T,
    "strided": GRID[::-1, ::2],
    "read-only": np.frombuffer(GRID.tobytes(), np.uint8),
    "broadcast": np.broadcast_to(np.arange(3.0), (9000, 3)),
    "big-endian": GRID.astype(">i4"),
    "dates": GRID.astype("datetime64[s]"),
    "records": np.ones(9000, [("a", "u1"), ("b", "f8")]),
    "text": GRID[:20].astype("U7"),
    "objects": GRID[:30].astype(object),
    "masked": np.ma.masked_less(GRID, 5),
    "empty": GRID[:0],
    "scalar": np.array(3),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_arrives_equal_and_writable(name):
    sent = ARRAYS[name]
    odd, arrived = travelled([np.ones(40_001, np.uint8), sent])
    assert (type(arrived), arrived.dtype, arrived.shape) == (type(sent), sent.dtype, sent.shape)
    assert np.array_equal(arrived, sent)
    assert arrived.flags.writeable and arrived.flags.aligned and odd.all()


@pytest.mark.parametrize("side", [3, 200])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "float8_e4m3fn", "complex64"])
def test_a_tensor_arrives_equal_in_any_layout(dtype, side):
    whole = (torch.arange(2 * side * side) % 7).reshape(2, side, side).to(getattr(torch, dtype))
    for sent in (whole, whole.permute(1, 2, 0), whole[:, ::2], whole[1, 1, 1], whole[:, :1, 1], whole[:0]):
        arrived = travelled(sent)
        assert (arrived.dtype, arrived.shape, arrived.tolist()) == (sent.dtype, sent.shape, sent.tolist())


def test_a_tensor_keeps_its_gradient_flag_memory_format_and_conjugation():
    image = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
    leaf, image, conjugate = travelled((torch.ones(2, requires_grad=True), image, torch.tensor([1j]).conj()))
    assert leaf.requires_grad and leaf.is_leaf
    assert image.is_contiguous(memory_format=torch.channels_last)
    assert conjugate.tolist() == [-1j]


def test_a_row_of_a_tensor_travels_without_its_base():
    assert Parcel(torch.zeros(1000, 1000)[3], reply=True).nbytes < 5000


def test_other_buffers_travel_inside_the_pickle():
    sent = [bytearray(b"a" * 100_000), b"b" * 100_000, "c" * 100_000]
    assert travelled([*sent, pickle.PickleBuffer(b"d" * 100_000)]) == [*sent, b"d" * 100_000]


def test_large_arrays_come_back_in_shared_memory_and_small_ones_do_not(pool):
    large, small = run(pool, lambda: (np.ones(50_000), np.ones(5)))
    assert (is_shared(large), is_shared(small)) == (True, False)


def test_a_slot_is_reused_only_after_its_last_view_has_died(closing):
    pool = closing(ProcessPool(1))
    corner = torch.from_numpy(pool.submit(FILL, -1).result()[:3])[1:]
    assert len({pool.submit(FILL, n).result().ctypes.data for n in range(3 * SLOTS)}) <= 2
    assert corner.tolist() == [-1, -1]


def test_small_parcels_leave_the_large_segments_to_large_ones():
    busy = bytearray(SLOTS)
    outbox, slots = Outbox(memoryview(busy)), []
    for _ in range(3):
        for slot, _, fd in [outbox.take(nbytes) for nbytes in ([2**24], [2**16, 2**24])[bool(slots)]]:
            slots.append((slot, fd is not None and not os.close(fd)))
            busy[slot] = 0
    assert slots == [(0, True), (1, True), (0, False), (1, False), (0, False)]


def test_holding_every_result_never_blocks_and_views_outlive_the_pool():
    gc.collect()
    descriptors = psutil.Process().num_fds()
    pool = ProcessPool(1)
    held = [pool.submit(FILL, n).result() for n in range(SLOTS + 3)]
    pool.close()
    assert psutil.Process().num_fds() == descriptors
    assert [is_shared(array) for array in held] == [True] * SLOTS + [False] * 3
    for array in held:
        array += 1
    assert [set(array.tolist()) for array in held] == [{n + 1} for n in range(SLOTS + 3)]


def test_growing_payloads_and_results_arrive_whole(pool):
    job = Job(lambda payload, beacon: payload[::-1], "reverse")
    payloads = [[os.urandom(mmap.PAGESIZE * n), b"end"] for n in range(1, 600, 37)]
    assert [ticket.result()[::-1] for ticket in [pool.submit(job, payload) for payload in payloads]] == payloads


def test_too_little_shared_memory_gives_the_same_results_and_one_warning(closing, recwarn):
    pool = closing(ProcessPool(2, initializer=lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (8192, 8192))))
    arrays = [ticket.result() for ticket in [pool.submit(FILL, n) for n in range(5)]]
    assert [(set(array.tolist()), is_shared(array)) for array in arrays] == [({n}, False) for n in range(5)]
    (warning,) = recwarn
    assert "goes through pipes" in str(warning.message)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batch_of_tensors_is_stacked_on_the_way_where_it_can_be(dtype):
    rows = [torch.rand(300, 200).to(dtype).T for _ in range(4)]
    batch = deferring(Collate())(rows)
    assert isinstance(batch, Stack) == (dtype is torch.float32)
    assert torch.equal(travelled(batch), torch.stack(rows))


def test_packed_batches_of_tensors_come_whole_from_a_lane_in_a_worker():
    documents = fl.items(range(60)).shuffle(buffer_size=7).map(lambda n: np.full(1 + n % 9, n))
    pipe = documents.pack(16).batch(3).collate(to="torch")
    with fl.Loader(pipe, workers=1) as loader:
        found = list(loader)
    assert {type(field) for batch in found for field in batch.values()} == {torch.Tensor}
    torch.testing.assert_close(found, list(pipe))


def test_a_kept_tensor_makes_tensors_of_a_packed_batch_wherever_it_is_collated():
    documents = fl.items(range(9)).shuffle(buffer_size=2).map(lambda n: {"tokens": [n] * 3, "weight": torch.ones(())})
    batches = documents.pack(4, keep="weight").batch(2)
    with fl.Loader(batches.collate(), workers=1) as loader:
        for found in (loader, batches.collate(), batches.map(list).collate()):
            assert {type(batch[name]) for batch in found for name in ("tokens", "positions")} == {torch.Tensor}
