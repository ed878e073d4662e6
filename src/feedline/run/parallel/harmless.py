"""Functions that can be seen to be safe in the trainer's own process.

A map that is cheaper than pickling its item only gets slower on workers. But workers also shield the trainer from a
function that crashes, draws random numbers or changes what it can reach. So a function may come back to the trainer
only if its bytecode shows that it does none of this, as for `lambda record: record["text"]`.
"""

from __future__ import annotations

import builtins
import dis
import operator
from types import FunctionType, MethodDescriptorType

_BUILTINS = (abs, bool, bytes, dict, float, hex, int, len, list, max, min, repr, round, str, sum, tuple)
_ATTRIBUTES = frozenset(
    {"get", "keys", "values", "items", "encode", "decode", "shape", "size", "astype", "tolist", "count"}
    | {"lower", "upper", "strip", "lstrip", "rstrip", "split", "replace", "join", "startswith", "endswith"}
)
"""Those of dicts, text and arrays that leave them as they are."""
_INSTRUCTIONS = (
    *("LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "BUILD_", "BINARY_", "UNARY_", "UNPACK_SEQUENCE"),
    *("COMPARE_OP", "IS_OP", "CONTAINS_OP", "TO_BOOL", "JUMP_FORWARD", "JUMP_IF", "POP_JUMP_FORWARD", "POP_JUMP_IF"),
    *("RESUME", "RETURN_VALUE", "RETURN_CONST", "POP_TOP", "PUSH_NULL", "PRECALL", "SWAP", "COPY", "NOP", "NOT_"),
)
"""The starts of the names of instructions that only compute from the item and constants."""


def harmless(fn: object) -> bool:
    if any(fn is known for known in _BUILTINS) or type(fn) is operator.itemgetter:
        return True
    if type(fn) is MethodDescriptorType:
        return fn.__objclass__ in (str, bytes, dict) and fn.__name__ in _ATTRIBUTES
    if type(fn) is not FunctionType or fn.__defaults__ or fn.__kwdefaults__:
        return False
    calls = 0
    for instruction in dis.get_instructions(fn):
        name, argument = instruction.opname, instruction.argval
        if name == "LOAD_GLOBAL":
            if not any(fn.__globals__.get(argument, vars(builtins).get(argument)) is known for known in _BUILTINS):
                return False
            calls -= 1
        elif name in ("LOAD_METHOD", "LOAD_ATTR") and argument in _ATTRIBUTES:
            calls -= argument not in ("shape", "size")
        elif name == "CALL":
            calls += 1
        elif not name.startswith(_INSTRUCTIONS):
            return False
        elif name == "BINARY_OP" and (instruction.argrepr.endswith("=") or instruction.argrepr in ("@", "**")):
            return False  # It changes its item in place, or may be slow.
    # With a call too many, the item itself is being called.
    return calls <= 0
