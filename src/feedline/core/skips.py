"""`on_error`: which errors are passed over, and how they are counted, logged and replayed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from feedline.core import checks, events
from feedline.core.journals import belongs_to
from feedline.core.marks import Since
from feedline.core.terminal import log

if TYPE_CHECKING:
    from feedline.core.context import Context

OnError: TypeAlias = Literal["raise", "skip"] | Callable[[Exception], object]

DEFAULT_MAX_SKIPS = 1000


@dataclass(frozen=True)
class SkipPolicy:
    on_error: OnError
    max_skips: int | None


def skip_policy(on_error: OnError, max_skips: int | None) -> SkipPolicy | None:
    """Check the two arguments. `None` means that errors are raised."""
    if max_skips is not None:
        max_skips = checks.non_negative("max_skips", max_skips)
    if not callable(on_error) and on_error not in ("raise", "skip"):
        raise ValueError(f'on_error must be "raise", "skip" or a function that takes the error, not {on_error!r}.')
    return None if on_error == "raise" else SkipPolicy(on_error, max_skips)


def skip_all(errors: Iterable[Exception], policy: SkipPolicy | None, label: str) -> int:
    """Apply a policy outside a run, such as to the damaged records that an index leaves out. Return their number."""
    count = 0
    for count, error in enumerate(errors, 1):
        _raise_unless_skipped(error, policy, label, count - 1)
        log.warning("%s skipped an error. %s", label, _summary(error))
    return count


def _raise_unless_skipped(error: Exception, policy: SkipPolicy | None, label: str, skipped: int) -> None:
    if policy is None or not getattr(error, "skippable", True):
        raise error
    if callable(policy.on_error) and policy.on_error(error) is False:
        raise error
    if policy.max_skips is not None and skipped >= policy.max_skips:
        error.add_note(
            f"{label} has already skipped max_skips={policy.max_skips:,} errors in this pass. "
            "Mend their cause, or raise max_skips (None removes the limit)."
        )
        raise error


class Skips:
    """Applies a policy for one open stage. Put `mark()` into the stage's mark, and give it back here.

    A skip is known by `at`, a number that grows through the pass and repeats on a replay. It defaults to the number of
    skips so far.
    """

    def __init__(self, ctx: Context, policy: SkipPolicy | None, mark: Any, label: str | None = None) -> None:
        self._ctx = ctx
        self._policy = policy
        self._label = label or ctx.stage.label
        self._count = 0 if mark is None else int(mark["count"])
        self.known = _known(ctx)
        """The skips that were reported before the checkpoint."""

    def mark(self, at: int | None = None) -> dict[str, Any]:
        return {"count": self._count, "since": self._ctx.journal.since(self._count if at is None else at)}

    def repeat(self) -> None:
        """Count a known skip again."""
        self._count += 1

    def handle(self, error: Exception, at: int | None = None) -> None:
        """Return if the error is to be skipped, and raise it if not."""
        at = self._count if at is None else at
        if at in self.known and getattr(error, "skippable", True):
            return self.repeat()
        _raise_unless_skipped(error, self._policy, self._label, self._count)
        self._count += 1
        what = _summary(error)
        events.report(lambda: self._reached(at, what))

    def _reached(self, at: int, what: str) -> None:
        ctx = self._ctx
        entry = [*ctx.passes, at]
        if ctx.run.replay.active and not _in_any_journal(ctx, entry):
            raise ctx.diverged(f"{self._label} failed where it had not before the checkpoint ({what})")
        ctx.journal.record(entry)
        if not ctx.run.replay.active:
            ctx.run.count_skip(f"{self._label} skipped an error. {what}")


class RelayedSkips:
    """Counts, once, the errors that were skipped inside a stage, by stages that it runs apart from the plan.

    They are known by `at`, the index of the item that they came with. Put `since` into the stage's mark.
    """

    def __init__(self, ctx: Context) -> None:
        self._ctx, self._known = ctx, _known(ctx)

    def since(self, at: int) -> Since:
        return self._ctx.journal.since(at)

    def count(self, at: int, messages: Sequence[str]) -> None:
        """Call it through `events.report`, so that the count does not depend on how far anything has read ahead."""
        if at not in self._known:
            self._ctx.journal.record([*self._ctx.passes, at])
            for message in () if self._ctx.run.replay.active else messages:
                self._ctx.run.count_skip(message)


def _known(ctx: Context) -> set[int]:
    return ctx.run.skipped_in(ctx.lane, ctx.journal.name, ctx.passes)


def _in_any_journal(ctx: Context, entry: list[int]) -> bool:
    """States of version 0.1 have one journal for all readings of a stage before a fork."""
    names = [name for name in list(ctx.run.journals.get(ctx.lane, ())) if belongs_to(name, ctx.stage.node)]
    return any(entry[-1] in ctx.run.skipped_in(ctx.lane, name, ctx.passes) for name in names)


def _summary(error: Exception) -> str:
    """The error's first line, and the notes that say where it happened."""
    places = [note for note in getattr(error, "__notes__", ()) if "\n" not in note]
    return " ".join([f"{type(error).__name__}: {error}".partition("\n")[0], *places])
