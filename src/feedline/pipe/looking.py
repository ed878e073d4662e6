"""Looking at a plan without running it."""

from __future__ import annotations

from feedline.pipe.base import PipeBase, T_co
from feedline.run.compile import Compiled, compile_plan, name_nodes
from feedline.run.lanes import ALONE


class Looking(PipeBase[T_co]):
    def explain(self) -> str:
        """Print each stage with the line that made it, its length, its buffer, where it runs and how it resumes.

        It returns the text too. `Loader.explain` adds the workers and the lanes.

        >>> pipe = fl.items(range(100)).filter(bool).shuffle(buffer_size=10)
        >>> text = pipe.explain()  # doctest: +ELLIPSIS +NORMALIZE_WHITESPACE
        #  stage                    made at...   length  buffer  runs on  resumes
        1  items(range)             ...             100          caller   by index
        2  filter(bool)             ...         unknown          caller   by position
        3  shuffle(buffer_size=10)  ...         unknown  10      caller   refills its buffer
        <BLANKLINE>
        One lane: the data is not split.
        A resume goes straight to its position, and reads again only what the buffers held.
        """
        from feedline.insight.explain import explain

        return explain(compile_plan(self._stage, ALONE))

    def _repr_html_(self) -> str:
        from feedline.insight.plan.graph import draw

        try:
            return draw(compile_plan(self._stage, ALONE))
        except ValueError:
            # A plan that cannot run yet, such as one inside an open cache block, can still be drawn.
            named = name_nodes(self._stage)
            return draw(Compiled(named, named, ALONE))
