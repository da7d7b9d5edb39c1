"""Sizes that may be symbols, as they are while a call is traced."""

from typing import Any

import torch


def surely(condition: Any) -> bool:
    """`condition`, or False where it rests on a traced size that depends on data. The operator checks that one."""
    if type(condition) is not torch.SymBool and not torch.compiler.is_compiling():
        return bool(condition)  # NumPy's integers compare to bools of their own
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # which takes a second, unless tracing has begun

    return guard_or_false(condition)


def smaller(a: Any, b: Any) -> Any:
    """Of two sizes that may be traced, with no guard. Dynamo makes `min` symbolic, and in torch 2.11 needs it."""
    return min(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_min(a, b)
