"""`check_pipe`: holds one pipeline to feedline's promises."""

from __future__ import annotations

import copy
import json
import reprlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice, zip_longest
from typing import Any, TypeVar

from feedline import Loader, Pipe
from feedline.core import checks
from feedline.pipe.base import stage_of
from feedline.testing.fingerprints import fingerprint
from feedline.testing.leaks import nothing_left

T = TypeVar("T")

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 200
_brief.maxlist = _brief.maxtuple = _brief.maxdict = 20


def check_pipe(
    pipe: Pipe[T],
    *,
    limit: int = 1000,
    cuts: int | None = None,
    workers: int = 2,
    lanes: int | None = None,
    records: Callable[[T], Iterable[Any]] | None = None,
    seed: int = 0,
) -> list[T]:
    """Check that `pipe` keeps feedline's promises, and return its items. Raise `AssertionError` where it does not.

    - A second pass, and a pickled copy, give the same stream, and `len()` is exact or raises `TypeError`.
    - A state saved at any point goes through JSON into new objects and resumes exactly, twice in a row.
    - `workers` processes give the same stream as none, and states move between the two. 0 starts no process.
    - Closing early leaves no thread, process, descriptor or shared memory. Other systems show less of these than Linux.
    - With `lanes`, that many ranks together give every record once, and resume. `records(item)` yields the records in
      an item, without whatever is drawn or numbered after the split. By default lists are batches, and all else is a
      record.

    Only the first `limit` items are read, so endless pipes can be checked. The time grows with the square of the items
    read; `cuts` resumes at only that many points, evenly spread. Arrays and tensors are compared bit for bit.

    >>> from feedline.testing import check_pipe
    >>> check_pipe(fl.items(range(5)).map(str).batch(2), workers=0, lanes=2)
    [['0', '1'], ['2', '3'], ['4']]
    """
    pipe = Pipe(stage_of("pipe", pipe))
    limit = checks.positive("limit", limit)
    cuts = None if cuts is None else checks.positive("cuts", cuts)
    workers = checks.non_negative("workers", workers)
    lanes = None if lanes is None else checks.positive("lanes", lanes)
    records_of = _unbatched if records is None else checks.function("records", records)

    whole = _Subject(pipe, limit, cuts, {"seed": seed})
    whole.check_repeats()
    whole.check_length(pipe, "len(pipe)")
    whole.check_resumes()
    whole.check_early_close()
    if workers:
        whole.check_workers(workers)
    if lanes is not None:
        split = _Subject(pipe, limit, cuts, {"seed": seed, "lanes": lanes, "uneven": "keep"})
        split.check_ranks(lanes)
        if whole.unbroken.ended and split.unbroken.ended:
            _check_every_record_once(whole.unbroken.items, split.unbroken.items, records_of, lanes)
        split.check_resumes()
    return whole.unbroken.items


@dataclass
class _Reading:
    """What a pass gave, and by cut, the states saved along the way as JSON."""

    items: list[Any] = field(default_factory=list)
    prints: list[Hashable] = field(default_factory=list)
    states: dict[int, str] = field(default_factory=dict)
    ended: bool = False


class _Subject:
    """A pipe under one setting of the loader, with the unbroken pass that all other passes must match."""

    def __init__(self, pipe: Pipe[Any], limit: int, cuts: int | None, options: dict[str, Any]) -> None:
        self.pipe, self.limit = pipe, limit
        self.options = {"rank": 0, "world_size": 1, **options}
        self.setting = f"With lanes={options['lanes']}: " if "lanes" in options else ""
        with closing(Loader(pipe, **self.options)) as loader:
            self.unbroken = self.read(loader, keep=True)
            self.check_length(loader, "len(loader)")
            self.after_end = _as_json(loader.state_dict()) if self.unbroken.ended else None
            self.next_epoch = self.read(loader, keep=True)
        self.count = count = len(self.unbroken.items)
        self.cuts = range(count + 1) if cuts is None else sorted({count * (k + 1) // cuts for k in range(cuts)} | {0})
        self.pickled = _pickled(pipe)

    def fresh(self, **options: Any) -> closing[Loader[Any]]:
        import cloudpickle

        return closing(Loader(cloudpickle.loads(self.pickled), **{**self.options, **options}))

    def read(
        self, loader: Loader[Any], start: int = 0, save_at: Iterable[int] = (), keep: bool = False, exact: bool = False
    ) -> _Reading:
        reading, save_at, saved = _Reading(), set(save_at), {}
        run = iter(loader)
        # A run takes marks as time passes, so without this a stage's mark would be tried at some cuts only, by chance.
        run.driver.run.marks_every_item |= exact
        for cut in range(start, self.limit + 1):
            if cut in save_at:
                saved[cut] = loader.state_dict()
                reading.states[cut] = _as_json(saved[cut])
            if cut == self.limit:
                break
            try:
                item = next(run)
            except StopIteration:
                reading.ended = True
                break
            reading.prints.append(fingerprint(item))
            reading.items.append(copy.deepcopy(item) if keep else item)
        for cut, state in saved.items():
            if _as_json(state) != reading.states[cut]:
                raise AssertionError(f"The state saved after {cut} items changed as the run went on.\nSave a copy.")
        return reading

    def expect(self, what: str, got: _Reading, start: int = 0, want: _Reading | None = None) -> None:
        want = want or self.unbroken
        if got.prints == want.prints[start:]:
            return
        pairs = zip_longest(got.prints, want.prints[start:], fillvalue=object())
        at = next(at for at, (one, other) in enumerate(pairs) if one != other)
        found = _brief.repr(got.items[at]) if at < len(got.items) else "the end"
        wanted = _brief.repr(want.items[start + at]) if start + at < len(want.items) else "the end"
        raise AssertionError(f"{self.setting}{what} gave {found} as item {start + at}, and an unbroken run {wanted}.")

    def resume(self, loader: Loader[Any], what: str, state: str, cut: int, save_at: Iterable[int] = ()) -> _Reading:
        try:
            loader.load_state_dict(json.loads(state))
            rest = self.read(loader, cut, save_at, exact=bool(save_at))
        except Exception as error:
            raise AssertionError(f"{self.setting}{what} raised {error!r}.") from error
        self.expect(what, rest, cut)
        return rest

    def check_repeats(self) -> None:
        with closing(Loader(self.pipe, **self.options)) as loader:
            self.expect("A second pass", self.read(loader))
        with self.fresh() as loader:
            self.expect("A pickled copy", self.read(loader))

    def check_length(self, sized: Any, what: str, reading: _Reading | None = None) -> None:
        reading = reading or self.unbroken
        try:
            length = len(sized)
        except TypeError:
            return
        count = len(reading.items)
        if length < count or (length > count and reading.ended):
            more = "" if reading.ended else " or more"
            raise AssertionError(f"{self.setting}{what} is {length}, but {count}{more} items came.")

    def save_states(self, loader: Loader[Any], what: str, exact: bool = False) -> dict[int, str]:
        reading = self.read(loader, save_at=self.cuts, exact=exact)
        self.expect(what, reading)
        return reading.states

    def check_resumes(self) -> None:
        with self.fresh() as loader:
            self.states = self.save_states(loader, "A pass whose state was read", exact=True)
        for turn, (cut, state) in enumerate(self.states.items()):
            # The gaps vary, so that the second state is taken before, during and after whatever the first one refills.
            again = min(cut + (1, 0, 2, 5)[turn % 4], self.count)
            with self.fresh() as loader:
                rest = self.resume(loader, f"Resuming after {cut} items", state, cut, [again])
            with self.fresh() as loader:
                self.resume(loader, f"Resuming after {cut} items and again after {again}", rest.states[again], again)
        with self.fresh() as loader:
            for cut, state in self.save_states(loader, "A pass with few marks").items():
                self.resume(loader, f"Resuming after {cut} items, from an earlier mark,", state, cut)
        if self.after_end is not None:
            with self.fresh() as loader:
                loader.load_state_dict(json.loads(self.after_end))
                self.expect("Resuming between two epochs", self.read(loader), want=self.next_epoch)

    def check_early_close(self) -> None:
        # What is closed stays referenced, or the garbage collector would do the work that close() left undone.
        closed = []
        with nothing_left("Closing early"):
            for count in {0, 1, self.count // 2}:
                with self.fresh() as loader:
                    closed.append((loader, run := iter(loader)))
                    list(islice(run, count))

    def check_workers(self, workers: int) -> None:
        on_workers = f"workers={workers}"
        with nothing_left(f"Closing early with {on_workers}"), self.fresh(workers=workers) as loader:
            states = self.save_states(loader, on_workers)
            for cut in self.cuts:
                self.resume(loader, f"Resuming on {on_workers} after {cut} items", self.states[cut], cut)
                with self.fresh() as other:
                    self.resume(other, f"Resuming from {on_workers} after {cut} items", states[cut], cut)
            loader.load_state_dict(json.loads(self.states[0]))
            run = iter(loader)
            next(run, None)

    def check_ranks(self, lanes: int) -> None:
        parts = []
        for rank in range(lanes):
            with self.fresh(rank=rank, world_size=lanes) as loader:
                parts.append(self.read(loader))
                self.check_length(loader, f"len(loader) on rank {rank}", parts[-1])
        rounds = zip_longest(*(zip(part.items, part.prints, strict=True) for part in parts))
        dealt = [pair for pairs in rounds for pair in pairs if pair is not None][: self.limit]
        self.expect(
            f"Reading {lanes} ranks in turn", _Reading([pair[0] for pair in dealt], [pair[1] for pair in dealt])
        )


def _check_every_record_once(
    whole: list[Any], split: list[Any], records: Callable[[Any], Iterable[Any]], lanes: int
) -> None:
    wanted, got = ([record for item in items for record in records(item)] for items in (whole, split))
    once, together = Counter(map(fingerprint, wanted)), Counter(map(fingerprint, got))
    for record in wanted + got:
        if once[key := fingerprint(record)] != together[key]:
            raise AssertionError(
                f"{lanes} lanes together gave {_brief.repr(record)} {together[key]} times, and one lane {once[key]}.\n"
                "If items are grouped, numbered or drawn after the split, pass records= to pick out what must agree."
            )


def _unbatched(item: Any) -> Iterator[Any]:
    if isinstance(item, list):
        for each in item:
            yield from _unbatched(each)
    else:
        yield item


def _as_json(state: Any) -> str:
    try:
        return json.dumps(state, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise AssertionError(f"The state is not plain JSON: {error}.\nSave positions, not data.") from error


def _pickled(pipe: Pipe[Any]) -> bytes:
    import cloudpickle

    try:
        pickled: bytes = cloudpickle.dumps(pipe)
        cloudpickle.loads(pickled)
    except Exception as error:
        raise AssertionError(
            f"The pipe does not pickle: {error!r}.\nOpen files and connections when it runs, not when it is built."
        ) from error
    return pickled
