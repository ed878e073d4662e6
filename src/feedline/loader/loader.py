"""`Loader`."""

from __future__ import annotations

import copy
import json
import warnings
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar

from feedline.core import checks
from feedline.core.buffers import BufferSize, BufferSpec, buffer_spec
from feedline.core.errors import StateError, WorkerError
from feedline.core.origins import Origin
from feedline.core.run_state import Resources, RunState
from feedline.core.stage import WHOLE, Length, Stage, walk
from feedline.io.indexing.records import IndexedRead
from feedline.io.indexing.side_files import numbered_as_saved
from feedline.loader.meter import Meter
from feedline.pipe.base import exact_length, pipe_of, stage_of
from feedline.run import state as states
from feedline.run.changes.comparing import compare
from feedline.run.changes.loading import changed_state
from feedline.run.compile import WORKER_PREFETCH, Compiled, compile_plan, name_nodes
from feedline.run.driver import Driver, Run
from feedline.run.hosting.lane import HostedLane
from feedline.run.lanes import Layout, Uneven
from feedline.run.lanes.equal_steps import steps_left
from feedline.run.lanes.layout import by_lane
from feedline.run.lanes.merge import without_totals
from feedline.run.origins.finder import OriginFinder
from feedline.run.parallel.fused_map import FusedMap
from feedline.run.ranks.place import warn_if_one_of_many_jax_processes
from feedline.run.source_totals import has_mix
from feedline.run.state_format import State, after_epoch, check_contents, check_format, sealed, taking_apart
from feedline.workers.placement import MaxBytes, StartMethod, loader_pool

if TYPE_CHECKING:
    from feedline.pipe import Pipe
    from feedline.workers.pool import PoolSpec

T_co = TypeVar("T_co", covariant=True)


class Loader(Generic[T_co]):
    """Runs a pipe epoch after epoch with a seed, on workers, as one rank of many, and saves where it stands.

    >>> pipe = fl.items(range(6)).batch(2)
    >>> loader = fl.Loader(pipe)
    >>> next(iter(loader))
    [0, 1]
    >>> resumed = fl.Loader(pipe)
    >>> resumed.load_state_dict(loader.state_dict())
    >>> list(resumed), resumed.epoch
    ([[2, 3], [4, 5]], 1)

    Args:
        workers: A number of processes, `"auto"`, or `feedline.ray.RayWorkers`. They change only the speed.
        seed: Defaults to 0, or to the seed of a loaded state.
        prefetch: How far a thread reads ahead of the consumer: items, a `BufferSpec`, `None` for no limit, or 0 for no
            thread. The default is 16 items within 64 MiB with workers, and 0 without.
        timeout: The seconds that one call of a function may take on a worker or in a pool, before a `WorkerError`,
            and that a rank may wait for the others to agree.
        progress: Show a bar on rank 0.
        rank, world_size, group: This process's data-parallel place. By default it comes from torch.distributed, or
            else from torchrun's variables.
        lanes: The number of parts that the data is split into. A world size that divides it reads nothing twice.
        uneven: What to do when lanes end unevenly: `"drop"`, `"pad"` or `"keep"`.
        start_method: `"fork"` serves datasets that cannot be pickled.
        max_bytes: The most data on its way to and from the workers: by default 256 MiB for each, or `None` for no
            limit. One item or batch always passes, whatever its size.
    """

    def __init__(
        self,
        pipe: Pipe[T_co],
        workers: int | Literal["auto"] | PoolSpec = 0,
        seed: int | None = None,
        *,
        prefetch: BufferSize | Literal["auto"] = "auto",
        timeout: float | None = None,
        progress: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        lanes: int | None = None,
        uneven: Uneven = "drop",
        start_method: StartMethod = "spawn",
        max_bytes: MaxBytes = "auto",
    ) -> None:
        self._stage = stage_of("pipe", pipe)
        self._options = {name: value for name, value in locals().items() if name not in ("self", "pipe")}
        self._workers = loader_pool(workers, start_method, max_bytes, timed=timeout is not None)
        self._given_seed = None if seed is None else checks.integer("seed", seed)
        self._timeout = None if timeout is None else checks.seconds("timeout", timeout)
        self._prefetch: BufferSpec | None = None
        if isinstance(prefetch, str):
            checks.one_of("prefetch", prefetch, ["auto"])
            self._prefetch = WORKER_PREFETCH if self._workers else None
        elif prefetch != 0:
            self._prefetch = buffer_spec(prefetch, "prefetch")
        self._resources = Resources()
        weakref.finalize(self, self._resources.close)
        self._compiled = self._compile(Layout.of(rank, world_size, group, lanes, uneven))
        if rank is None and world_size is None and group is None and self._compiled.layout.world_size == 1:
            warn_if_one_of_many_jax_processes()
        self._warned_of_sharing = False
        self._warn_of_layout()
        pooled = any(isinstance(stage, FusedMap | HostedLane) for stage in walk(self._compiled.root))
        if timeout is not None and not pooled and self._compiled.layout.world_size == 1:
            warnings.warn("timeout has no effect here: it applies to functions on workers or in pools.", stacklevel=2)
        self._plan = states.describe(self._compiled.named)
        self._meter = Meter(self._resources, progress and self._compiled.layout.rank == 0)
        # All ranks have the same indexes, and their counts are added up when states are merged.
        indexes = [stage for stage in walk(self._stage) if isinstance(stage, IndexedRead)]
        skips = 0 if self._compiled.layout.rank else sum(stage.skipped for stage in indexes)
        self._start: State | None = states.at_start(self._compiled, self._plan, self._given_seed or 0, 0, skips)
        """Where the next pass starts. With `None`, `_driver` says where the loader stands."""
        self._has_mix = has_mix(self._start)
        self._driver: Driver | None = None
        self._origins = OriginFinder(self._stage)
        self._run: weakref.ref[Run[T_co]] | None = None
        self._advanced: tuple[Run[T_co], int] | None = None
        """A run that `advance` has moved, and its count then. The next `iter` takes it up if it has not been read."""

    def _compile(self, layout: Layout) -> Compiled:
        return compile_plan(self._stage, layout, self._workers, self._prefetch)

    def _warn_of_layout(self) -> None:
        if danger := self._compiled.layout.unlike_readings(self._compiled.named):
            warnings.warn(danger, stacklevel=3)
        if not self._warned_of_sharing and (cost := self._compiled.layout.extra_reading(self._stage)):
            self._warned_of_sharing = True
            warnings.warn(f"{cost} A world size that divides the lanes reads nothing twice.", stacklevel=3)

    @property
    def epoch(self) -> int:
        """The epoch that the state is in: the current one during a pass, and the next one after it."""
        if self._start is not None:
            return int(self._start["epoch"])
        assert self._driver is not None
        return self._driver.run.epoch + self._driver.finished

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next pass. A loaded or advanced position in that epoch is kept."""
        epoch = checks.non_negative("epoch", epoch)
        if epoch != self.epoch or (self._start is None and self._untouched_run() is None):
            self._restart(self._at_start(epoch))

    def _at_start(self, epoch: int) -> State:
        now = self._start or self.state_dict()
        plan, layout = states.describe(self._compiled.named), self._compiled.layout.for_new_epoch()
        if plan != self._plan or layout != self._compiled.layout:
            # A source has changed its length, or files have joined the last epoch. The workers hold the old plan.
            self._stop()
            self._resources.close()
            self._compiled, self._plan = self._compile(layout), plan
        return states.at_start(self._compiled, self._plan, now["seed"], epoch, now["skips"]) | after_epoch(now)

    def _restart(self, start: State) -> None:
        self._stop()
        self._start = start

    def _stop(self) -> None:
        if self._run is not None and (run := self._run()) is not None:
            run.close()
        self._advanced = None

    def _untouched_run(self) -> Run[T_co] | None:
        if self._advanced is None or self._driver is None or self._driver.closed:
            return None
        run, count = self._advanced
        return run if count == self._driver.count else None

    def __iter__(self) -> Run[T_co]:
        """Start the next epoch, or go on from a state that was just loaded. An unfinished pass is closed."""
        if (run := self._untouched_run()) is not None:
            self._advanced, run.owner = None, self
            return run
        if self._start is None:
            assert self._driver is not None
            self._restart(self._after(self._driver))
        elif self._start["position"] is None:
            self._start = self._at_start(self.epoch)
        return self._begin(self)

    def _after(self, last: Driver) -> State:
        if last.resumed_and_unread:
            return last.state()
        if last.failure is not None:
            warnings.warn(
                f"Epoch {last.run.epoch} failed after {last.count:,} items, and its rest is left out. "
                "To go on with it, call loader.load_state_dict(loader.state_dict()) before iterating again.",
                stacklevel=3,
            )
        return self._at_start(last.run.epoch + 1)

    def _begin(self, owner: object) -> Run[T_co]:
        start = self._start
        assert start is not None
        run = RunState(start["seed"], start["epoch"], self._resources, self._timeout)
        driver = Driver(self._compiled, start, run)
        driver.on_end.append(_end_failed_workers)
        self._meter.watch(driver)
        begun: Run[T_co] = Run(driver, owner)
        self._driver, self._run, self._start = driver, weakref.ref(begun), None
        return begun

    def __len__(self) -> int:
        """The exact number of items that this rank gets in a whole epoch. Raises `TypeError` if it is not known."""
        return exact_length(self._compiled.root.length(WHOLE), self._stage)

    def __bool__(self) -> bool:
        return True

    def advance(self, n: int) -> None:
        """Pass over the next `n` items, into later epochs if need be. The next `iter` goes on from there.

        One-to-one maps are not run for them, unless a filter after the map needs the result.

        >>> loader = fl.Loader(fl.items(range(6)).batch(2))
        >>> loader.advance(2)
        >>> list(loader)
        [[4, 5]]
        """
        left = checks.non_negative("n", n)
        while left:
            run = self._run() if self._run is not None and self._start is None else None
            if run is None or run.driver.closed:
                self._restart(self.state_dict())
                run = self._begin(None)
            driver = run.driver
            try:
                left -= driver.advance(left)
            finally:
                if driver.closed:
                    run.close()
            self._advanced = run, driver.count
            if left and driver.count == 0:
                raise ValueError(f"advance({n}) has {left:,} items to go, but epoch {driver.run.epoch} is empty.")

    def origins(self) -> list[Origin]:
        """The source records of the item that was last handed over, or last passed by `advance`, in their order in it.

        Nothing has to be switched on, and the pass goes on undisturbed. Call it on the thread that reads the loader.

        >>> loader = fl.Loader(fl.items("abcde").shuffle().batch(2))
        >>> next(iter(loader))
        ['e', 'a']
        >>> [(origin.index, origin.read()) for origin in loader.origins()]
        [(4, 'e'), (0, 'a')]
        """
        return self._origins.of_last_item(self._driver)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last item handed over, as small, plain JSON. Safe at any time and on any thread."""
        start, driver = self._start, self._driver
        return driver.state() if start is None and driver is not None else sealed(copy.deepcopy(start or {}))

    def load_state_dict(self, state: Mapping[str, Any], *, allow_changes: bool = False) -> None:
        """Make the next pass go on from a state. Raises `StateError`, and changes nothing, if it does not fit.

        With `allow_changes=True` these may differ from the saved plan: the sizes of batches, rows and buffers; filters;
        the maps before `pack`; the weights and sources of a `mix`; files added at the end of a listing. No record is
        lost, and a log message says how many can come twice. The load may then read as much as a restore does.

        >>> loader = fl.Loader(fl.items(range(10)).batch(2))
        >>> next(iter(loader))
        [0, 1]
        >>> changed = fl.Loader(fl.items(range(10)).filter(lambda n: n != 3).batch(4))
        >>> changed.load_state_dict(loader.state_dict(), allow_changes=True)
        >>> list(changed)
        [[2, 4, 5, 6], [7, 8, 9]]
        """
        loaded = check_format(state)
        if self._given_seed not in (None, loaded["seed"]):
            raise StateError(
                f"The loader has seed={self._given_seed}, but the state was saved with seed={loaded['seed']}.\n"
                "Pass that seed, or none."
            )
        saved = loaded
        if self._compiled.layout.rank and loaded["layout"]["world_size"] == 1:
            loaded = without_totals(loaded)
        layout, own = self._compiled.layout.adopt(loaded)
        stage = numbered_as_saved(self._stage, loaded["plan"])
        named = self._compiled.named if stage is self._stage else name_nodes(stage)
        with taking_apart():
            found = compare(loaded, named, allow_changes)
        if allow_changes:
            check_contents(saved)
            layout, own = layout.adopt(changed_state(loaded, named, found, layout))
        loaded, plan = own, states.describe(named)
        stale = layout != self._compiled.layout or plan != self._plan
        compiled = compile_plan(stage, layout, self._workers, self._prefetch) if stale else self._compiled
        states.check_position(loaded, compiled)
        check_contents(saved)
        self._restart(copy.deepcopy(loaded) | {"plan": json.loads(plan)})
        if stale:
            self._resources.close()
        if stage is not self._stage:
            self._stage, self._origins = stage, OriginFinder(stage)
        self._compiled, self._plan = compiled, plan
        self._warn_of_layout()

    def stats(self) -> dict[str, Any]:
        """Counts and rates for a logger.

        `items`, `seconds`, `items_per_second`, `wait_share`, `retries` and `worker_restarts` cover the life of this
        loader; `skips` goes on through checkpoints. So does `sources`, which is there if the pipe has a `mix`, and has
        the `items`, `size` and `passes` of each source in this rank's lanes.

        >>> loader = fl.Loader(fl.items("abc"))
        >>> list(loader), loader.stats()["items"]
        (['a', 'b', 'c'], 3)
        """
        skips = self._driver.run.skips if self._start is None and self._driver else (self._start or {})["skips"]
        stats: dict[str, Any] = {"epoch": self.epoch, **self._meter.read(), "skips": skips}
        return stats | {"sources": self.state_dict()["sources"]} if self._has_mix else stats

    def explain(self) -> str:
        """Print the plan as this loader runs it: lengths, buffers, where stages run, the split, and how it resumes."""
        from feedline.insight.explain import explain

        return explain(self._compiled)

    def close(self) -> None:
        """End the pass and the workers. The state can still be read, and a later pass starts new workers."""
        if self._untouched_run() is not None:
            self._restart(self.state_dict())
        self._stop()
        self._meter.settle()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def compiled_of(loader: Loader[Any]) -> Compiled:
    """For the package's own adapters: the plan as the loader runs it, and its layout."""
    return loader._compiled


def plan_of(loader: Loader[Any]) -> Stage:
    """For the package's own adapters: the plan as the user built it."""
    return loader._stage


def items_left(loader: Loader[Any]) -> Length:
    """For the package's own adapters: how many items the loader has yet to give in the epoch that it is in."""
    layout, position = loader._compiled.layout, loader.state_dict()["position"]
    if position is not None and layout.lengths is not None and not layout.exact:
        # The plan has changed in this epoch, and only a round robin would take that into its own length.
        return by_lane(layout.lengths)[0][0] - int(position["count"]) if layout.lengths else None
    return steps_left(loader._compiled.root, position)


def rebuilt(loader: Loader[Any], plan: Stage | None = None, **options: Any) -> Loader[Any]:
    """For the package's own adapters: a new loader with the arguments of this one, but for those given."""
    return Loader(pipe_of(plan or loader._stage), **(loader._options | options))


def driver_of(loader: Loader[Any]) -> Driver | None:
    """For the package's own adapters: the driver of the loader's latest pass, or `None` before the first."""
    return loader._driver


def _end_failed_workers(driver: Driver) -> None:
    """A pool that has lost an item may still have a worker stuck on another."""
    if isinstance(driver.failure, WorkerError):
        driver.run.resources.close()
