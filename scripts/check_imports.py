"""Check that feedline's imports point one way: down the layers, and never in a circle."""

import ast
import graphlib
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = [
    {"core"},
    {"workers"},
    {"stages"},
    {"io"},
    {"run"},
    {"insight"},
    {"pipe"},
    {"loader"},
    {"__init__"},
    {"torch", "huggingface", "jax", "ray", "testing", "extend", "cli", "__main__"}
    | {"datapipes", "nodes", "dataloader2", "stateful_dataloader"},
]
DEPTH = {part: depth for depth, parts in enumerate(LAYERS) for part in parts}


def run_time_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """The node and all within it, but for what only a type checker reads."""
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from run_time_nodes(child)


def imports(path: Path, package: Path, *, for_types: bool) -> Iterator[tuple[int, list[str]]]:
    """Yield the line and the dotted name of each import from the package, those inside functions too."""
    folder = path.relative_to(package.parent).parts[:-1]
    for node in (ast.walk if for_types else run_time_nodes)(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = list(folder[: len(folder) - node.level + 1]) if node.level else []
            base += node.module.split(".") if node.module else []
            names = [[*base, alias.name] for alias in node.names]
        else:
            continue
        yield from ((node.lineno, name[1:]) for name in names if name[0] == package.name)


def upward_imports(package: Path) -> Iterator[str]:
    for path in sorted(package.rglob("*.py")):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        if own not in DEPTH:
            yield f"{path}: {own} is in no layer. Add it to LAYERS in {Path(__file__).name}."
            continue
        names = imports(path, package, for_types=True)
        for line, part in sorted(
            {(line, name[0] if name and name[0] in DEPTH else "__init__") for line, name in names}
        ):
            if DEPTH[part] > DEPTH[own]:
                yield f"{path}:{line}: {own} imports {part}, which is built on it."


def file_of(name: list[str], package: Path) -> Path:
    """The file that defines a module, or a name within a module."""
    for path in (package.joinpath(*name[:length]) for length in range(len(name), 0, -1)):
        if (found := path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).exists():
            return found
    return package / "__init__.py"


def circles(package: Path) -> Iterator[str]:
    needs = {
        path: {file_of(name, package) for _, name in imports(path, package, for_types=False)} - {path}
        for path in sorted(package.rglob("*.py"))
    }
    while True:
        try:
            return graphlib.TopologicalSorter(needs).prepare()
        except graphlib.CycleError as error:
            circle = error.args[1][::-1]
            yield "These import each other: " + " -> ".join(str(path.relative_to(package)) for path in circle)
            needs[circle[-2]].remove(circle[-1])


def faults(package: Path) -> Iterator[str]:
    yield from upward_imports(package)
    yield from circles(package)


if __name__ == "__main__":
    found = list(faults(Path(__file__).resolve().parent.parent / "src" / "feedline"))
    print("\n".join(found) or "Imports point one way.")
    sys.exit(bool(found))
