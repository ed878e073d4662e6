"""Check that feedline's imports point one way: a layer may import only itself and the layers before it."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = [
    {"core"},
    {"workers"},
    {"stages"},
    {"io"},
    {"run"},
    {"pipe", "loader", "insight"},
    {"__init__"},
    {
        "torch",
        "huggingface",
        "jax",
        "stateful_dataloader",
        "ray",
        "datapipes",
        "nodes",
        "dataloader2",
        "testing",
        "extend",
        "cli",
        "__main__",
    },
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def imported_parts(path: Path, package: Path) -> Iterator[tuple[int, str]]:
    """Yield the line and the top-level part of each import from the package, those inside functions too."""
    folder = path.relative_to(package.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = list(folder[: len(folder) - node.level + 1]) if node.level else []
            base += node.module.split(".") if node.module else []
            names = [[*base, alias.name] for alias in node.names]
        else:
            continue
        parts = {name[1] if name[1:] and name[1] in DEPTH else "__init__" for name in names if name[0] == package.name}
        yield from ((node.lineno, part) for part in sorted(parts))


def faults(package: Path) -> Iterator[str]:
    for path in sorted(package.rglob("*.py")):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        if own not in DEPTH:
            yield f"{path}: {own} is in no layer. Add it to LAYERS in {Path(__file__).name}."
            continue
        for line, part in imported_parts(path, package):
            if DEPTH[part] > DEPTH[own]:
                yield f"{path}:{line}: {own} imports {part}, which is built on it."


if __name__ == "__main__":
    found = list(faults(Path(__file__).resolve().parent.parent / "src" / "feedline"))
    print("\n".join(found) or "Imports point one way.")
    sys.exit(bool(found))
