"""Running a plan with no loader."""

from __future__ import annotations

from typing import Any

from feedline.core.run_state import RunState
from feedline.core.stage import Stage
from feedline.run import state as states
from feedline.run.compile import compile_plan
from feedline.run.driver import Driver, Run
from feedline.run.lanes import ALONE


def run_alone(plan: Stage) -> Run[Any]:
    """One pass with seed 0 and epoch 0, which owns its pools."""
    compiled = compile_plan(plan, ALONE)
    driver = Driver(compiled, states.at_start(compiled, states.describe(compiled.named), 0, 0, 0), RunState())
    driver.close_pools_at_end()
    return Run(driver)
