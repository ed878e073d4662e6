from itertools import product

import pytest

import feedline as fl
from feedline.loader import items_left


@pytest.mark.filterwarnings("ignore:uneven")
@pytest.mark.parametrize("uneven", ["drop", "pad"])
def test_a_resumed_loader_knows_how_many_items_are_left_on_any_world_size(uneven):
    pipe = fl.items(range(11))
    for lanes, world_size, cut in product((1, 4), (1, 2, 5), (0, 1, 2, 7)):
        saved = fl.Loader(pipe, lanes=lanes, uneven=uneven)
        saved.advance(cut)
        resumed = fl.Loader(pipe, rank=world_size - 1, world_size=world_size, uneven=uneven)
        resumed.load_state_dict(saved.state_dict())
        assert items_left(resumed) == len(list(resumed)), (lanes, world_size, cut)


@pytest.mark.parametrize("lanes", [1, 2])
def test_it_knows_after_a_change_of_the_batch_size_too(lanes):
    saved, resumed = (fl.Loader(fl.items(range(46)).batch(size), lanes=lanes) for size in (2, 5))
    saved.advance(10)
    resumed.load_state_dict(saved.state_dict(), allow_changes=True)
    assert items_left(resumed) == len(list(resumed)) == 6
