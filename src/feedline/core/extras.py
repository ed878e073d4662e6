"""Optional packages, imported on first use."""

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name is None or error.name.split(".")[0] != module.split(".")[0]:
            raise
        missing = ImportError(
            f"{purpose} needs {module}, which is not installed.\nInstall feedline with its extra: feedline[{extra}]."
        )
        vars(missing)["skippable"] = False  # Under on_error="skip" it would pass for a fault of every item.
        raise missing from error
