import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parent.parent


def requirements(lines):
    return [Requirement(line) for line in lines if line and not line.startswith("#")]


def test_every_dependency_has_a_floor_and_it_is_the_release_that_is_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for extra in project["optional-dependencies"].values() for line in extra]
    floors = {
        (each.name, *(Version(bound.version) for bound in each.specifier if bound.operator == ">="))
        for each in requirements(project["dependencies"] + extras)
    }
    tested = requirements((ROOT / "requirements" / "floors.txt").read_text().splitlines())
    assert floors == {(each.name, Version(bound.version)) for each in tested for bound in each.specifier}
