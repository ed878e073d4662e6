"""The repeats that `uneven="pad"` puts into the slots of lanes that have ended."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.marks import Position
from feedline.core.read_ahead import ReadAheadChunk
from feedline.core.stage import Share
from feedline.core.stream import Stream
from feedline.run.lanes.round_robin import LaneRoundRobin


class Padding:
    """Reads a lane again from its start, and then lanes 0, 1 and so on.

    A repeat thus depends on its slot alone, so it is the same after a resume and on any number of ranks.
    """

    last: Stream
    """The stream whose last item is the last repeat."""

    def __init__(self, ctx: Context, round_robin: LaneRoundRobin) -> None:
        self._ctx, self._round_robin = ctx, round_robin
        self._repeats: dict[int, tuple[Iterator[Any], int]] = {}

    def fill(self, position: Position) -> Any:
        """The item for the empty slot that the round robin has just passed, to arrive at `position`."""
        mark = position.mark
        rounds, lane = divmod(mark["turn"] - self._round_robin.world_size, self._round_robin.lanes)
        index = rounds - mark["lanes"][str(lane)].count
        repeats, given = self._repeats.get(lane) or (self._again(lane), 0)
        self._repeats[lane] = repeats, index + 1
        return next(islice(repeats, index - given, None))

    def _again(self, lane: int) -> Iterator[Any]:
        lanes = self._round_robin.lanes
        for donor in chain([lane], range(lanes), range(lanes)):
            # Under a number of its own, the second reading shares no fork and no journal with the first.
            stream = self._ctx.open(self._round_robin.source, lane=lanes + lane, share=Share(donor, lanes))
            # A chunk keeps back the skips, which were counted the first time.
            while (chunk := ReadAheadChunk(stream, 1, demanded=True)).items:
                self.last = stream
                yield chunk.items.pop()
            stream.close()
            if chunk.error is not None:
                chunk.error.add_note(f'While reading lane {donor} again for uneven="pad".')
                raise chunk.error
        raise FeedlineError('uneven="pad" found nothing to repeat: the data is gone on a second reading.')
