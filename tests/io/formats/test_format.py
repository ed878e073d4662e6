import gzip
from dataclasses import dataclass
from itertools import chain

import pytest

import feedline as fl
from feedline.extend import Format, read_files
from tests.io.sample_files import by_rank, read_until_error, rest_from, state_after

WIDTH = 10_000


@dataclass(frozen=True, kw_only=True)
class Pages(Format):
    """Pages of `count` numbers, which share the page's offset."""

    count: int = 1
    seeks: bool = True
    slip: int = 0

    def parse(self, source, offset):
        source.move_to(offset if self.seeks else 0)
        while source.peek(1):
            offset, page = source.stream.tell(), source.read_exactly(self.count * WIDTH)
            yield from ((offset, page[at : at + WIDTH]) for at in range(0, len(page), WIDTH))

    def boundary(self, source, part, whole):
        page = self.count * WIDTH
        return source.size() // page * part // whole * page + self.slip


def numbers(count):
    return b"".join(b"%-*d" % (WIDTH, n) for n in range(count))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("format", [Pages(), Pages(count=10), Pages(seeks=False)], ids=repr)
def test_a_format_with_only_parse_resumes_and_divides(put, format, pack):
    pipe = read_files("read_pages", put("a", pack(numbers(120))), format).map(int)
    for cut in (0, 7, 8, 19, 120):
        taken, state = state_after(fl.Loader(pipe), cut)
        assert taken + rest_from(fl.Loader(pipe), state) == list(range(120))
    parts = by_rank(pipe, 3)
    assert (sorted(chain(*parts)), list(map(len, parts))) == (list(range(120)), [40, 40, 40])


@pytest.mark.parametrize("content", [numbers(4)[:-1], gzip.compress(numbers(3))[:-3]], ids=["plain", "gzip"])
def test_a_cut_file_gives_its_sound_records_and_then_an_error(put, content):
    items, error = read_until_error(read_files("read_pages", put("a", content), Pages()).map(int))
    assert items == [0, 1, 2]
    assert "is cut" in str(error)
    assert "byte 30,000" in str(error)


def test_a_false_boundary_is_an_error(put):
    with pytest.raises(fl.FeedlineError, match="cannot be divided"):
        by_rank(read_files("read_pages", put("a", numbers(120)), Pages(slip=1)), 2)


def test_offsets_that_fall_are_refused(put):
    backwards = type("Backwards", (Format,), {"parse": lambda *_: iter([(2, "a"), (1, "b")])})
    with pytest.raises(fl.FeedlineError, match="offset 1 after 2"):
        list(read_files("read_backwards", put("a", ""), backwards()))
