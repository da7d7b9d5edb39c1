"""Triton's values, held in CPU tensors."""

import operator
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

FLOATS = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float8_e5m2: tl.float8e5,
    torch.float8_e4m3fn: tl.float8e4nv,
}
_ROUNDED_AS = {ours.name: theirs for theirs, ours in FLOATS.items()}


def data_of(x: Any) -> Tensor:
    """A block, tensor or number as bool, int64 or float32."""
    if isinstance(x, Block):
        return x.data
    data = torch.as_tensor(x)
    return data if data.dtype == torch.bool else data.float() if data.is_floating_point() else data.long()


def pointer_type(*values: Any) -> Any:
    """The type of the pointer among them, if there is one."""
    return next((x.dtype for x in values if isinstance(x, Block) and x.dtype.is_ptr()), None)


def spread(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For so many steps of each program: each step's program, and its number there."""
    program = torch.repeat_interleave(counts)
    return program, torch.arange(len(program)) - (counts.cumsum(0) - counts)[program]


def _operators(function: Callable[[Tensor, Tensor], Tensor], moves_pointers: bool = False) -> tuple[Any, Any]:
    def apply(a: Any, b: Any) -> "Block":
        result = Block(function(data_of(a), data_of(b)), pointer_type(a, b) if moves_pointers else None)
        wraps = result.dtype == tl.int64 and any(isinstance(x, Block) and x.dtype == tl.uint32 for x in (a, b))
        return result.to(tl.uint32) if wraps else result

    return apply, lambda a, b: apply(b, a)


class Block:
    """Unlike a tensor it never changes in place, and it divides integers as C does. A pointer counts elements."""

    __slots__ = ("data", "dtype")

    def __init__(self, data: Any, dtype: Any = None) -> None:
        self.data = data_of(data)
        self.dtype = dtype or {torch.bool: tl.int1, torch.int64: tl.int64, torch.float32: tl.float32}[self.data.dtype]

    __add__, __radd__ = _operators(operator.add, moves_pointers=True)
    __sub__, __rsub__ = _operators(operator.sub, moves_pointers=True)
    __mul__, __rmul__ = _operators(operator.mul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(lambda a, b: torch.div(a, b, rounding_mode="trunc"))
    __mod__, __rmod__ = _operators(torch.fmod)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__, __ne__ = _operators(operator.eq)[0], _operators(operator.ne)[0]

    def __neg__(self) -> "Block":
        return Block(-self.data)

    def __invert__(self) -> "Block":
        return Block(~self.data)

    def __bool__(self) -> bool:
        return bool(self.data)

    def __index__(self) -> int:
        return int(self.data)

    def __getitem__(self, index: Any) -> "Block":
        return Block(self.data[index], self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.data.shape)

    @property
    def T(self) -> "Block":
        return Block(self.data.T, self.dtype)

    def permute(self, *order: int) -> "Block":
        return Block(self.data.permute(order), self.dtype)

    def reshape(self, *shape: Any) -> "Block":
        return Block(self.data.reshape(*shape), self.dtype)

    def to(self, dtype: Any, bitcast: bool = False) -> "Block":
        """Floats round as they would on a GPU. Integers keep 64 bits, since only hashes, which are uint32, overflow."""
        if bitcast and dtype.primitive_bitwidth == 32:
            return Block(self.data.view(torch.int32) if dtype == tl.int32 else self.data.int().view(torch.float32))
        if bitcast and self.dtype.is_floating() and dtype.is_int():
            return Block(self.data.to(_ROUNDED_AS[self.dtype.name]).view(getattr(torch, dtype.name)).long(), dtype)
        if bitcast:  # from an integer to a float of 8 or 16 bits
            bits = self.data.to(torch.uint8 if dtype.primitive_bitwidth == 8 else torch.int16)
            return Block(bits.view(_ROUNDED_AS[dtype.name]), dtype)
        if dtype.is_floating():
            return Block(self.data.to(_ROUNDED_AS[dtype.name]), dtype)
        unsigned = {tl.uint32: 2**32 - 1, tl.uint64: 2**63 - 1}  # enough that a negative number is huge
        return Block(self.data.long() & unsigned.get(dtype, -1) if dtype.is_int() else self.data.long(), dtype)
