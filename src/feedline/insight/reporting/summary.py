"""From a recording to its report."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from feedline.insight.measuring.recording import Recording
from feedline.insight.plan.facts import place
from feedline.insight.plan.outline import Row
from feedline.insight.reporting.advice import advise
from feedline.insight.reporting.loads import Cost, Loads, Station
from feedline.insight.reporting.report import Report, StageReport
from feedline.insight.reporting.timeline import timeline_of
from feedline.insight.text import duration
from feedline.stages.batch import Batch


def summarise(recording: Recording) -> Report:
    loads = Loads(recording)
    station, worst = loads.bottleneck()
    cause, advice = advise(recording, loads, station, worst)
    stages: dict[Row, StageReport] = {}
    for row in recording.outline.rows:
        stages[row] = _stage(recording, loads, row, sum(stages[source].items_out for source in row.inputs), worst)
    return Report(
        recording.items,
        recording.seconds,
        recording.items / recording.seconds,
        recording.startup,
        recording.first_item,
        worst.row.label,
        cause,
        advice,
        tuple(_notes(recording, loads, station, worst)),
        tuple(stages.values()),
        timeline_of(recording),
    )


def _stage(recording: Recording, loads: Loads, row: Row, fed: int, worst: Cost) -> StageReport:
    costs = [(station, cost) for station in loads.stations for cost in station.costs if cost.row is row]
    own = [(station, cost) for station, cost in costs if not cost.hand_over]
    taken = fed if row.pool_if_large else loads.calls.get(row, fed)
    # A row without a stream of its own is part of a fused map, or only moves indices. It gives what it takes.
    given = taken if (counted := recording.watch.given(row)) is None else counted
    if (
        isinstance(row.last, Batch)
        and (row.pool or row.host)
        and given >= taken / row.last.n + len(recording.watch.lanes[row])
    ):
        # Batches are made up before they leave for a worker, so some are still on their way.
        given = taken // row.last.n
    fills = recording.fills.get(row)
    return StageReport(
        row.label,
        row.made_at,
        place(row, pool.size if (pool := row.pool and recording.resources.pools.get(row.pool)) else None),
        sum(cost.seconds + cost.importing for _, cost in own),
        sum(cost.cpu for _, cost in own),
        sum(cost.seconds for _, cost in costs if cost.hand_over),
        min(1.0, max(station.busy(cost) for station, cost in own) / recording.seconds),
        taken if row.inputs else None,
        given,
        given / recording.seconds,
        recording.capacity(row),
        _mean(fills) if fills else None,
        max(held for _, held in fills) if fills else None,
        recording.skips(row),
        row is worst.row,
    )


def _mean(fills: list[tuple[float, int]]) -> float:
    fills = sorted(fills)
    if (span := fills[-1][0] - fills[0][0]) <= 0:
        return fills[0][1]
    return sum((after - at) * held for (at, held), (after, _) in pairwise(fills)) / span


def _notes(recording: Recording, loads: Loads, station: Station, worst: Cost) -> Iterator[str]:
    rivals = [
        (each.busy(cost), cost)
        for each in loads.stations
        for cost in each.costs
        if cost.row is not worst.row and not loads.queues_for_gil(each, cost)
    ]
    busy, rival = max(rivals, key=lambda pair: pair[0], default=(0.0, worst))
    if rival is not worst and busy > 0.5 * station.busy(worst):
        what = f"Handing items to {rival.row.label}" if rival.hand_over else rival.row.label
        share = min(1, busy / recording.seconds)
        yield f"{what} at {rival.row.made_at} is close behind, busy for {share:.0%} of the run."
    if recording.first_item is None:
        yield "No item came out, so these figures cover only the start of the pass."
    elif recording.first_item > 0.5 * recording.seconds and recording.items > 1 and recording.seconds > 0.1:
        yield "Most of the time went by before the first item. Profile for longer to see the steady state."
    once = max((cost for each in loads.stations for cost in each.costs), key=lambda cost: cost.importing)
    if once.importing > 0.2 * recording.seconds:
        yield f"{once.row.label} spent {duration(once.importing)} on calls that imported modules (not blamed)."
    if loads.timing_seconds > 0.2 * recording.seconds:
        yield (
            f"These stages are so cheap that timing them took {duration(loads.timing_seconds)}. That is left out of "
            "their own times, but the rates are lower than in a real run."
        )
