"""`feedline state`."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from feedline.cli.output import UsageError, print_json
from feedline.core.extras import require
from feedline.core.terminal import printable
from feedline.insight.text import counted, size, table
from feedline.run.state_format import State, check_contents, check_format, items_given, taking_apart

SUMMARY = "Explain a checkpoint: where it stands, and what it can be loaded into."
EXAMPLE = "Example: feedline state checkpoint.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="FILE", help="JSON or a file from torch.save, with a state anywhere in it; - is stdin"
    )


def run(arguments: argparse.Namespace) -> int:
    found = [_describe(where, state) for where, state in saved_states(arguments.path)]
    if arguments.json:
        print_json({"states": found})
    else:
        with taking_apart():
            print("\n\n".join(map(_text, found)))
    return 0


def saved_states(path: str) -> list[tuple[str, State]]:
    """The states in a file, each with where in it it was found."""
    if not (found := [(where, check_format(state)) for where, state in _states(_load(path), "")]):
        raise UsageError(f"{path} holds no feedline state. Save what loader.state_dict() returns.")
    for _, state in found:
        check_contents(state)
    return found


def _load(path: str) -> Any:
    if path == "-":
        data = sys.stdin.buffer.read()
    else:
        with open(path, "rb") as file:
            if (head := file.read(4)) == b"PK\x03\x04":
                return _load_torch(path)
            data = head + file.read()
    if data.startswith(b"\x80"):
        raise UsageError(f"{path} is a pickle, and loading one can run code. Save the state as JSON.")
    try:
        return json.loads(data)
    except ValueError as error:
        raise UsageError(f"{path} is neither JSON nor a file from torch.save: {error}.") from error


def _load_torch(path: str) -> Any:
    torch = require("torch", "torch", "Reading a file from torch.save")
    try:
        return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise UsageError(
            f"{path} is damaged, or holds objects that torch.load(weights_only=True) refuses. Save the state as JSON."
        ) from error


def _states(value: Any, where: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping) and isinstance(value.get("feedline"), int):
        yield where, value
    elif isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _states(part, f"{where}[{key!r}]")


def _describe(where: str, state: State) -> dict[str, Any]:
    layout = state["layout"]
    return {
        "at": where,
        "version": state["feedline"],
        "seed": state["seed"],
        "epoch": state["epoch"],
        "items": items_given(state),
        "skips": state["skips"],
        **{name: layout[name] for name in ("rank", "world_size", "lanes")},
        "bytes": len(json.dumps(state)),
        "stages": state["plan"],
        **{name: state[name] for name in ("sources", "changes") if name in state},
    }


def _text(state: dict[str, Any]) -> str:
    position = f"after {counted(state['items'], 'item')}" if state["items"] else "at its start"
    lanes = state["lanes"]
    sizes = ", ".join(str(size) for size in range(1, lanes + 1) if lanes % size == 0)
    stages = [
        (stage["node"], ", ".join(f"{name}={value!r}" for name, value in stage.items() if name != "node"))
        for stage in state["stages"]
    ]
    lines = [
        f"State{state['at'] and ' at ' + state['at']}: format {state['version']}, {size(state['bytes'])} as JSON.",
        f"Epoch {state['epoch']}, {position}. Seed {state['seed']}. {counted(state['skips'], 'error')} skipped so far.",
        f"Saved by rank {state['rank']} of {state['world_size']}, with {counted(lanes, 'lane')}.",
        *[f"With the states of all ranks merged, it resumes on any world size; on {sizes} with no extra reading."]
        * (lanes > 1),
        *map(_change, state.get("changes", ())),
    ]
    sources = [
        (name, f"{counts['items']:,}", f"{counts['size']:,}", f"{counts['passes']:,.3f}")
        for name, counts in state.get("sources", {}).items()
    ]
    parts = [
        "\n".join(map(printable, lines)),
        *([table([("source", "items", "size", "passes"), *sources])] if sources else []),
        "It loads into a pipeline with these stages and arguments. Maps, workers and prefetching may differ.",
        table([("stage", "arguments"), *stages]),
    ]
    return "\n\n".join(parts)


def _change(change: dict[str, Any]) -> str:
    repeats = "".join(f" Up to {count:,} {what} came twice." for what, count in change["repeats"].items())
    return f"Changed after item {change['at']:,} of epoch {change['epoch']}: {' '.join(change['changed'])}{repeats}"
