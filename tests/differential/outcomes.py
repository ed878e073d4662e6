"""What a program does, in a form that can be compared between processes. Nothing here knows which library it runs."""

import importlib
import inspect
import json
import sys
import warnings


def plain(value):
    """The value as JSON that still tells a tuple from a list, and shows what a stream holds."""
    if hasattr(value, "dtype"):
        return {type(value).__name__: [str(value.dtype), value.tolist()]}
    if hasattr(value, "read"):
        return {"stream": plain(value.read())}
    if isinstance(value, dict):
        return {"dict": sorted(([plain(key), plain(part)] for key, part in value.items()), key=repr)}
    if isinstance(value, list | tuple):
        return {"tuple" if isinstance(value, tuple) else "list": [plain(part) for part in value]}
    return value if isinstance(value, int | float | str | None) else repr(value)


def attempt(step):
    """The result, or the exception's built-in and standard classes, most specific first."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return step()
    except Exception as error:
        kinds = [kind.__name__ for kind in type(error).__mro__[:-3] if not kind.__module__.startswith("feedline")]
        return {"raises": kinds or [type(error).__name__]}


def outcome(build, ordered=True):
    """A program's value, or for a datapipe its `len()` and the items of two passes."""
    built = attempt(build)
    if not hasattr(built, "register_datapipe_as_function"):
        return built if isinstance(built, dict) and "raises" in built else {"value": plain(built)}

    def items():
        found = [plain(item) for item in built]
        return found if ordered else sorted(found, key=repr)

    return {"len": attempt(lambda: len(built)), "items": attempt(items), "again": attempt(items)}


def agree(ours, theirs):
    """Equal, where an exception of ours agrees if an `except` for theirs would catch it."""
    if isinstance(theirs, dict) and isinstance(ours, dict) and ours.keys() == theirs.keys():
        if "raises" in theirs:
            return theirs["raises"][0] in ours["raises"]
        return all(agree(ours[key], theirs[key]) for key in theirs)
    return ours == theirs


def surface(package, names):
    """Each module's exports with their parameters, and the class behind each method form."""
    modules = {name: importlib.import_module(f"{package}.{name}") for name in names}
    exports = {name: {each: getattr(module, each) for each in module.__all__} for name, module in modules.items()}
    found = {name: {each: _parameters(export) for each, export in own.items()} for name, own in exports.items()}
    classes = {id(export): each for own in exports.values() for each, export in own.items()}
    methods = {}
    for name, base in (("datapipes.iter", "IterDataPipe"), ("datapipes.map", "MapDataPipe")):
        for method, fn in exports[name][base].functions.items() if name in exports else ():
            if (cls := id(getattr(fn, "args", [fn])[0])) in classes:
                methods[f"{base}.{method}"] = classes[cls]
    return {"exports": found, "methods": methods}


def _parameters(export):
    if inspect.isclass(export):
        export = export.__new__ if "__new__" in vars(export) else export.__init__
    if not inspect.isfunction(export):
        return []
    return [
        [each.name, each.kind.name, repr(each.default) if isinstance(each.default, int | str | None) else "?"]
        for each in list(inspect.signature(export).parameters.values())
        if each.name not in ("self", "cls") and not each.name.startswith("_")
    ]


if __name__ == "__main__":
    programs, release, target = sys.argv[1:]
    assert importlib.import_module("torchdata").__version__.startswith(f"{release}."), "another TorchData is in the way"
    with open(target, "w") as file:
        json.dump(importlib.import_module(programs).run("torchdata"), file)
