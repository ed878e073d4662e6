import pytest

import feedline as fl
from feedline.core import seeds
from feedline.testing import check_pipe
from tests.resuming import cut, rest
from tests.stages.reads import Reads


def length(n):
    """Uniform from 1 to 1,024."""
    return seeds.draw(0, n) % 1024 + 1


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"sort_key": sorted}, {"sort_key": sorted, "bucket_num": 2, "use_in_batch_shuffle": False}]
)
def test_bucketbatch_gives_full_batches_but_for_the_last_and_resumes(options, drop_last):
    pipe = fl.items(range(20)).shuffle().bucketbatch(3, drop_last, 2, **options)
    batches = check_pipe(pipe, workers=0, lanes=None if drop_last else 2)
    assert [len(batch) for batch in batches] == [3] * 6 + [2] * (not drop_last)
    assert len({n for batch in batches for n in batch}) == (18 if drop_last else 20)


def test_bucketbatch_sorts_each_bucket_and_orders_its_batches_anew_in_each_epoch():
    loader = fl.Loader(fl.items(range(39, -1, -1)).bucketbatch(2, batch_num=10, sort_key=sorted))
    first, second = list(loader), list(loader)
    assert sorted(first[:10]) == sorted(second[:10]) == [[n, n + 1] for n in range(20, 40, 2)]
    assert first != second


def test_a_sort_key_that_does_not_return_the_bucket_is_an_error():
    with pytest.raises(ValueError, match="must return it sorted"):
        list(fl.items(range(4)).bucketbatch(2, sort_key=list.sort))


def test_a_seeds_order_of_batches_never_changes():
    expected = [[2, 6], [0, 1], [5, 7], [3, 4]]
    assert list(fl.items(range(8)).bucketbatch(2, batch_num=2, bucket_num=2, sort_key=sorted)) == expected
    assert list(fl.items(range(1, 7)).max_token_bucketize(6, int)) == [[4], [1, 2, 3], [5], [6]]


@pytest.mark.parametrize(("include_padding", "size"), [(False, sum), (True, lambda batch: max(batch) * len(batch))])
def test_token_batches_keep_to_the_count_and_resume(include_padding, size):
    lengths = [length(n) for n in range(40)]
    pipe = fl.items(lengths).max_token_bucketize(2000, int, buffer_size=15, include_padding=include_padding)
    batches = check_pipe(pipe, workers=0, lanes=2, cuts=8)
    assert 1800 < max(map(size, batches)) <= 2000
    assert sorted(n for batch in batches for n in batch) == sorted(lengths)


def test_padding_stays_under_five_percent_all_through_a_long_pass():
    pipe = fl.items(range(30_000)).map(length).max_token_bucketize(16384, int, buffer_size=1000, include_padding=True)
    late = list(pipe)[300:]
    assert sum(map(sum, late)) / sum(max(batch) * len(batch) for batch in late) >= 0.95


def test_items_outside_the_given_lengths_are_left_out_and_no_others():
    words = fl.items(["", "a", "bb", "ccc", "dddddd"])
    assert list(words.max_token_bucketize(5, min_len=1, max_len=2)) == [["a", "bb"]]
    with pytest.raises(fl.DataError, match=r"(?s)cannot fit item 4, of length 6.*max_len=5"):
        list(words.max_token_bucketize(5))
    with pytest.raises(ValueError, match="min_len <= max_len <= max_token_count"):
        words.max_token_bucketize(5, max_len=6)


def test_a_restore_reads_about_four_buffers_at_most_even_if_few_items_are_kept():
    source = Reads()
    pipe = fl.items(range(20_000)).filter(source).max_token_bucketize(60, length, max_len=60, buffer_size=100)
    before, state = cut(pipe, 500)
    with fl.Loader(pipe) as loader:
        loader.load_state_dict(state)
        source.reads = 0
        next(iter(loader))
    assert source.reads < 1000
    assert before + rest(pipe, state) == list(pipe)
