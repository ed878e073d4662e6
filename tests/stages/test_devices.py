"""What can be checked without a GPU; `scripts/check_cuda.py` has the rest. The `meta` device shows what was moved."""

import threading
from collections import UserDict, deque, namedtuple
from collections.abc import MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import feedline as fl
from feedline.datapipes import DataChunk
from feedline.stages import devices
from feedline.testing import check_pipe

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Sample:
    x: object
    name: str


def test_tensors_and_numeric_arrays_move_wherever_they_are_nested():
    words = np.array(["a"])
    frozen = np.frombuffer(b"\0\0\0\1", ">i4")
    item = {"pair": Pair(torch.ones(2), [frozen]), "sample": Sample((np.ones(3)[::-1],), "n"), "words": words}
    (moved,) = fl.items([item]).to_device("meta")
    tensors = [moved["pair"].x, moved["pair"].y[0], moved["sample"].x[0]]
    assert [(tensor.device.type, *tensor.shape) for tensor in tensors] == [("meta", 2), ("meta", 1), ("meta", 3)]
    assert (moved["words"] is words, moved["sample"].name) == (True, "n")
    assert (item["pair"].x.device.type, type(item["sample"].x[0])) == ("cpu", np.ndarray)


def test_an_object_with_its_own_to_is_moved_off_the_consumers_thread_and_stays_out_of_workers():
    class Graph:
        def to(self, device):
            return str(device), threading.current_thread().name

    with fl.Loader(fl.items([Graph()]).to_device("cpu"), workers=1, prefetch=0) as loader:
        assert list(loader) == [("cpu", "feedline prefetch")]


@pytest.mark.parametrize("stage", [lambda pipe: pipe.pin_memory(), lambda pipe: pipe.to_device("cuda:0")])
def test_without_a_gpu_items_pass_through_with_one_warning(stage, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    devices._say_once.cache_clear()
    arrays = [np.ones(1), np.ones(2)]
    with pytest.warns(UserWarning, match="found no GPU") as caught:
        passes = [list(stage(fl.items(arrays))) for _ in range(2)]
    assert len(caught) == 1
    assert all(given is array for items in passes for given, array in zip(items, arrays, strict=True))


def test_moving_keeps_the_length_and_the_checkpoint():
    batches = check_pipe(fl.items(range(7)).batch(2).collate().to_device("cpu"), workers=0)
    assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3], [4, 5], [6]]


def test_an_unknown_device_is_refused_when_the_pipe_is_built():
    with pytest.raises(ValueError, match="device must be"):
        fl.items([1]).to_device("gpu")


@pytest.mark.parametrize("kind", [DataChunk, deque])
def test_tensors_move_inside_subclasses_of_list_and_deques(kind):
    batch = kind([torch.zeros(1)])
    (moved,) = fl.items([batch]).to_device("meta")
    assert (type(moved), moved[0].device.type, batch[0].device.type) == (kind, "meta", "cpu")


class Wrapping(MutableMapping):
    __slots__ = ("fields",)

    def __init__(self, fields):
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


class MovesInPlace(UserDict):
    def to(self, device):
        self["x"] = self["x"].to(device)
        return self


@pytest.mark.parametrize("kind", [Wrapping, lambda fields: Wrapping(Wrapping(fields)), UserDict, MovesInPlace])
def test_a_mapping_is_moved_as_a_copy(kind):
    source = kind({"x": np.ones(2)})
    (moved,) = fl.items([source]).to_device("meta")
    assert (type(moved), moved["x"].device.type, type(source["x"])) == (type(source), "meta", np.ndarray)


def test_a_mapping_with_its_own_to_decides_what_moves():
    (moved,) = fl.items([MovesInPlace(x=torch.ones(1), lengths=torch.ones(1))]).to_device("meta")
    assert (moved["x"].device.type, moved["lengths"].device.type) == ("meta", "cpu")


def test_a_tensordict_that_is_tied_to_the_cpu_moves():
    from tensordict import TensorDict

    source = TensorDict({"x": torch.ones(2), "inner": {"y": torch.ones(2)}}, [2], device="cpu").lock_()
    (moved,) = fl.items([source]).to_device("meta")
    assert (moved.device.type, moved["inner", "y"].device.type, source["x"].device.type) == ("meta", "meta", "cpu")


@pytest.fixture
def four_gpus(monkeypatch):
    """Stands in for the part of CUDA that keeps a current device for each thread."""
    current = threading.local()

    @contextmanager
    def device(chosen):
        before, current.index = torch.cuda.current_device(), chosen.index
        yield
        current.index = before

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: hasattr(current, "index"))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: vars(current).setdefault("index", 0))
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: setattr(current, "index", index))
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(devices, "_to_cuda", lambda item, device: item.pin_memory())


@pytest.mark.parametrize("stage", [lambda pipe: pipe.pin_memory(), lambda pipe: pipe.to_device("cuda")])
@pytest.mark.parametrize(
    "run", [list, lambda pipe: list(fl.Loader(pipe)), lambda pipe: list(fl.Loader(pipe.cycle(2).prefetch(2)))[1:]]
)
def test_the_copying_thread_works_alone_and_on_the_trainers_device(stage, run, four_gpus):
    class Batch:
        def pin_memory(self):
            return torch.cuda.current_device(), torch.get_num_threads()

    threads, pipe = torch.get_num_threads(), stage(fl.items([Batch()]))
    assert not torch.cuda.is_initialized()
    torch.cuda.set_device(3)
    assert (run(pipe), torch.get_num_threads()) == ([(3, 1)], threads)
