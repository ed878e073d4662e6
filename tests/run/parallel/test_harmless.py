import operator
import os
import random

import pytest

import feedline as fl
from feedline.run.parallel.harmless import harmless

TABLE = {}


def in_place(item):
    item += [1]
    return item


def stores(item):
    item["seen"] = True


def loops(item):
    while item:
        item = item - 1


@pytest.mark.parametrize(
    "fn",
    [
        *(abs, operator.itemgetter(0), str.upper, lambda x: x, lambda x: (x + 1, -x)),
        *(lambda s: {"n": len(s["a"][:3]) > 1 or 2}, lambda s: len(s.get("text").split()), lambda a: a.shape),
    ],
)
def test_a_function_that_only_computes_from_its_item_is_harmless(fn):
    assert harmless(fn)


@pytest.mark.parametrize(
    "fn",
    [
        *(in_place, stores, loops, os._exit, print, dict.clear, lambda x: x.pop(), lambda x: x.get(1)()),
        *(lambda x: x(), lambda x: len(x()), lambda x: x.load(), lambda x: x.pixels, lambda x: x @ x),
        *(lambda x: TABLE[x], lambda x, table=TABLE: table[x], lambda x: random.random()),
    ],
)
def test_a_function_that_could_reach_further_is_not(fn):
    assert not harmless(fn)


@pytest.mark.parametrize("batched", [False, True])
def test_a_harmless_function_that_leaves_the_workers_gives_the_same_items_states_and_error(batched):
    pipe = fl.items(range(120_000)).map(lambda n: n + 1 // (n != 119_000))
    pipe = pipe.batch(50) if batched else pipe.filter(lambda n: n % 3)
    found, expected, errors = [], [], []
    for items, workers in ((found, 1), (expected, 0)):
        with fl.Loader(pipe, workers=workers) as loader, pytest.raises(ZeroDivisionError) as caught:
            items.extend(loader)
        errors.append((caught.value.__notes__, caught.value.__cause__, loader.state_dict()["position"]["count"]))
    assert found == expected and errors[0] == errors[1]
