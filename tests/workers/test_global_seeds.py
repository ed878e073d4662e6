import random

import numpy as np
import torch

from feedline.workers.global_seeds import DrawDetector, preserved_globals, seed_globals
from tests.workers.probes import output_of

KEY = 0x0123_4567_89AB_CDEF


def draws():
    return random.getrandbits(16), int(np.random.randint(1 << 16)), int(torch.randint(1 << 16, ()))


def draws_for(key):
    with preserved_globals():
        seed_globals(key)
        return draws()


def test_a_key_gives_fixed_draws():
    assert draws_for(KEY) == (58765, 62592, 31551)


def test_both_halves_of_the_key_matter_to_every_generator():
    for other in (KEY ^ 1, KEY ^ 1 << 63):
        assert all(a != b for a, b in zip(draws_for(KEY), draws_for(other), strict=True))


def test_the_callers_generators_go_on_as_if_nothing_had_happened():
    with preserved_globals():
        expected = draws()
    draws_for(KEY)
    assert draws() == expected


def test_libraries_first_imported_after_seeding_draw_the_same():
    assert output_of(f"""
        from feedline.workers.global_seeds import seed_globals
        seed_globals({KEY})
        import random
        first = random.getrandbits(16)
        import numpy, torch
        print((first, int(numpy.random.randint(1 << 16)), int(torch.randint(1 << 16, ()))))
    """) == [str(draws_for(KEY))]


def test_the_detector_names_only_the_generators_that_were_used():
    detector = DrawDetector()
    np.random.default_rng(0).random()
    assert detector.drawn() == []
    random.random(), torch.rand(1)
    assert detector.drawn() == ["random", "torch"]
    np.random.rand()
    assert detector.drawn() == ["random", "numpy.random", "torch"]
