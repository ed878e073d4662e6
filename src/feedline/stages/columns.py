"""`input_col` and `output_col`: a function over some fields of a tuple, list or dict."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Column: TypeAlias = Hashable | Sequence[Hashable] | None


@dataclass(frozen=True)
class Columns:
    inputs: tuple[Any, ...]
    output: Any = None
    writes: bool = True
    """Whether the result goes back into the item, as for `map`, or stands alone, as for `filter`."""

    def read(self, item: Any) -> list[Any]:
        try:
            return [item[column] for column in self.inputs]
        except (LookupError, TypeError) as error:
            has = f"the keys {list(item)}" if isinstance(item, Mapping) else f"the type {type(item).__name__}"
            error.add_note(f"input_col asks for {list(self.inputs)}, and the item has {has}.")
            raise

    def write(self, item: Any, result: Any) -> Any:
        """A copy of `item` with the result in it. The item itself may be shared, so it is left alone."""
        if not self.writes:
            return result
        by_name = isinstance(item, Mapping)
        if not by_name and not isinstance(item, list | tuple):
            raise TypeError(f"input_col works on tuples, lists and dicts, not on {type(item).__name__}.")
        fields: Any = dict(item) if by_name else list(item)
        if self.output is None:
            first, *others = self.inputs if by_name else [column % len(item) for column in self.inputs]
            fields[first] = result
            spent = set(others) - {first}
            for column in spent if by_name else sorted(spent, reverse=True):
                del fields[column]
        elif self.output == -1 and not by_name:
            fields.append(result)
        else:
            fields[self.output] = result
        if not isinstance(item, tuple):
            return fields
        return item._make(fields) if hasattr(item, "_make") and len(fields) == len(item) else tuple(fields)


@dataclass(frozen=True)
class OverColumns:
    fn: Callable[..., Any]
    columns: Columns

    def __call__(self, item: Any, *extra: Any) -> Any:
        return self.columns.write(item, self.fn(*self.columns.read(item), *extra))


def columns(input_col: Column, output_col: Column = None, *, writes: bool = True) -> Columns | None:
    """Check the two arguments."""
    if input_col is None:
        if output_col is not None:
            raise ValueError("output_col needs input_col.\nName the fields that the function takes.")
        return None
    inputs = tuple(input_col) if isinstance(input_col, list | tuple) else (input_col,)
    if not inputs:
        raise ValueError("input_col is empty.\nName at least one field, or pass None for the whole item.")
    if isinstance(output_col, list | tuple):
        if len(output_col) != 1:
            raise ValueError(f"output_col takes one field, not {output_col!r}.")
        (output_col,) = output_col
    return Columns(inputs, output_col, writes)
