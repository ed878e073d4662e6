"""An open reader: some files that are read in turn, and the exact place in each."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from operator import length_hint
from typing import Any

from feedline.core.context import Context
from feedline.core.errors import DataError
from feedline.core.skips import Skips
from feedline.core.stage import ENDLESS
from feedline.core.traces import FilePlace
from feedline.io.formats.format import Block
from feedline.io.local import advise_if_out_of_descriptors
from feedline.io.reading.feed import Feed, FileTask
from feedline.io.reading.lineage import LoggedBlock, ReadLineage
from feedline.io.reading.opening import Place, read_part, stamp
from feedline.io.reading.settings import ReadSettings
from feedline.io.remote import is_url, redact

_MAX_EMPTY_FILES = 10_000


class _Slot:
    """One file being read. `run` hands on sound items of `block`, up to the index `end`."""

    def __init__(self, task: FileTask, stamp: int | None = None, place: Place | None = None, index: int = 0) -> None:
        self.task = task
        self.name = redact(task.path)
        self.stamp = stamp
        self.place = place
        self.end = index
        self.run: Iterator[Any] = iter(())
        self.block: Block | None = None
        self.logged: LoggedBlock | None = None
        self.blocks: Generator[tuple[Place, Block], None, None] | None = None

    @property
    def index(self) -> int:
        """The index of the next item in the block that starts at `place`."""
        return self.end - length_hint(self.run)

    def close(self) -> None:
        try:
            if self.blocks is not None and not self.blocks.gi_running:  # type: ignore[attr-defined]
                self.blocks.close()
        finally:
            if self.task.file is not None:
                self.task.file.close()


class FileReader:
    """Gives one item from each of up to `interleave` files in turn. A file that ends passes its turn to the next one.

    Items go through built-in iterators only. Python runs between blocks, and works out the rest from their lengths.
    """

    def __init__(self, ctx: Context, stage: ReadSettings, mark: Any) -> None:
        self._ctx = ctx
        self._stage = stage
        self._feed = Feed(ctx, stage, None if mark is None else mark["feed"])
        self._skips = Skips(ctx, stage.policy, None if mark is None else mark["skips"])
        self._slots: list[_Slot] = []
        """The slot whose turn it was when `_order` began comes first."""
        self._order: Iterator[Iterator[Any]] = iter(())
        self._order_length = 0
        self._empty_files = 0
        self._unrestored = mark
        # The first release gave the side files in archives as records, and its states count outputs that way.
        self._with_side_files = mark is not None and bool(mark.get("with side files", True))
        self.lineage = ReadLineage()
        ctx.on_close(self._close)
        ctx.on_interrupt(self._interrupt)
        if mark is not None:
            saved = [
                (int(deal), int(number), check, place and (int(place[0]), int(place[1]), int(place[2])), int(index))
                for deal, number, check, place, index in mark["files"]
            ]
            ctx.on_restore(lambda: self._restore(saved))

    def runs(self) -> Iterator[Iterator[Any]]:
        while len(self._slots) < self._stage.interleave and (task := self._feed.take()):
            self._slots.append(_Slot(task))
        while self._slots:
            if not self._fill(self._slots[0]):
                self._replace_first()
                continue
            self.lineage.add([(slot.logged, slot.index) for slot in self._slots])
            if len(self._slots) == 1:
                yield self._slots[0].run
            else:
                runs = [slot.run for slot in self._slots]
                order = runs * (min(map(length_hint, runs)) + 1)
                self._order, self._order_length = iter(order), len(order)
                # This ends at the first slot that has run dry, whose turn it then still is.
                yield map(next, self._order)
                self._slots, self._order_length = self._in_turn(self._turns_taken() - 1), 0

    def mark(self) -> Any:
        if self._unrestored is not None:
            return self._unrestored
        slots = self._in_turn(self._turns_taken()) if self._order_length else self._slots
        files = [(slot.task.deal, slot.task.number, slot.stamp, slot.place, slot.index) for slot in slots]
        return {
            "feed": self._feed.mark(),
            "files": files,
            "skips": self._skips.mark(),
            "with side files": self._with_side_files,
        }

    def trace(self) -> FilePlace | None:
        if not self._slots:
            return None
        slot = self._slots[(self._turns_taken() - 1) % len(self._slots) if self._order_length else 0]
        block, index = slot.block, slot.index
        if block is None or not 0 < index <= len(block.items):
            return None
        return FilePlace(slot.name, block.unit, block.locate(index - 1))

    def _turns_taken(self) -> int:
        return self._order_length - length_hint(self._order)

    def _in_turn(self, turns: int) -> list[_Slot]:
        first = turns % len(self._slots)
        return self._slots[first:] + self._slots[:first]

    def _fill(self, slot: _Slot) -> bool:
        """Give the slot a run with an item in it, or return False at the end of its file."""
        while not length_hint(slot.run):
            block, index = slot.block, slot.end
            if block is None or index >= len(block.items):
                if not self._next_block(slot):
                    return False
            elif type(block.items[index]) is DataError:
                # The slot moves on only once the error is skipped, so a state saved after it was raised meets it again.
                self._skips.handle(block.items[index])
                slot.end += 1
            elif index in block.side_files and not self._with_side_files:
                slot.end += 1
            else:
                items, end = block.items, len(block.items)
                if block.side_files:
                    end = min((at for at in block.side_files if at > index), default=end)
                if block.damaged:
                    end = next((at for at in range(index, end) if type(items[at]) is DataError), end)
                slot.run, slot.end = iter(items if end - index == len(items) else items[index:end]), end
                self._empty_files = 0
        return True

    def _next_block(self, slot: _Slot) -> bool:
        done = 0
        if slot.block is not None:
            # The parser still refers to the list. Emptying it lets the next records reuse memory that is in the cache.
            done = len(slot.block.items)
            slot.block.items.clear()
        try:
            if slot.blocks is None:
                slot.blocks = self._open(slot)
            found = next(slot.blocks, None)
        except DataError as error:
            self._skips.handle(error)
            return False
        except OSError as error:
            advise_if_out_of_descriptors(error)
            raise
        if found is None:
            return False
        slot.end -= done
        slot.place, slot.block = found
        if slot.logged is None:
            slot.logged = LoggedBlock.first(self._stage, slot.task.path, slot.task.size, *found)
        else:
            slot.logged = slot.logged.next(*found)
        return True

    def _open(self, slot: _Slot) -> Generator[tuple[Place, Block], None, None]:
        task, format = slot.task, self._stage.format
        whole = task.part.is_whole and slot.place is None and format.offsets_are_bytes
        file = task.file = task.file or self._stage.storage.open(task.path, task.size, whole=whole)
        found = stamp(file, task.path, task.size)
        if slot.stamp not in (None, found):
            raise self._ctx.diverged(f"{slot.name} is not the file that was being read, or it has changed")
        slot.stamp = found
        source = format.open(file, slot.name, seekable=file.seekable())
        yield from read_part(format, source, task.part, task.counted, slot.place)

    def _replace_first(self) -> None:
        slot = self._slots[0]
        slot.close()
        self._empty_files += 1
        if self._empty_files > _MAX_EMPTY_FILES and self._stage.source.length(self._ctx.share) == ENDLESS:
            raise DataError(
                f"{self._stage.label} found no record in {_MAX_EMPTY_FILES:,} files in a row, the last of them "
                f"{slot.name}, and its paths never end.\nCheck that the files are not empty."
            )
        task = self._feed.take()
        self._slots[:1] = [_Slot(task)] if task else []
        self._feed.finish(slot.task)

    def _restore(self, saved: list[tuple[int, int, Any, Any, int]]) -> None:
        tasks = self._feed.restore({(deal, number) for deal, number, *_ in saved})
        for deal, number, check, place, index in saved:
            if (deal, number) not in tasks:
                raise self._ctx.diverged("its files were dealt to the lanes in another way")
            self._slots.append(_Slot(tasks[deal, number], check, place, index))
        self._unrestored = None

    def _interrupt(self) -> None:
        for slot in list(self._slots):
            if slot.task.file is not None and is_url(slot.task.path):
                # Closing the buffer around it would wait for the very read that has to be broken off.
                slot.task.file.raw.close()  # type: ignore[attr-defined]

    def _close(self) -> None:
        for slot in self._slots:
            slot.close()
