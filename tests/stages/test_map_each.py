import pytest

import feedline as fl
from tests.resuming import cut, rest


@pytest.mark.parametrize("workers", [0, 1])
def test_a_bad_member_costs_one_sample_and_is_counted_and_named(workers, caplog):
    samples = [{"__key__": f"k{n}", "n": "x" if n == 4 else str(n)} for n in range(6)]
    pipe = fl.items(samples).batch(3).map_each(lambda sample: int(sample["n"]), on_error="skip").collate()
    with fl.Loader(pipe, workers) as loader:
        assert ([batch.tolist() for batch in loader], loader.stats()["skips"]) == ([[0, 1, 2], [3, 5]], 1)
    assert "On member 1 of the batch (k4)" in caplog.text


def test_an_error_is_raised_by_default_and_after_max_skips():
    for options in ({}, {"on_error": "skip", "max_skips": 1}):
        with pytest.raises(ValueError, match=r"(?s)member \d of the batch.*In map_each\(int\)"):
            list(fl.items([["1", "x", "y"]]).map_each(int, **options))
    with pytest.raises(TypeError, match="takes lists"):
        list(fl.items([{"a": 1}]).map_each(int))


def test_a_member_that_was_skipped_stays_skipped_in_a_replay():
    def pipe(fn):
        return fl.items(range(12)).batch(2).map_each(fn, on_error="skip").shuffle(4)

    flaky = pipe(lambda n: n // (n != 3))
    before, state = cut(flaky, 1)
    assert before + rest(pipe(int), state) == list(flaky)


def test_each_member_has_its_own_draws_whatever_the_others_do():
    def draws(bad):
        return next(
            iter(
                fl.items([[0, 1, 2]]).map_each(lambda n, rng: 1 / (n != bad) * rng.random(), rng=True, on_error="skip")
            )
        )

    assert len(set(draws(None))) == 3 and draws(0) == draws(None)[1:]


@pytest.fixture
def numbers(tmp_path):
    (path := tmp_path / "n.txt").write_text("".join("x\n" if n % 7 == 4 else f"{n}\n" for n in range(40)))
    return fl.read_lines(path)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "gather",
    [
        lambda pipe: pipe.batch(5),
        lambda pipe: pipe.bucket_by(len, 5).shuffle(2),
        lambda pipe: fl.mix({"a": pipe.header(20).bucketbatch(3), "b": pipe.skip(20).max_token_bucketize(9)}).filter(
            len
        ),
    ],
)
def test_the_origins_of_a_batch_are_those_of_the_members_that_are_left(numbers, gather, workers):
    with fl.Loader(gather(numbers).map_each(int, on_error="skip").collate(), workers) as loader:
        found = [(batch.tolist(), [origin.index for origin in loader.origins()]) for batch in loader]
    assert all(batch == origins for batch, origins in found)
    assert sorted(n for batch, _ in found for n in batch) == [n for n in range(40) if n % 7 != 4]


def test_no_origin_is_left_out_of_a_batch_that_a_map_may_have_reordered(numbers):
    loader = fl.Loader(numbers.batch(5).map(lambda batch: batch[::-1]).map_each(int, on_error="skip"))
    assert (next(iter(loader)), [origin.index for origin in loader.origins()]) == ([3, 2, 1, 0], [0, 1, 2, 3, 4])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{}, {"on_error": "skip", "max_skips": 0}])
def test_an_error_names_the_line_of_its_member(numbers, options, workers):
    with fl.Loader(numbers.batch(6).map_each(int, **options), workers) as loader, pytest.raises(ValueError) as caught:
        list(loader)
    assert any(note.endswith("n.txt, line 5).") and ";" not in note for note in caught.value.__notes__)
