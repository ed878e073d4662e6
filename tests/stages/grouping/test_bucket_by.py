import random
from itertools import islice

import pytest

import feedline as fl
from feedline.testing import check_pipe
from tests.resuming import Counter, Spy, cut, rest, streamed


def keyed(n, keys=5):
    rng = random.Random(0)
    return [(min(rng.randrange(keys), rng.randrange(keys)), number) for number in range(n)]


def first(pair):
    return pair[0]


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("size", [3, lambda key: key + 1])
def test_each_item_comes_once_in_a_batch_of_one_key(aligned, size):
    pipe = streamed(keyed(70)).bucket_by(first, size, aligned=aligned, buffer_size=8)
    batches = check_pipe(pipe, workers=0, lanes=2, cuts=8)
    assert sorted(item for batch in batches for item in batch) == sorted(keyed(70))
    assert all(len(set(map(first, batch))) == 1 for batch in batches)
    assert all(len(batch) <= (size(batch[0][0]) if callable(size) else size) for batch in batches)


def test_a_full_buffer_lets_out_its_fullest_bucket_and_drop_last_says_what_it_drops(caplog):
    pipe = fl.items("abbcaaa")
    assert ["".join(batch) for batch in pipe.bucket_by(str, 3, buffer_size=4)] == ["bb", "aaa", "c", "a"]
    assert list(pipe.bucket_by(str, 3, True, buffer_size=4)) == [["a"] * 3]
    assert "the key 'b' did not fill a batch" in caplog.text


@pytest.mark.parametrize("keys", [7, 40, 400])
def test_the_batches_are_those_of_a_plain_model(keys):
    def size(key):
        return 2 + key % 4

    expected, buckets, items = [], {}, keyed(1500, keys)

    def let_out(key=None):
        fullest = max(buckets, key=lambda key: (len(buckets[key]) / size(key), -buckets[key][0][1]))
        expected.append(buckets.pop(fullest if key is None else key))

    def let_out_overdue(read):
        if buckets and read >= (oldest := min(buckets.values(), key=lambda held: held[0][1])[0])[1] + 4 * 12:
            let_out(oldest[0])

    for key, number in items:
        buckets.setdefault(key, []).append((key, number))
        if len(buckets[key]) == size(key):
            let_out(key)
        let_out_overdue(number + 1)
        if sum(map(len, buckets.values())) == 12:
            let_out()
    while buckets:
        let_out()
    assert list(fl.items(items).bucket_by(first, size, buffer_size=12)) == expected


def test_a_tensor_is_refused_as_a_key():
    import torch

    with pytest.raises(TypeError, match=r"\.item\(\)"):
        list(fl.items(torch.ones(4)).bucket_by(lambda value: (0, value), 2))


def test_a_rank_maps_only_its_own_items():
    spy = Spy()
    list(fl.Loader(fl.items(range(100)).map(spy).bucket_by(lambda n: n % 3, 4), rank=1, world_size=4, uneven="keep"))
    assert spy.seen == list(range(1, 100, 4))


@pytest.mark.parametrize("aligned", [False, True])
def test_a_rare_key_does_not_make_a_restore_reach_back(aligned):
    def pipe(source):
        return fl.items(source).bucket_by(lambda n: n == 3, 4, aligned=aligned, buffer_size=20)

    before, state = cut(pipe(Counter(10_000)), 1000)
    assert [3] in before
    loader = fl.Loader(pipe(source := Counter(10_000)))
    loader.load_state_dict(state)
    next(iter(loader))
    assert source.reads < 4 * 20 + 300


def test_aligned_ranks_take_the_same_bucket_or_a_neighbour():
    def gaps(aligned):
        pipe = fl.items(keyed(16_000)).bucket_by(first, 4, aligned=aligned, buffer_size=1000)
        ranks = [islice(fl.Loader(pipe, rank=rank, world_size=2, uneven="keep"), 1500) for rank in range(2)]
        return [abs(a[0][0] - b[0][0]) for a, b in zip(*ranks, strict=True)]

    aligned, free = gaps(True), gaps(False)
    assert aligned.count(0) > 0.85 * 1500 and sum(gap > 1 for gap in aligned) < 15
    assert free.count(0) < 0.4 * 1500


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"key_fn": lambda n: [n]}, "(?s)unhashable.*item 0"),
        ({"key_fn": lambda n: float("nan")}, "not equal to itself"),
        ({"batch_size": lambda key: 0}, r"batch_size\(0\) must be 1 or more"),
        ({"batch_size": 9, "buffer_size": 8}, "does not fit"),
        ({"aligned": True, "buffer_size": None}, "needs a limit"),
        ({"aligned": True, "key_fn": lambda n: n or None}, "can be sorted"),
    ],
)
def test_bad_keys_and_sizes_say_what_is_wrong(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        list(fl.items(range(3)).bucket_by(**{"key_fn": int, "batch_size": 1} | options))


def test_lengths_and_limits_may_be_seconds():
    clips = fl.items([0.25, 2.5, 0.5, 1.25, 1.5, 3.0]).max_token_bucketize(2.75, float, min_len=0.5, max_len=2.5)
    assert sorted(check_pipe(clips, workers=0)) == [[0.5, 1.25], [1.5], [2.5]]


def test_a_sort_key_for_single_items_says_what_is_wanted():
    for key in (lambda item: item["n"], lambda item: len(item)):
        with pytest.raises((TypeError, ValueError), match="takes a list and must return it sorted"):
            list(fl.items([{"n": 1}]).bucketbatch(2, sort_key=key))


@pytest.mark.parametrize(
    "bucketed", [lambda pipe: pipe.max_token_bucketize(20), lambda pipe: pipe.bucketbatch(3, sort_key=len)]
)
def test_a_window_whose_items_now_have_other_lengths_is_not_resumed(bucketed):
    _, state = cut(bucketed(fl.items(range(40)).map(lambda n: [n] * (1 + n % 7))), 2)
    with pytest.raises(fl.StateError, match="other batches"):
        rest(bucketed(fl.items(range(40)).map(lambda n: [n] * (1 + n % 5))), state)
