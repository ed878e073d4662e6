import json
import os
import pickle
import subprocess
import sys
from functools import reduce
from itertools import islice

import pytest

import feedline as fl
from feedline.datapipes import functional_datapipe, traverse, traverse_dps
from feedline.datapipes import iter as dp
from feedline.datapipes.iter import IterableWrapper, IterDataPipe, SampleMultiplexer
from feedline.datapipes.map import SequenceWrapper
from feedline.testing import check_pipe
from tests.datapipes.support import EVERY_NUMBER_ONCE, Buffering, Passing, numbers, sharded, with_pid


@pytest.mark.parametrize("build", EVERY_NUMBER_ONCE.values(), ids=EVERY_NUMBER_ONCE)
def test_each_record_comes_once_in_a_loop_over_lanes_and_over_ranks(build):
    datapipe = build()
    ranks = [fl.Loader(build(), rank=rank, world_size=3, uneven="keep") for rank in range(3)]
    lanes = fl.Loader(build(), lanes=3, uneven="keep")
    for _ in range(2):
        assert sorted(datapipe) == sorted(lanes) == sorted(x for rank in ranks for x in rank) == list(range(24))


@pytest.mark.parametrize("build", EVERY_NUMBER_ONCE.values(), ids=EVERY_NUMBER_ONCE)
def test_a_loader_resumes_a_datapipe_exactly(build):
    loader, resumed = fl.Loader(build(), seed=3), fl.Loader(build())
    list(loader)
    items = iter(loader)
    assert len(list(islice(items, 10))) == 10
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert list(resumed) == list(items)


OWN_STAGES = {
    "in_batch_shuffle": lambda: numbers(10).batch(4).in_batch_shuffle(),
    "shuffled_flatmap": lambda: numbers(10).batch(3).shuffled_flatmap(buffer_size=2),
    "round_robin_demux": lambda: dp.MultiplexerLongest(*numbers(10).round_robin_demux(3)),
    "random_split": lambda: numbers(10).random_split({"a": 2, "b": 1}, 0, target="a"),
    "webdataset": lambda: IterableWrapper([(f"{n // 3}.{n}", n) for n in range(10)]).webdataset(),
    "paragraphs": lambda: IterableWrapper([("f", x.strip()) for x in "ab cde  f"]).lines_to_paragraphs(),
    "map style": lambda: SequenceWrapper(range(10)).map(str).shuffle(),
    "user's": lambda: Passing(numbers(10).shuffle()),
}


@pytest.mark.parametrize("build", OWN_STAGES.values(), ids=OWN_STAGES)
def test_the_stages_that_only_datapipes_have_resume_at_every_cut(build):
    assert len(check_pipe(fl.items(build()), workers=0)) > 2


def test_the_seeded_orders_of_those_stages_never_change():
    assert list(fl.items(numbers(6).batch(3).in_batch_shuffle())) == [[2, 0, 1], [3, 5, 4]]
    assert list(fl.items(numbers(6).batch(3).shuffled_flatmap())) == [3, 4, 5, 0, 1, 2]


RANDOM = {
    "shuffle": lambda: numbers(50).shuffle(),
    "sliding": lambda: numbers(50).shuffle(buffer_size=9).batch(2),
    "before a fork": lambda: numbers(50).shuffle().fork(2)[0],
    "inside a user's": lambda: Passing(numbers(50).shuffle()).map(str),
    "beside a seeded one": lambda: numbers(2).shuffle().set_seed(1).concat(numbers(50).shuffle()),
    "map style": lambda: SequenceWrapper(range(50)).shuffle(),
    "multiplexer": lambda: SampleMultiplexer({numbers(50): 1, numbers(50).map(str): 1}),
    "bucketbatch": lambda: numbers(50).bucketbatch(2),
}


@pytest.mark.filterwarnings("ignore:Some child DataPipes")
@pytest.mark.parametrize("build", RANDOM.values(), ids=RANDOM)
def test_an_unseeded_pass_has_a_new_order(build):
    datapipe = build()
    assert list(datapipe) != list(datapipe)


def test_a_seed_serves_one_pass_and_moves_equal_lengths_alike():
    texts, labels = numbers(50).map(str).shuffle().set_seed(4), numbers(50).shuffle().set_seed(4)
    pairs = texts.zip(labels)
    assert all(text == str(label) for text, label in pairs)
    assert not all(text == str(label) for text, label in pairs)


def test_branches_that_are_iterated_apart_share_one_shuffled_pass():
    reads = []
    a, b = numbers(50).map(lambda x: reads.append(x) or x).shuffle().fork(2)
    for _ in range(2):
        assert list(a.map(int)) == list(Passing(b))
    assert len(reads) == 100


def test_starting_a_branch_again_warns_of_the_unfinished_one():
    a, _ = numbers(5).fork(2)
    list(a)
    with pytest.warns(UserWarning, match="Some child DataPipes are not exhausted"):
        assert list(a) == [0, 1, 2, 3, 4]


def test_a_branch_leads_to_the_shared_fork_and_that_to_the_input():
    source = numbers(3)
    a, b = source.fork(2)
    both, fork = a.zip(b), a.main_datapipe
    shared = {id(fork): (fork, {id(source): (source, {})})}
    assert (b.main_datapipe, fork.main_datapipe) == (fork, source)
    assert traverse(both) == traverse_dps(both) == {id(both): (both, {id(a): (a, shared), id(b): (b, shared)})}


BUFFERED = {
    "fork": lambda **size: numbers(3).fork(2, **size)[0].main_datapipe,
    "demux": lambda **size: numbers(3).demux(2, bool, **size)[0].main_datapipe,
    "round_robin_demux": lambda **size: numbers(3).round_robin_demux(2, **size)[0].main_datapipe,
    "unzip": lambda **size: numbers(3).unzip(2, **size)[0].main_datapipe,
    "groupby": lambda **size: numbers(3).groupby(bool, **size),
    "shuffle": lambda **size: numbers(3).shuffle(**size),
    "max_token_bucketize": lambda **size: numbers(3).max_token_bucketize(9, **size),
    "zip_with_iter": lambda **size: numbers(3).zip_with_iter(numbers(3), abs, **size),
}


@pytest.mark.parametrize("build", BUFFERED.values(), ids=BUFFERED)
def test_buffers_follow_the_one_rule(build):
    assert build().buffer_size is fl.DEFAULT_BUFFER
    assert build(buffer_size=None).buffer_size is None
    with pytest.raises(ValueError, match="None for no limit"):
        build(buffer_size=-1)


@pytest.mark.parametrize(
    ("method", "replacement"),
    [
        ("list_files_by_ais", "FSSpecFileLister"),
        ("load_files_by_ais", "FSSpecFileOpener"),
        ("list_files_by_iopath", "FSSpecFileLister"),
        ("open_files_by_iopath", "FSSpecFileOpener"),
        ("save_by_iopath", "FSSpecSaver"),
        ("read_from_gdrive", "HttpReader"),
        ("load_from_rar", "ZipArchiveLoader"),
        ("dataframe", "collate"),
        ("load_parquet_as_df", "read_parquet"),
    ],
)
def test_what_is_left_out_names_its_replacement(method, replacement):
    with pytest.raises(NotImplementedError, match=replacement):
        getattr(numbers(1), method)()


def test_a_method_name_cannot_be_taken_twice():
    with pytest.raises(ValueError, match="'map' is taken"):
        functional_datapipe("map")(Passing)


def test_a_subclass_without_iter_says_so():
    with pytest.raises(NotImplementedError, match="Empty must define __iter__"):
        list(type("Empty", (IterDataPipe,), {})().map(str))


def test_a_graph_with_lambdas_and_a_fork_survives_plain_pickle():
    a, b = numbers(3).map(lambda x: x + 1).fork(2)
    assert list(pickle.loads(pickle.dumps(a.zip(b)))) == [(1, 1), (2, 2), (3, 3)]


def test_a_loader_refuses_a_datapipe_that_has_been_given_a_shard():
    datapipe = sharded()
    datapipe.apply_sharding(2, 1)
    with pytest.raises(ValueError, match="rank=1, world_size=2"):
        fl.Loader(datapipe)


def test_maps_before_a_users_datapipe_run_on_workers():
    with fl.Loader(Passing(numbers(4).map(with_pid)).batch(2).unbatch(), workers=1) as loader:
        assert [(x, pid == os.getpid()) for x, pid in loader] == [(x, False) for x in range(4)]


def test_hundreds_of_datapipes_can_be_joined_one_at_a_time():
    assert list(reduce(dp.Concater, (IterableWrapper([n]) for n in range(400)))) == list(range(400))


def test_a_users_datapipe_may_be_read_twice_in_one_plan():
    held = Buffering(numbers(9).shuffle())
    assert sorted(fl.Loader(held.zip(held))) == [(n, n) for n in range(9)]


def test_the_three_packages_work_without_torch():
    program = """if True:
        import sys
        sys.modules["torch"] = None
        from feedline import dataloader2, nodes
        from feedline.datapipes.iter import IterableWrapper
        batches = IterableWrapper(range(4)).shuffle().sharding_filter().batch(4).collate()
        assert sorted(*batches) == sorted(*dataloader2.DataLoader2(batches)) == [0, 1, 2, 3]
        assert sorted(nodes.Loader(nodes.Shuffler(nodes.IterableWrapper("ab")))) == ["a", "b"]
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def shuffled_shard(number):
    return numbers(20).shuffle().map(lambda x: x + 20 * number)


@pytest.mark.parametrize("method", ["flatmap", "shuffled_flatmap"])
def test_a_datapipe_from_flatmap_has_an_order_of_its_own_for_each_item_epoch_and_seed(method):
    datapipe = getattr(numbers(2), method)(shuffled_shard)
    loader = fl.Loader(datapipe)
    epochs = [list(loader), list(loader), list(fl.Loader(datapipe, seed=1))]
    orders = {tuple(x % 20 for x in epoch if x // 20 == shard) for epoch in epochs for shard in range(2)}
    assert len(orders) == 6
    assert check_pipe(fl.items(datapipe), workers=int(method == "flatmap"), lanes=3, cuts=5) == epochs[0]


@pytest.mark.parametrize("run", [lambda datapipe: datapipe, fl.Loader], ids=["loop", "loader"])
def test_a_shuffle_inside_flatmap_does_not_leak_records_between_the_parts_of_a_split(run):
    parts = numbers(2).flatmap(shuffled_shard).random_split({"a": 1, "b": 1}, 0, total_length=40)
    first, second = map(run, parts)
    list(first)
    assert sorted([*first, *second]) == list(range(40))
