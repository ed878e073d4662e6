import pytest

import feedline as fl
from feedline.extend import Cursor, Unary, attach
from feedline.testing import check_pipe


class EveryOther(Unary):
    name = "every_other"

    def open(self, ctx, mark):
        stream = ctx.open(self.source, mark)
        return Cursor((item for _, item in zip(stream.items, stream.items, strict=False)), stream.position)


def test_a_stage_may_use_its_inputs_position_as_its_mark_whatever_it_drops():
    assert check_pipe(attach(fl.items(range(9)).threadpool_map(abs), EveryOther), workers=0) == [1, 3, 5, 7]


def test_a_stage_with_no_name_is_refused():
    with pytest.raises(TypeError, match="needs a name"):
        attach(fl.items([]), type("Nameless", (Unary,), {}))
