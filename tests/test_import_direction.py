import pytest

from scripts.check_imports import faults


@pytest.mark.parametrize(
    ("module", "source", "found"),
    [
        ("io/a.py", "from feedline.stages.b import c\nimport feedline.core, numpy\nfrom . import d", []),
        ("stages/a.py", "from feedline.io.b import c", ["1: stages imports io, which is built on it."]),
        ("core/a.py", "def f():\n    import feedline.run.b", ["2: core imports run, which is built on it."]),
        ("run/lanes/a.py", "from ...pipe import b", ["1: run imports pipe, which is built on it."]),
        ("workers/a.py", "from feedline import Loader", ["1: workers imports __init__, which is built on it."]),
        ("__init__.py", "from feedline import torch", ["1: __init__ imports torch, which is built on it."]),
        ("new/a.py", "", [" new is in no layer. Add it to LAYERS in check_imports.py."]),
    ],
)
def test_an_import_from_a_later_layer_is_reported(tmp_path, module, source, found):
    path = tmp_path / "feedline" / module
    path.parent.mkdir(parents=True)
    path.write_text(source)
    assert [fault.removeprefix(f"{path}:") for fault in faults(tmp_path / "feedline")] == found


def test_files_that_import_each_other_are_reported_unless_one_does_so_for_types(tmp_path):
    (core := tmp_path / "feedline" / "core").mkdir(parents=True)
    (core / "a.py").write_text("from feedline.core.b import name")
    (core / "b.py").write_text("def f():\n    from feedline.core import a")
    assert list(faults(core.parent)) == ["These import each other: core/a.py -> core/b.py -> core/a.py"]
    (core / "b.py").write_text("if TYPE_CHECKING:\n    from feedline.core import a")
    assert list(faults(core.parent)) == []
