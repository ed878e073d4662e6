"""Every public operation keeps the promises, and shows an example that runs."""

import doctest
import inspect
import re

import pytest

import feedline as fl
from feedline.testing import check_pipe
from tests.testing.cases import CASES

CALLABLES = {
    name: member
    for members in ([(name, getattr(fl, name)) for name in fl.__all__], inspect.getmembers(fl.Pipe))
    for name, member in members
    if inspect.isfunction(member) and not name.startswith("_")
}


def check(name, workers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build, expected, view, options = CASES[name]
    assert view(check_pipe(build(), workers=workers, **options)) == expected


def test_every_operation_that_gives_a_pipe_has_a_case():
    operations = {name for name, fn in CALLABLES.items() if re.search(r"Pipe\b", str(fn.__annotations__["return"]))}
    assert operations == set(CASES)


def test_every_public_function_and_method_has_an_example_that_runs():
    # The examples are run as doctests, so here it is enough that one calls the operation and is not skipped.
    def shows_itself(name, fn):
        examples = doctest.DocTestParser().get_examples(fn.__doc__ or "")
        return any(f"{name}(" in each.source and not each.options.get(doctest.SKIP) for each in examples)

    assert [name for name, fn in CALLABLES.items() if not shows_itself(name, fn)] == []


@pytest.mark.parametrize("name", CASES)
def test_the_operation_keeps_the_promises(name, tmp_path, monkeypatch):
    check(name, 0, tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_operation_keeps_them_on_workers(name, tmp_path, monkeypatch):
    check(name, 2, tmp_path, monkeypatch)
