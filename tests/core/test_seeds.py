"""A seed's order is part of every checkpoint. None of these values may ever change."""

import random

import numpy as np

import feedline as fl
from feedline.core import seeds


def test_draws_are_the_published_splitmix64_sequence():
    expected = [6457827717110365317, 3203168211198807973]
    assert [seeds.draw(1234567, position) for position in range(2)] == expected
    assert seeds.draws(1234567, np.arange(2)).tolist() == expected


def test_keys_are_pinned():
    assert seeds.key(0, "shuffle#0", (0,), (0, 1)) == 5121935143325317970


def test_the_orders_of_whole_shuffles_are_pinned():
    assert list(fl.items(range(10)).shuffle()) == [6, 9, 4, 8, 0, 3, 5, 7, 1, 2]
    assert list(fl.items(range(10**9)).shuffle().header(3)) == [411029509, 127033177, 277146483]


def test_the_orders_of_sliding_shuffles_are_pinned():
    assert list(fl.items(range(14)).shuffle(4)) == [0, 4, 3, 6, 5, 8, 9, 7, 11, 1, 10, 12, 13, 2]
    assert list(fl.Loader(fl.items(range(12)).shuffle(3), seed=5, lanes=2)) == [2, 1, 0, 3, 8, 5, 10, 11, 6, 9, 4, 7]


def test_the_bits_that_an_item_gets_are_pinned():
    assert list(fl.items(range(3)).random_map(lambda _, rng: rng.bit_generator.random_raw() % 1000)) == [672, 901, 155]
    seeded = fl.items(range(2)).map(lambda _: (random.getrandbits(16), np.random.randint(2**16)), seed_globals=True)
    assert list(seeded) == [(16502, 33125), (7616, 34311)]
