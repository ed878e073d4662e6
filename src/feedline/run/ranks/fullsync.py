"""`fullsync`: the agreement between ranks as a stage, for pipes that the ranks have split among themselves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core.buffers import BufferSpec
from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.stage import ENDLESS, Length, Share, Trait, Unary
from feedline.core.stream import Cursor, Following, Stream
from feedline.run.ranks.agreement import Agreement, Peers, Rule, Survey
from feedline.run.ranks.place import find_place, find_transport, in_torch_worker


@dataclass(frozen=True, eq=False, repr=False)
class FullSync(Unary):
    """Ends on every rank as soon as it ends on one. A layout with lanes takes its place, and keeps its settings."""

    timeout: float
    lookahead: BufferSpec

    name = "fullsync"

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    @property
    def label(self) -> str:
        return f"fullsync({self.timeout:g})"

    def length(self, share: Share) -> Length:
        length = self.source.length(share)
        return length if length == ENDLESS or find_place()[1] == 1 else None

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source, mark)
        if find_place()[1] == 1:
            return Following(stream)
        current: list[Stream | Agreement] = [stream]

        def items() -> Iterator[Any]:
            current[0] = agreement = Agreement(stream, Rule(), lambda position: Survey(position.count), self._peers())
            ctx.on_interrupt(agreement.interrupt)
            ctx.on_close(agreement.close)
            yield from agreement.items()
            agreement.close()

        return Cursor(items(), lambda: current[0].position(), trace=lambda: current[0].trace())

    def _peers(self) -> Peers:
        if in_torch_worker():
            raise FeedlineError(
                f"{self.label} at {self.made_at} cannot reach the other ranks from a worker of torch's DataLoader.\n"
                "Use num_workers=0, or feedline.Loader(pipe, workers=...)."
            )
        if (transport := find_transport()) is None:
            raise FeedlineError(
                f"{self.label} at {self.made_at} has {find_place()[1]} ranks to keep in step, but there is no process "
                "group.\nCall torch.distributed.init_process_group() before reading."
            )
        alone = "For work on one rank alone, leave fullsync() out and pass world_size=1 to the Loader."
        return Peers(transport, self.timeout, self.lookahead, alone)
