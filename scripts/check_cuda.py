"""Check the CUDA paths on a real GPU, which the test suite does not have: `python scripts/check_cuda.py`.

It prints a line for each check. One that this machine lacks the means for says so, and does not count as passed.
"""

import ctypes
import faulthandler
import importlib.util
import sys
import threading
import traceback
from collections.abc import MutableMapping

import numpy as np
import torch

import feedline as fl
import feedline.torch

CHECKS = []
BUSY_CYCLES = 40_000_000  # about 20 ms
SECONDS_FOR_A_CHECK = 120


class CannotRun(Exception):
    pass


def check(fn):
    CHECKS.append(fn)
    return fn


def image(number):
    return {"image": np.full((224, 224, 3), number % 251, np.uint8), "label": number}


def devices_with_a_context():
    """Asks the driver, and starts nothing. It answers with an error until something has started it."""
    driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
    count = ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(count)):
        return None
    state = driver.cuDevicePrimaryCtxGetState
    return [n for n in range(count.value) if not state(n, ctypes.byref(flags), ctypes.byref(active)) and active.value]


@check
def building_a_pipe_does_not_start_cuda():
    if devices_with_a_context() is not None:
        raise CannotRun("importing torch has started the driver")
    pipe = fl.items(range(4)).map(image).batch(2).collate()
    fl.Loader(pipe.pin_memory().to_device("cuda").to_device("cuda:0"), workers=2).close()
    feedline.torch.DataLoader(range(4), pin_memory=True)
    assert not torch.cuda.is_initialized()
    assert devices_with_a_context() is None


@check
def copying_to_another_gpu_leaves_gpu_0_alone():
    if (last := torch.cuda.device_count() - 1) < 1:
        raise CannotRun("it needs two GPUs")
    torch.cuda.set_device(last)
    pipe = fl.items(range(4)).map(image)
    for moved in (pipe.to_device(f"cuda:{last}"), pipe.pin_memory().to_device("cuda")):
        assert [item["image"].device.index for item in moved] == [last] * 4
    assert devices_with_a_context() == [last]


@check
def pin_memory_pins_on_one_thread():
    class Batch:
        def pin_memory(self):
            return torch.get_num_threads(), threading.current_thread() is threading.main_thread()

    threads = torch.get_num_threads()
    (item,) = fl.items([{"array": np.arange(6), "tensor": torch.ones(3), "own": Batch()}]).pin_memory()
    assert item["array"].is_pinned() and item["tensor"].is_pinned()
    assert item["array"].tolist() == list(range(6))
    assert item["own"] == (1, False)
    assert torch.get_num_threads() == threads
    assert devices_with_a_context() == [torch.cuda.current_device()]


@check
def batches_in_shared_memory_reach_the_gpu_and_resume():
    pipe = fl.items(range(1600)).shuffle().map(image).batch(16).collate().to_device("cuda")
    with fl.Loader(pipe, workers=4) as loader:
        batches = []
        for batch in loader:  # More batches are kept than there are slots of shared memory.
            batches.append(batch)
            if len(batches) == 30:
                state = loader.state_dict()
    for batch in batches:
        assert batch["image"].is_cuda and (batch["image"] == (batch["label"] % 251)[:, None, None, None]).all()
    labels = torch.cat([batch["label"] for batch in batches]).tolist()
    assert sorted(labels) == list(range(1600))
    with fl.Loader(pipe, workers=2) as loader:
        loader.load_state_dict(state)
        assert torch.cat([batch["label"] for batch in loader]).tolist() == labels[30 * 16 :]


@check
def lanes_in_workers_leave_the_copying_to_the_trainers_process():
    on_cpu = fl.items(range(320)).shuffle().map(image).batch(8).collate()
    expected = [batch["label"].tolist() for batch in fl.Loader(on_cpu, lanes=4)]
    with fl.Loader(on_cpu.to_device("cuda"), lanes=4, workers=2) as loader:
        for batch, labels in zip(loader, expected, strict=True):
            assert batch["image"].is_cuda and batch["label"].tolist() == labels
            assert (batch["image"] == (batch["label"] % 251)[:, None, None, None]).all()
            assert [origin.index for origin in loader.origins()] == labels


def batches_spoilt_under_running_kernels():
    """The trainer drops each batch while the kernel that reads it still waits behind a slow one."""
    sums = []
    for batch in fl.items(range(40)).map(lambda n: np.full(1 << 20, n, np.int64)).to_device("cuda"):
        torch.cuda._sleep(BUSY_CYCLES)
        sums.append(batch.sum())
        del batch
    return sum(total.item() != n << 20 for n, total in enumerate(sums))


@check
def a_batch_is_not_overwritten_while_a_kernel_needs_it():
    assert batches_spoilt_under_running_kernels() == 0
    record_stream, torch.Tensor.record_stream = torch.Tensor.record_stream, lambda *_: None
    try:
        assert batches_spoilt_under_running_kernels() > 0, "without record_stream this check should fail"
    finally:
        torch.Tensor.record_stream = record_stream


@check
def copies_go_on_beside_a_running_kernel():
    items = iter(fl.items(range(12)).map(image).to_device("cuda"))
    for _ in range(4):
        next(items)
    torch.cuda._sleep(100 * BUSY_CYCLES)
    (finished := torch.cuda.Event()).record()
    rest = list(items)
    assert len(rest) == 8 and not finished.query()
    torch.cuda.synchronize()


@check
def expanded_sparse_and_other_tensors_move():
    dense = torch.eye(4)
    tensors = [torch.arange(4.0).expand(3, 4), dense.to_sparse(), dense.to_sparse_csr(), dense.T[::2], torch.empty(0)]
    tensors += [torch.arange(9.0).unfold(0, 3, 1), torch.tensor(1.0), dense.cuda(), np.broadcast_to(np.ones(2), (3, 2))]
    pipe = fl.items(tensors)
    for moved in (pipe.to_device("cuda"), pipe.pin_memory().to_device("cuda")):
        for tensor, source in zip(moved, tensors, strict=True):
            source = torch.tensor(source) if isinstance(source, np.ndarray) else source
            assert tensor.is_cuda and tensor.layout == source.layout
            assert torch.equal(tensor.cpu().to_dense(), source.cpu().to_dense())


class Wrapping(MutableMapping):
    def __init__(self, **fields):
        self.fields = fields

    def __getitem__(self, name):
        return self.fields[name]

    def __setitem__(self, name, value):
        self.fields[name] = value

    def __delitem__(self, name):
        del self.fields[name]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


class KeepsLengths(Wrapping):
    def to(self, device):
        self["x"] = self["x"].to(device)
        return self


@check
def an_objects_own_method_is_used_and_the_source_stays():
    sources = [Wrapping(x=torch.ones(2)), KeepsLengths(x=torch.ones(2), lengths=torch.ones(1))]
    wrapping, own = fl.items(sources).pin_memory().to_device("cuda")
    assert wrapping["x"].is_cuda and own["x"].is_cuda and own["lengths"].is_cpu
    assert all(source["x"].is_cpu and not source["x"].is_pinned() for source in sources)


@check
def a_tensordict_moves():
    if importlib.util.find_spec("tensordict") is None:
        raise CannotRun("it needs tensordict")
    from tensordict import TensorDict

    source = TensorDict({"x": torch.ones(2, 3), "inner": {"y": torch.zeros(2)}}, [2], device="cpu")
    (pinned,), (moved,) = fl.items([source]).pin_memory(), fl.items([source]).to_device("cuda")
    assert pinned["inner", "y"].is_pinned() and moved.device.type == "cuda" and moved["inner", "y"].is_cuda
    assert source["x"].is_cpu and not source["x"].is_pinned()


@check
def a_batch_encoding_moves():
    if importlib.util.find_spec("transformers") is None:
        raise CannotRun("it needs transformers")
    from transformers import BatchEncoding

    source = BatchEncoding({"input_ids": torch.ones(2, 3), "attention_mask": np.ones((2, 3))})
    (moved,) = fl.items([source]).to_device("cuda")
    assert type(moved) is BatchEncoding and moved["input_ids"].is_cuda and moved["attention_mask"].is_cuda
    assert source["input_ids"].is_cpu and isinstance(source["attention_mask"], np.ndarray)


@check
def the_dataloader_pins_as_torchs_does():
    dataset = torch.utils.data.TensorDataset(torch.arange(64 * 5000.0).reshape(64, 5000), torch.arange(64))
    for workers in (0, 2):
        ours = feedline.torch.DataLoader(dataset, batch_size=8, num_workers=workers, pin_memory=True)
        for batch, expected in zip(ours, torch.utils.data.DataLoader(dataset, batch_size=8), strict=True):
            assert all(a.is_pinned() and torch.equal(a, b) for a, b in zip(batch, expected, strict=True))


@check
def normalizing_on_the_gpu_gives_what_the_cpu_gives():
    images = torch.randint(0, 256, (8, 224, 224, 3), dtype=torch.uint8)
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
        for layout in ("NCHW", "NHWC", "channels_last"):
            on_gpu, on_cpu = (fl.normalize(batch, dtype=dtype, layout=layout) for batch in (images.cuda(), images))
            assert on_gpu.is_cuda and on_gpu.stride() == on_cpu.stride()
            torch.testing.assert_close(on_gpu.cpu(), on_cpu)
    on_gpu = images.cuda()
    torch.cuda._sleep(25 * BUSY_CYCLES)
    (finished := torch.cuda.Event()).record()
    fl.normalize(on_gpu)
    assert not finished.query(), "normalize should not wait for the GPU"


def main():
    failed = 0
    for fn in CHECKS:
        faulthandler.dump_traceback_later(SECONDS_FOR_A_CHECK, exit=True)
        try:
            fn()
            outcome = "passed"
        except CannotRun as reason:
            outcome = f"NOT RUN: {reason}"
        except Exception:
            traceback.print_exc()
            outcome, failed = "FAILED", failed + 1
        print(f"{fn.__name__.replace('_', ' '):64}{outcome}", flush=True)
    print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}")
    return failed


if __name__ == "__main__":
    sys.exit(bool(main()))
