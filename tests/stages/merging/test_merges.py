import pytest

import feedline as fl
from feedline.testing import check_pipe
from tests.resuming import Spy, cut, rest, streamed

KINDS = {"indexed": fl.items, "streamed": streamed, "of unknown length": lambda values: fl.items(lambda: values)}

EXPECTED = {
    "concat": ["a", "b", "c", 1, 2, "w", "x", "y", "z"],
    "zip": [("a", 1, "w"), ("b", 2, "x")],
    "zip_longest": [("a", 1, "w"), ("b", 2, "x"), ("c", None, "y"), (None, None, "z")],
    "mux": ["a", 1, "w", "b", 2, "x"],
    "mux_longest": ["a", 1, "w", "b", 2, "x", "c", "y", "z"],
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("method", EXPECTED)
def test_a_merge_resumes_and_gives_the_same_records_in_lanes(method, kind):
    pipe = getattr(kind("abc"), method)(kind([1, 2]), kind("wxyz"))
    assert check_pipe(pipe, workers=0, lanes=2) == EXPECTED[method]


@pytest.mark.parametrize("method", EXPECTED)
def test_advancing_gives_the_rest_from_any_point(method):
    pipe = getattr(streamed("abc").map(str), method)(streamed([1, 2]), streamed("wxyz"))
    expected = EXPECTED[method]
    assert len(pipe) == len(expected)
    for read in range(len(expected)):
        for passed in range(1, len(expected) - read):
            with fl.Loader(pipe) as loader:
                run = iter(loader)
                assert [next(run) for _ in range(read)] == expected[:read]
                loader.advance(passed)
                assert rest(pipe, loader.state_dict()) == list(run) == expected[read + passed :]


@pytest.mark.parametrize("method", EXPECTED)
def test_maps_do_not_run_for_items_that_are_passed_over(method):
    spy = Spy()
    numbers = streamed(range(10)).map(spy)
    list(getattr(numbers, method)(numbers).skip(8 if "zip" in method else 16))
    assert len(spy.seen) == 4


def test_a_shuffle_after_concat_permutes_the_whole_and_looks_each_item_up_once():
    spy = Spy()
    pipe = fl.items(range(30_000)).concat(fl.items(range(30_000, 60_000)).map(spy)).shuffle()
    assert list(pipe) == list(fl.items(range(60_000)).shuffle())
    assert len(spy.seen) == 30_000


def test_indexed_merges_go_through_slices_nested_shuffles_lanes_and_workers():
    a, b = fl.items(range(9)).shuffle().map(abs), fl.items(range(9, 14)).enumerate()
    pipe = a.concat(fl.items([]), b).skip(2).shuffle().zip(fl.items(range(20))).shuffle()
    items = check_pipe(pipe, lanes=3, cuts=4)
    assert sorted(n for _, n in items) == list(range(12))
    assert {item for item, _ in items} == {*list(a)[2:], *b}
    assert list(a.concat(b).header(10)) == [*a, (0, 9)]


def test_items_of_different_inputs_draw_different_numbers():
    pipe = fl.items(range(50)).concat(fl.items(range(50))).shuffle().random_map(lambda _, rng: rng.random())
    assert len(set(pipe)) == 100


def test_a_map_between_two_concats_may_come_and_go_with_a_checkpoint():
    two, third = fl.items("ab").concat(streamed("cd")), fl.items("e")
    _, state = cut(two.concat(third), 3)
    assert rest(two.map(str.upper).concat(third), state) == ["D", "e"]


def test_an_endless_input_leaves_zip_the_length_of_the_other():
    assert len(fl.items("abc").zip(fl.items([1]).cycle())) == 3
    with pytest.raises(TypeError):
        len(fl.items("abc").zip(fl.items([1]).filter(bool).cycle()))


def test_each_lane_of_a_mux_gets_whole_rounds():
    pipe = streamed("abcd").mux(streamed(range(4)))
    assert list(fl.Loader(pipe, rank=1, world_size=2)) == ["b", 1, "d", 3]


def test_a_list_is_not_taken_for_a_pipe():
    with pytest.raises(TypeError, match=r"(?s)Each argument of zip must be a feedline pipe.*items\(\)"):
        fl.items("a").zip([1])


def first(pair):
    return pair[0]


def join(left, ref, **options):
    return fl.items([(key, "left") for key in left]).zip_with_iter(fl.items(ref), first, str.lower, **options)


def test_a_join_keeps_the_left_order_and_resumes():
    expected = [((key, "left"), key.upper()) for key in "abcdefg"]
    assert check_pipe(join("abcdefg", "CAXBGFED"), workers=0, lanes=2) == expected
    assert len(join("abc", "ABCD")) == 3


def test_a_join_can_keep_the_key_and_merge():
    assert list(join("ab", "BA", keep_key=True)) == [("a", (("a", "left"), "A")), ("b", (("b", "left"), "B"))]
    assert list(join("ab", "BA", merge_fn=lambda left, ref: left[0] + ref)) == ["aA", "bB"]
    assert list(join("a", "A", keep_key=True, merge_fn=lambda left, ref: ref)) == [("a", "A")]


@pytest.mark.parametrize(
    ("left", "ref", "text"),
    [
        ("ab", "AC", "no match in ref for the key 'b', of item 1"),
        ("ab", "BBA", "the key 'b' twice in ref"),
        ("ab", "AAB", "the key 'a' twice in ref"),
        ("aba", "AB", "the key 'a' twice in the left side, the second time on item 2"),
    ],
)
def test_a_missing_or_repeated_key_is_an_error_that_names_it(left, ref, text):
    with pytest.raises(fl.DataError, match=text):
        list(join(left, ref))


def test_a_full_join_names_the_key_that_it_waits_for_and_goes_on_with_a_larger_buffer():
    with pytest.raises(BufferError, match=r"zip_with_iter\(buffer_size=2\) is full.*the key 'b'"):
        list(join("abcde", "AEDCB", buffer_size=2))
    _, state = cut(join("abcde", "AEDCB", buffer_size=2), 1)
    assert [ref for _, ref in rest(join("abcde", "AEDCB", buffer_size=3), state)] == ["B", "C", "D", "E"]
