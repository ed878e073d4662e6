"""How `DataLoader2` makes an epoch repeat: its number, and the global generators that the user's functions draw from.

TorchData seeds `random`, NumPy and torch in each worker before an epoch, and sends item `k` to worker `k % n`. Here an
item goes to whichever worker is free, so the generators are seeded for each call of a function instead.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from feedline.core import seeds
from feedline.core.stage import Stage, Trait, anywhere, rewrite, walk
from feedline.datapipes.pytorch import fresh_seed
from feedline.pipe import Pipe
from feedline.pipe.base import stage_of
from feedline.run.parallel.fusing import travels
from feedline.stages.maps import Filter, Map, Step
from feedline.workers.global_seeds import preserved_globals, seed_globals, seed_one_global


class EpochSeeds:
    """Chooses each epoch's number. That stands in for a seed, because a new seed would need new workers.

    The first follows from `seed`, or else from torch's generator. Later ones count on, so that a state tells them all,
    until the program calls `seed` or `torch.manual_seed` again.
    """

    def __init__(self) -> None:
        self.last: int | None = None
        self.seeded = False
        """`seed` has been called, so torch's generator no longer counts."""
        self._new_seed: int | None = None
        self._torch_seed: int | None = None
        self._drawn: int | None = None

    @property
    def has_new_seed(self) -> bool:
        return self._new_seed is not None

    def seed(self, seed: int) -> None:
        self._new_seed, self.seeded = seed, True

    def drop_new_seed(self) -> None:
        self._new_seed = None

    def next(self) -> int:
        seed, self._new_seed = self._new_seed, None
        if seed is None and self.last is not None and (self.seeded or not self._torch_was_seeded_again()):
            return self.last + 1
        return seeds.key(self._draw() if seed is None else seed) >> 34

    def resume(self, epoch: int) -> int:
        self._new_seed = None
        if not self.seeded:
            self._draw()  # A `manual_seed` from before the restore must not count as one for the epoch after it.
        return epoch

    def _draw(self) -> int:
        torch = sys.modules.get("torch")
        self._torch_seed, self._drawn = None if torch is None else torch.initial_seed(), fresh_seed()
        return self._drawn

    def _torch_was_seeded_again(self) -> bool:
        if (torch := sys.modules.get("torch")) is None or self._torch_seed is None:
            return False
        just_seeded = torch.Generator().manual_seed(torch.initial_seed()).get_state()
        if torch.initial_seed() != self._torch_seed or torch.equal(torch.get_rng_state(), just_seeded):
            return True
        with preserved_globals():
            return fresh_seed() == self._drawn


@dataclass(frozen=True)
class _SeededStep(Step):
    inner: Any = None
    fixed: Mapping[str, int] = field(default_factory=dict)
    follows_epoch: bool = False

    def call_randomly(self, item: Any, key: int, number: int) -> Any:
        seed_globals(seeds.draw(seeds.draw(key, -2), number))
        for name, own_key in self.fixed.items():
            seed_one_global(name, seeds.draw(own_key ^ key * self.follows_epoch, number))
        return self.call(item) if self.inner.random is None else self.inner.call_randomly(item, key, number)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _SeededMap(Map):
    seeded_step: Step

    name = "seeded map"
    draws = True

    @property
    def step(self) -> Step:
        return self.seeded_step


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _SeededRandomMap(_SeededMap):
    """A map that drew before keeps its kind, since its draws depend on its number among the maps."""

    name = Map.name


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _SeededFilter(Filter):
    seeded_step: Step

    draws = True

    @property
    def step(self) -> Step:
        return self.seeded_step


def seeding_each_call(pipe: Pipe[Any], fixed: Mapping[str, int]) -> Pipe[Any]:
    """Seed the global generators for each call on a worker: by the epoch, or those in `fixed` by their key there."""
    plan = stage_of("pipe", pipe)
    # Each round of a cycle has the same item numbers, and only the run's own key tells the rounds apart.
    follows_epoch = anywhere(Trait.REOPENS, plan)
    seeded: list[Stage] = []

    def seed(stage: Stage) -> Stage:
        if not isinstance(stage, Map | Filter) or not travels(stage) or getattr(stage, "light", False):
            return stage
        keys = {name: seeds.key(key, len(seeded)) for name, key in fixed.items()}
        step = _SeededStep(**_values(stage.step, Step), inner=stage.step, fixed=keys, follows_epoch=follows_epoch)
        step = replace(step, random="globals")
        if isinstance(stage, Filter):
            seeded.append(_SeededFilter(**_values(stage, Filter), seeded_step=step))
        else:
            kind = _SeededRandomMap if stage.draws else _SeededMap
            seeded.append(kind(**_values(stage, Map), seeded_step=step))
        return seeded[-1]

    return Pipe(rewrite(plan, seed))


def calls_user_code_here(pipe: Pipe[Any]) -> bool:
    """Whether code of the user's runs in this process, and all of it on the thread that iterates."""
    plan = stage_of("pipe", pipe)
    return not anywhere(Trait.BACKGROUND, plan) and any(
        stage.traits & (Trait.REREADS | Trait.USER_SOURCE) or getattr(stage, "inline", False) for stage in walk(plan)
    )


def _values(instance: Any, kind: Any) -> dict[str, Any]:
    return {each.name: getattr(instance, each.name) for each in fields(kind) if each.init}
