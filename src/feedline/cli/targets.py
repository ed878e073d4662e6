"""Pipelines that are named on the command line."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from functools import reduce
from typing import Any

from feedline.cli.output import UsageError


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="MODULE:FUNCTION", help="a module or a .py file, and a function without arguments in it"
    )


def build(target: str) -> Any:
    """The pipe or loader that `MODULE:FUNCTION` gives."""
    module, _, name = target.rpartition(":")
    if not (module and name):
        raise UsageError(f"{target!r} does not name a function. Write it like train:make_loader.")
    folder = ""
    if module.endswith(".py"):
        if not os.path.isfile(module):
            raise UsageError(f"There is no file {module}.")
        folder, module = os.path.split(module.removesuffix(".py"))
    # Workers inherit the path, and import the module by its name as well.
    sys.path.insert(0, os.path.abspath(folder))
    loaded = importlib.import_module(module)
    try:
        found: Any = reduce(getattr, name.split("."), loaded)
    except AttributeError:
        raise UsageError(f"{getattr(loaded, '__file__', module)} has no {name}.") from None
    built = found() if callable(found) else found
    if not hasattr(built, "__iter__"):
        raise UsageError(f"{target} gives {type(built).__name__}. It must return a pipe or a loader.")
    return built
