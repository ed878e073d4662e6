"""A user's program, for mypy to check. An ignore that silences nothing is an error too."""

from collections.abc import Iterator
from typing import Any, assert_type

import feedline as fl


def halve(x: int) -> float:
    return x / 2


def count() -> Iterator[int]:
    yield 1


async def fetch(x: int) -> bytes:
    return bytes(x)


class Words:
    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> str:
        return "word"


ints = fl.items(range(3))
words = fl.items(["a"])

assert_type(ints, fl.Pipe[int])
assert_type(fl.items(count), fl.Pipe[int])
assert_type(fl.items(Words()), fl.Pipe[str])
assert_type(fl.read_lines(fl.files("*.txt").shuffle()), fl.Pipe[str])
assert_type(fl.read_webdataset("*.tar"), fl.Pipe[dict[str, Any]])

assert_type(ints.map(halve), fl.Pipe[float])
assert_type(words.map(lambda word: word.encode()), fl.Pipe[bytes])
assert_type(ints.random_map(lambda x, rng: x * rng.random()), fl.Pipe[float])
assert_type(ints.threadpool_map(halve, max_workers=2), fl.Pipe[float])
assert_type(ints.processpool_map(halve), fl.Pipe[float])
assert_type(ints.async_map(fetch), fl.Pipe[bytes])
assert_type(ints.cached_map(halve, "cache"), fl.Pipe[float])
assert_type(words.flatmap(lambda word: word.encode()), fl.Pipe[int])
assert_type(words.enumerate(), fl.Pipe[tuple[int, str]])
assert_type(ints.filter(bool).shuffle().skip(1).header(1).cycle().prefetch().in_memory_cache(), fl.Pipe[int])

assert_type(ints.batch(2), fl.Pipe[list[int]])
assert_type(ints.batch(2).unbatch(), fl.Pipe[int])
assert_type(ints.batch(2).collate(len), fl.Pipe[int])
assert_type(words.groupby(len), fl.Pipe[list[str]])
assert_type(words.max_token_bucketize(8), fl.Pipe[list[str]])
assert_type(ints.fork(2)[0], fl.Pipe[int])
assert_type(ints.zip(words), fl.Pipe[tuple[int, str]])
assert_type(ints.concat(ints), fl.Pipe[int])
assert_type(fl.mix({"a": ints, "b": ints}, weights={"a": 1, "b": 2}), fl.Pipe[int])

with fl.Loader(ints.map(halve).batch(2), workers=2) as loader:
    for batch in loader:
        assert_type(batch, list[float])

words.map(halve)  # type: ignore[arg-type]
ints.batch(2).threadpool_map(halve)  # type: ignore[arg-type]
ints.shufle()  # type: ignore[attr-defined]
