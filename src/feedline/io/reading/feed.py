"""The files, or parts of files, that one lane of a reader has yet to read."""

from collections import deque
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary

from feedline.core.context import Context
from feedline.core.errors import StateError
from feedline.core.marks import Position
from feedline.core.stage import WHOLE
from feedline.io.fingerprints import contents_digest, order_digest
from feedline.io.reading.dealing import Part
from feedline.io.reading.deals import Deal, Dealer
from feedline.io.reading.paths import PathInput, names_check
from feedline.io.reading.settings import ReadSettings
from feedline.io.remote import is_url

_URLS_AT_ONCE = 5
_CHECK_RANGE = 2**32


@dataclass(eq=False, slots=True)
class FileTask:
    """A part of a file to read."""

    deal: int
    """The `first` of its deal."""
    number: int
    """Its place among the lane's tasks of that deal."""
    path: str
    size: int | None
    part: Part
    counted: bool
    file: BinaryIO | None = None


@dataclass
class _OpenDeal:
    """A deal of which this lane has tasks left."""

    deal: Deal
    position: Position
    """That of the input before the deal's paths."""
    turn: int
    unfinished: int


class Feed:
    """Makes tasks of the lane's part of each deal, and hands them out in order.

    Its mark names the deals that are not finished, and no path. A restore reads their paths and deals them again.
    """

    def __init__(self, ctx: Context, stage: ReadSettings, mark: Any) -> None:
        self._ctx = ctx
        self._stage = stage
        self._lane, self._lanes = ctx.share if stage.dealt else WHOLE
        self._paths = PathInput(ctx, stage, None if mark is None else mark["paths"]["input"])
        self._dealer = Dealer(ctx, stage, self._paths, self._lanes)
        self._waiting: deque[FileTask] = deque()
        self._deals: dict[int, _OpenDeal] = {}
        self._undealt = self._turn = 0
        self._ended = False
        self._names: int | None = 0
        """The `names_check` of all the paths dealt so far. A state of the first release does not tell it."""
        self._error: Exception | None = None
        self._mark = mark
        self._lists = _list_digests(ctx, stage)
        if mark is not None:
            self._check_lists(mark.get("lists", ()))
        ctx.on_close(self._close)

    def restore(self, reading: set[tuple[int, int]]) -> dict[tuple[int, int], FileTask]:
        """Return the tasks that were being read at the checkpoint, which `reading` names by deal and number."""
        mark, paths = self._mark, self._paths
        self._undealt, self._turn, self._names = mark["undealt"], mark["turn"], mark.get("names")
        self._ended = mark["paths"]["ended"] and mark["paths"]["read"] == self._undealt
        restored: dict[tuple[int, int], FileTask] = {}
        names = 0
        for first, end, turn, weights_check, *names_checks in mark["deals"]:
            names += self._pass_finished(first)
            position = paths.position_before(first)
            deal = self._dealer.deal(first, end, is_last=self._ended and end == self._undealt)
            if deal is None or names_checks not in ([], [deal.names_check % _CHECK_RANGE]):
                raise self._other_paths()
            if deal.weights_check != weights_check:
                raise self._ctx.diverged("its files are not the ones, or not of the sizes, that they were")
            names += deal.names_check
            for task in self._tasks(deal, position, turn):
                if (first, task.number) in reading:
                    restored[first, task.number] = task
                elif mark["next"] is not None and [first, task.number] >= list(mark["next"]):
                    self._waiting.append(task)
                else:
                    self._deals[first].unfinished -= 1
        if paths.reads_from_start or not (self._ended and self._dealer.shares):
            names += self._pass_finished(self._undealt)
        if paths.reads_from_start and self._names not in (None, names % _CHECK_RANGE):
            raise self._other_paths()
        self._mark = None
        return restored

    def take(self) -> FileTask | None:
        """Return the next task, or None at the end."""
        while not self._waiting:
            if self._error is not None:
                raise self._error
            if not self._deal_more():
                return None
        if is_url(self._waiting[0].path):
            self._open_ahead()
        self._mark = None
        return self._waiting.popleft()

    def finish(self, task: FileTask) -> None:
        self._deals[task.deal].unfinished -= 1
        self._drop_if_finished(task.deal)

    def mark(self) -> Any:
        if self._mark is None:
            oldest = next(iter(self._deals.values()), None)
            position = oldest.position if oldest else self._paths.position_before(self._undealt)
            self._mark = {
                "paths": {"input": position, "read": self._undealt, "ended": self._ended},
                "deals": [
                    (first, held.deal.end, held.turn, held.deal.weights_check, held.deal.names_check % _CHECK_RANGE)
                    for first, held in self._deals.items()
                ],
                "next": (self._waiting[0].deal, self._waiting[0].number) if self._waiting else None,
                "undealt": self._undealt,
                "turn": self._turn,
                "names": self._names,
                "lists": self._lists,
            }
        return self._mark

    def _pass_finished(self, end: int) -> int:
        """Move the input on to `end`. Return the `names_check` of the paths on the way, if they are read anyway."""
        paths = self._paths
        first = paths.next_index
        check = names_check(paths.take_again(end), first) if paths.reads_from_start else 0
        paths.move_to(end)
        return check

    def _open_ahead(self) -> None:
        """Start on the next URLs, so that the wait for a server's first byte passes while others are read."""
        at_once = self._stage.storage.concurrency or _URLS_AT_ONCE
        try:
            while len(self._waiting) < at_once and self._error is None and self._deal_more():
                pass
        except Exception as error:
            self._error = error
        for task in islice(self._waiting, at_once):
            if task.file is None and is_url(task.path):
                whole = task.part.is_whole and self._stage.format.offsets_are_bytes
                task.file = self._stage.storage.open(task.path, task.size, whole=whole)

    def _deal_more(self) -> bool:
        if self._ended:
            return False
        self._mark = None
        self._paths.move_to(self._undealt)
        position = self._paths.position_before(self._undealt)
        try:
            deal = self._dealer.deal(self._undealt)
        except BaseException:
            # The input has moved on, and a state that is saved now has to meet the error again.
            self._paths.pin(position)
            raise
        if deal is None:
            self._ended = True
            return False
        self._waiting += self._tasks(deal, position, self._turn)
        # Moving the lanes on evens out what cannot be divided, so that no lane of an endless input goes without.
        self._undealt, self._turn, self._ended = deal.end, (self._turn + 1) % self._lanes, deal.is_last
        if self._names is not None:
            self._names = (self._names + deal.names_check) % _CHECK_RANGE
        self._drop_if_finished(deal.first)
        return True

    def _tasks(self, deal: Deal, position: Position, turn: int) -> list[FileTask]:
        parts, sizes = deal.parts((self._lane - turn) % self._lanes), self._stage.known.sizes
        self._deals[deal.first] = _OpenDeal(deal, position, turn, len(parts))
        return [
            FileTask(deal.first, number, path := deal.paths[part.file], sizes.get(path), part, deal.counted)
            for number, part in enumerate(parts)
        ]

    def _drop_if_finished(self, first: int) -> None:
        self._mark = None
        if not self._deals[first].unfinished:
            del self._deals[first]

    def _check_lists(self, saved: Any) -> None:
        for (order, contents), (order_now, contents_now) in zip(saved, self._lists, strict=False):
            if order != order_now:
                raise self._other_paths()
            # Files in a user's list may be made just before they are read, or removed afterwards.
            if None not in (contents, contents_now) and contents != contents_now:
                raise StateError(
                    f"{self._stage.label} cannot be restored: its files have other contents than they had.\n"
                    "Put the files back as they were, or start the epoch afresh with set_epoch()."
                )

    def _other_paths(self) -> StateError:
        return StateError(
            f"{self._stage.label} cannot be restored: its paths are not the ones, or not in the order, that they were."
            "\nGive it the same paths in the same order. fl.files sorts them, where os.listdir and glob do not."
        )

    def _close(self) -> None:
        self.mark()  # It stays valid, so that a lane that has closed can still say where it ended.
        self._deals.clear()  # A later run must not find these deals among the shared ones.
        for task in self._waiting:
            if task.file is not None:
                task.file.close()


def _list_digests(ctx: Context, stage: ReadSettings) -> list[tuple[str, str | None]]:
    """For each list of paths that the user made, a digest of its order and one of its files, once for each run."""
    if not stage.known.lists:
        return []
    by_run = ctx.run.resources.get(("digests of lists", stage.known), WeakKeyDictionary[Any, Any])
    if ctx.run not in by_run:
        folder = stage.storage.folder
        by_run[ctx.run] = [(order_digest(paths), contents_digest(paths, folder)) for paths in stage.known.lists]
    digests: list[tuple[str, str | None]] = by_run[ctx.run]
    return digests
