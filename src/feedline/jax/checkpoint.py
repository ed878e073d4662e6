"""A loader in an Orbax checkpoint: each process writes its own state, and a restore merges them all."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

import jax
import orbax.checkpoint as ocp

from feedline import Loader, StateError, merge_states


class LoaderHandler(ocp.CheckpointHandler):  # type: ignore[misc]
    def save(self, directory: Any, args: SaveLoader) -> None:
        (directory / f"process-{jax.process_index()}.json").write_text(json.dumps(args.state))

    def restore(self, directory: Any, args: RestoreLoader | None = None) -> Any:
        """Restore the loader and return it. With no loader, return the merged state."""
        states = []
        for file in directory.glob("process-*.json"):
            try:
                states.append(json.loads(file.read_bytes()))
            except ValueError as error:
                raise StateError(f"{file} is damaged ({error}).\nRestore an earlier step.") from error
        if not states:
            raise StateError(f"{directory} holds no loader's state.\nRestore the item that was given save_args().")
        if args is None or args.loader is None:
            return merge_states(states)
        args.loader.load_state_dict(merge_states(states), allow_changes=args.allow_changes)
        return args.loader


@ocp.args.register_with_handler(LoaderHandler, for_save=True)
@dataclass
class SaveLoader(ocp.args.CheckpointArgs):  # type: ignore[misc]
    state: dict[str, Any]


@ocp.args.register_with_handler(LoaderHandler, for_restore=True)
@dataclass
class RestoreLoader(ocp.args.CheckpointArgs):  # type: ignore[misc]
    loader: Loader[Any] | None = None
    allow_changes: bool = False
