"""Hugging Face's datasets as sources, and its Trainer as a consumer, with the real libraries on local data."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from operator import itemgetter

import pytest
import torch

import feedline as fl
from feedline.torch import DataLoader, as_dataset
from tests.run.lanes.test_order import in_turn, merged, ranks_of

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")

STREAMS = {
    "plain": lambda stream: stream,
    "mapped": lambda stream: stream.map(lambda rows: rows, batched=True, batch_size=5).filter(lambda row: True),
    "shuffled": lambda stream: stream.shuffle(seed=1, buffer_size=5),
    "shuffled, then mapped": lambda stream: stream.shuffle(seed=1, buffer_size=5).map(lambda row: row),
}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    import datasets

    folder = tmp_path_factory.mktemp("hugging-face")
    for shard in range(3):
        (folder / f"{shard}.jsonl").write_text("".join(f'{{"n": {n}}}\n' for n in range(4 * shard, 4 * shard + 4)))
    files = sorted(map(str, folder.glob("*.jsonl")))

    def load(streaming):
        if streaming:
            return datasets.IterableDataset.from_json(files, cache_dir=str(folder / "cache"))
        return datasets.Dataset.from_json(files, cache_dir=str(folder / "cache"))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        yield load


def numbers(dataset):
    return fl.items(dataset).map(itemgetter("n"))


def test_a_map_style_dataset_is_indexed_and_splits_over_ranks(load):
    pipe = numbers(load(streaming=False)).shuffle()
    assert len(pipe) == 12
    loaders = ranks_of(pipe, 4)
    assert in_turn(loaders, 1) + in_turn(ranks_of(pipe, 2, merged(loaders))) == list(fl.items(range(12)).shuffle())


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_resumes_with_the_same_rows_in_the_same_order(load, kind):
    def loader():
        return fl.Loader(numbers(STREAMS[kind](load(streaming=True))))

    unbroken = loader()
    first, second = list(unbroken), list(unbroken)
    assert sorted(first) == sorted(second) == list(range(12))
    assert (first != second) == kind.startswith("shuffled")
    for cut in (3, 4, 7, 12):
        stopped, resumed = loader(), loader()
        list(islice(stopped, cut))
        resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
        assert (list(resumed), list(resumed)) == (first[cut:], second)
        resumed.set_epoch(0)
        assert list(resumed) == first


@pytest.mark.parametrize("kind", ["plain", "shuffled"])
def test_a_stream_gives_each_row_once_over_ranks(load, kind):
    pipe = numbers(STREAMS[kind](load(streaming=True)))
    loaders = ranks_of(pipe, 2, lanes=4, uneven="keep")
    assert in_turn(loaders, 3) + in_turn(ranks_of(pipe, 4, merged(loaders), uneven="keep")) == list(pipe)


def test_lanes_copy_a_stream_in_a_process_that_has_used_the_hub(load):
    from huggingface_hub import HfFileSystem

    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(HfFileSystem, endpoint="http://127.0.0.1:9", token="unused").result()
    assert list(fl.Loader(numbers(load(streaming=True)), lanes=2)) == list(range(12))


def rows_of(shards, opened):
    for shard in shards:
        opened(shard)
        yield from ({"n": 10 * shard + row} for row in range(6))


OPENED = []


def note_opened(shard):
    OPENED.append(shard)


def in_shards(count):
    import datasets

    options = {"shards": list(range(count)), "opened": note_opened}
    return datasets.IterableDataset.from_generator(rows_of, gen_kwargs=options)


@pytest.mark.parametrize(("shards", "lanes"), [(6, 3), (8, 3), (2, 3), (1, 2)])
def test_by_shard_gives_each_row_once_to_even_lanes_that_open_little_more_than_their_own(shards, lanes):
    pipe = fl.items(in_shards(shards), by_shard=True).map(itemgetter("n"))
    loaders, epochs = ranks_of(pipe, lanes, uneven="keep"), []
    for _ in range(2):
        parts = []
        for loader in loaders:
            OPENED.clear()
            parts.append(list(loader))
            assert len(OPENED) <= shards // lanes + 2 * bool(shards % lanes)
        assert {len(part) for part in parts} == {6 * shards // lanes}
        epochs.append([n for part in parts for n in part])
        assert sorted(epochs[-1]) == [10 * shard + row for shard in range(shards) for row in range(6)]
    assert epochs[0] != epochs[1] or shards < 3


@pytest.mark.parametrize("kind", ["mapped", "shuffled"])
def test_by_shard_resumes_on_other_ranks_in_the_second_epoch(load, kind):
    pipe = fl.items(STREAMS[kind](load(streaming=True)), by_shard=True).map(itemgetter("n"))
    alone = fl.Loader(pipe, lanes=2)
    assert sorted(alone) == list(range(12))
    whole = list(alone)
    for steps in (1, 4, 5):
        loaders = ranks_of(pipe, 2, uneven="keep")
        for loader in loaders:
            loader.set_epoch(1)
        assert in_turn(loaders, steps) + in_turn(ranks_of(pipe, 1, merged(loaders), uneven="keep")) == whole


def test_by_shard_refuses_what_would_give_other_rows():
    from datasets import interleave_datasets
    from datasets.distributed import split_dataset_by_node

    stream = in_shards(4)
    for changed in stream.take(5), stream.skip(5).map(dict), stream.repeat(2), interleave_datasets([stream, stream]):
        with pytest.raises(ValueError, match="would give other rows"):
            fl.items(changed, by_shard=True)
    with pytest.raises(ValueError, match="second split"):
        fl.items(split_dataset_by_node(stream, 0, 2), by_shard=True)
    with pytest.raises(TypeError, match="not a list"):
        fl.items([1], by_shard=True)


def test_a_stream_inside_a_pipe_gives_each_row_once_over_torchs_workers(load):
    loader = torch.utils.data.DataLoader(as_dataset(numbers(load(streaming=True))), None, num_workers=2)
    assert sorted(loader) == list(range(12))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", ["plain", "shuffled"])
def test_the_drop_in_loader_resumes_a_stream(load, kind, workers):
    def loader():
        stream = STREAMS[kind](load(streaming=True))
        options = {"num_workers": workers, "persistent_workers": bool(workers)}
        return DataLoader(stream, 2, collate_fn=lambda rows: [row["n"] for row in rows], **options)

    stopped, resumed = loader(), loader()
    whole = list(stopped)
    assert sorted(n for batch in whole for n in batch) == list(range(12))
    list(islice(stopped, 3))
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert (list(resumed), list(resumed)) == (whole[3:], whole)


def test_the_drop_in_loader_fetches_a_map_style_dataset_in_batches(load):
    assert [batch["n"].tolist() for batch in DataLoader(load(streaming=False), 8)] == [[*range(8)], [8, 9, 10, 11]]


@pytest.mark.slow
def test_the_trainer_sees_each_row_once_an_epoch_in_a_new_order(tmp_path):
    import transformers

    seen = []

    class Model(torch.nn.Linear):
        def forward(self, n):
            seen.extend(n.tolist())
            return {"loss": super().forward(n.float()[:, None]).mean()}

    arguments = transformers.TrainingArguments(
        tmp_path,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        dataloader_num_workers=2,
        use_cpu=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    dataset = as_dataset(fl.items(range(16)).shuffle().map(lambda n: {"n": n}))
    transformers.Trainer(Model(1, 1), arguments, train_dataset=dataset).train()
    assert sorted(seen[:16]) == sorted(seen[16:]) == list(range(16))
    assert seen[:16] != seen[16:]
