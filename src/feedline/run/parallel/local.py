"""Calling a fused map's functions in the process that reads their items.

A function that is cheaper than sending its item is best run where the item is. Where that is a worker with a whole
lane, a call that hangs or crashes still costs only that worker, and a slow function is sent on to a pool if there are
cores to spare. Where it is the trainer's process, only harmless functions qualify.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableSequence
from functools import cached_property
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple

from feedline.core import seeds
from feedline.core.buffers import size_of
from feedline.core.context import Context
from feedline.core.stream import Stream
from feedline.run.parallel.kernel import Calls, Halt, Work, is_plain, through
from feedline.run.parallel.runner import KernelRunner
from feedline.stages.collate import Collate
from feedline.workers.failures import Caught
from feedline.workers.per_worker import PerWorker
from feedline.workers.placement import Placement
from feedline.workers.pool import UNSET, UNTIMED, Job, Lost, Ticket
from feedline.workers.stacks import deferring

_SEND_SECONDS, _SEND_BYTES_A_SECOND = 25e-6, 5e8
"""What a call has to cost before it is worth sending: about twice what sending takes of the sender's time."""
_EVIDENCE_SECONDS = 0.05
_WARM_UP_SECONDS = 0.5
_TIMED_EVERY_SECONDS, _TIMED_EVERY_ITEMS = 1e-3, 512
_COUNT_BITS = 44


class Local(NamedTuple):
    """How a fused map runs inside a worker that has a whole lane."""

    first_step: int
    """The beacon's number for its first step, which tells it from the lane's other fused maps."""
    may_send: bool
    """Whether there are cores to spare for its pool."""
    pickled: bool
    """Its results go to the trainer as they are."""


class Supervision:
    """What ties the calls in this process to the trainer, which watches it. A worker sets both for each request."""

    def __init__(self) -> None:
        self.beacon: MutableSequence[int] = list(UNSET)
        self.fatal: Lost | None = None
        """A call that has hung or crashed earlier workers. It is not made again, and its item gets the error."""


class _Choice:
    """Whether a function goes to the pool. It changes once the other way would have saved `_EVIDENCE_SECONDS`."""

    def __init__(self, always: bool, sends: bool = False) -> None:
        self.sends, self._always = sends or always, always
        self.probe: Ticket | None = None
        """A first task for the pool. Until it is done, the workers are starting, and the calls stay here."""
        self._missed = 0.0
        self._warm = always

    def observe(self, calls: int, seconds: float, nbytes: int, measured: float) -> None:
        """Take note of some calls, of which `measured` seconds were timed and the rest is an estimate."""
        if not self._warm:  # The first call may import modules.
            self._warm, seconds = True, max(0.0, seconds - _WARM_UP_SECONDS)
        gain = seconds - calls * _SEND_SECONDS - nbytes / _SEND_BYTES_A_SECOND
        # One sample that the scheduler has interrupted must not count for all the calls that it stands for.
        gain = min(gain, max(measured, _EVIDENCE_SECONDS / 10))
        self._missed = max(0.0, self._missed + (-gain if self.sends else gain))
        if self._missed > _EVIDENCE_SECONDS and not self._always:
            self.sends, self._missed = not self.sends, 0.0

    @property
    def cold(self) -> bool:
        return self.probe is None and not self._always


class ReturningRunner(KernelRunner):
    """Starts on the pool, and goes on in the trainer's process if its harmless functions prove not worth sending."""

    @cached_property
    def _choice(self) -> _Choice:
        return self._ctx.run.resources.get((self._job, _Choice), lambda: _Choice(False, sends=True))

    @property
    def wants_pool(self) -> bool:
        return self._choice.sends

    def observe(self, items: int, ticket: Ticket, waited: float) -> None:
        super().observe(items, ticket, waited)
        if self._choice.sends:
            self._choice.observe(items * self._calls_per_item, ticket.seconds, ticket.nbytes, ticket.seconds)

    def call_here(self, stream: Stream, n: int | None) -> Iterator[Any]:
        calls, items = self.kernel.calls[self._steps.start : self._steps.stop], islice(stream.items, n)
        if len(calls) == 1 and is_plain(calls[0][1]):
            index, _, call = calls[0]
            for item in stream.items if n is None else items:
                try:
                    item = call(item)
                except Exception as error:
                    item = self._outcome(Halt(index, Caught(error)), item, stream)
                yield item
        else:
            for item in items:
                result = through(calls, list(item) if self._batched else item, 0, self._keys, list(UNSET))
                yield self._outcome(result, item, stream) if type(result) is Halt else result
        self.ran_dry = n is None


class LocalRunner(KernelRunner):
    def __init__(
        self, ctx: Context, job: Job, placement: Placement, keys: list[int], batched: bool, local: Local
    ) -> None:
        super().__init__(ctx, job, placement, keys, batched)
        self._local = local
        self._supervision = ctx.run.resources.get(Supervision, Supervision)
        self._choice: _Choice | None = None
        if local.may_send:
            # What is slow to build is slow to call too, and building it once more here would be a waste.
            always = any(isinstance(step.fn, PerWorker) for step in self.kernel.steps)
            self._choice = ctx.run.resources.get((job, _Choice), lambda: _Choice(always))
        # The beacon names an item by its count, and by the pass and reading that it is counted in.
        self._first_number = seeds.key(ctx.passes, ctx.readings, ctx.share) >> (_COUNT_BITS + 1) << _COUNT_BITS
        self._number = 0
        """That of the last item read. To ask the stream for every item would cost as much as the rest of the loop."""
        self._untimed = 0
        """How many calls come before the next that is timed."""
        self._spacing = 1

    @property
    def wants_pool(self) -> bool:
        if (choice := self._choice) is None or not choice.sends:
            return False
        if choice.cold:
            choice.probe = self.pool.submit(self._job, Work([], [], None, self._keys, 0, [], True))
        return choice.probe is None or choice.probe.done()

    def observe(self, items: int, ticket: Ticket, waited: float) -> None:
        super().observe(items, ticket, waited)
        assert self._choice is not None
        self._choice.observe(items * self._calls_per_item, ticket.seconds, ticket.nbytes, ticket.seconds)

    def skipped(self, items: int) -> None:
        self._number += items

    def call_here(self, stream: Stream, n: int | None) -> Iterator[Any]:
        self.kernel.prepare()
        self.kernel.import_torch(self._supervision.beacon)
        calls = self.kernel.calls[self._steps.start : self._steps.stop]
        if self._local.pickled and calls and calls[-1] is self.kernel.calls[-1] and isinstance(calls[-1][2], Collate):
            calls[-1] = (*calls[-1][:2], deferring(calls[-1][2]))
        plain = len(calls) == 1 and is_plain(calls[0][1]) and not self._batched and self._supervision.fatal is None
        left = -1 if n is None else n
        items, supervision = stream.items, self._supervision
        while left and not (n is None and self.wants_pool):
            size = _TIMED_EVERY_ITEMS if self._choice is None else max(1, self._untimed)
            size, timed = size if n is None else min(size, left), self._choice is not None and not self._untimed
            done = 0
            if plain and not timed:
                # The same as `_call`, with all that is rarely needed left out.
                index, _, call = calls[0]
                step = self._local.first_step + index
                first = self._number = self._first_number + stream.count()
                for item in islice(items, size):
                    beacon = supervision.beacon
                    beacon[2] = self._number = self._number + 1
                    beacon[1] = step
                    try:
                        item = call(item)
                    except Exception as error:
                        beacon[1] = UNTIMED
                        item = self._outcome(Halt(index, Caught(error)), item, stream)
                    beacon[1] = UNTIMED
                    yield item
                done = self._number - first
            else:
                for item in islice(items, size):
                    done += 1
                    item = self._call_timed(calls, item, stream) if timed else self._call(calls, item, stream)
                    yield item
            if done < size:
                self.ran_dry = True
                return
            left -= done
            self._untimed = self._untimed if timed else max(0, self._untimed - done)

    def _call_timed(self, calls: Calls, item: Any, stream: Stream) -> Any:
        assert self._choice is not None
        nbytes, began = size_of(item), perf_counter()
        result = self._call(calls, item, stream)
        seconds, stands_for = perf_counter() - began, self._spacing
        self._choice.observe(stands_for, seconds * stands_for, max(nbytes, size_of(result)) * stands_for, seconds)
        self._spacing = max(1, min(int(_TIMED_EVERY_SECONDS / max(seconds, 1e-9)), 2 * stands_for, _TIMED_EVERY_ITEMS))
        self._untimed = self._spacing - 1
        return result

    def _call(self, calls: Calls, item: Any, stream: Stream) -> Any:
        count, first_step, beacon = stream.count(), self._local.first_step, self._supervision.beacon
        beacon[2] = number = self._first_number + count
        if (fatal := self._supervision.fatal) and fatal.number == number and fatal.step - first_step in self._steps:
            lost = Lost(0, fatal.step - first_step, -1, fatal.reason, fatal.timed_out)
            raise self.explain(lost, item, stream.trace())
        if count <= self.unwanted_until:
            calls = calls[: self.deciding_steps - self._steps.start]
        own = stream.trace()[0] if any(self._keys) else 0
        result = through(calls, list(item) if self._batched else item, own, self._keys, beacon, first_step)
        beacon[1] = UNTIMED
        return self._outcome(result, item, stream) if type(result) is Halt else result
