"""The part of `triton.language` that the traced code calls, over blocks."""

import builtins
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from headway.tracing.blocks import Block, data_of, pointer_type


def _elementwise(function: Any) -> Any:
    return staticmethod(lambda *args: Block(function(*map(data_of, args))))


def _reduction(function: Any) -> Any:
    return staticmethod(lambda x, axis=None, keep_dims=False: Block(function(x.data, axis, keepdim=keep_dims)))


def _skipping(function: Any, neutral: float) -> Any:
    """As on a GPU, an extreme is NaN only if all its values are."""

    def reduce(x: Tensor, axis: int | None, keepdim: bool) -> Any:
        if not x.is_floating_point():
            return function(x, axis, keepdim=keepdim)
        extreme = function(x.masked_fill(x.isnan(), neutral), axis, keepdim=keepdim)
        return extreme.masked_fill(x.isnan().all(axis, keepdim=keepdim), torch.nan)

    return reduce


class Language:
    """Arithmetic alone: `Machine` adds memory and a place in the grid. Hints to the compiler change no value."""

    exp, exp2, log, log2, floor = map(_elementwise, (torch.exp, torch.exp2, torch.log, torch.log2, torch.floor))
    abs, rsqrt, minimum, maximum = map(_elementwise, (torch.abs, torch.rsqrt, torch.fmin, torch.fmax))
    sqrt, sin, cos, erf, ceil = map(_elementwise, (torch.sqrt, torch.sin, torch.cos, torch.erf, torch.ceil))
    div_rn = _elementwise(torch.div)
    sum, max, min = map(_reduction, (torch.sum, _skipping(torch.amax, -torch.inf), _skipping(torch.amin, torch.inf)))
    fma = _elementwise(lambda a, b, c: a * b + c)
    static_range = builtins.range

    def __getattr__(self, name: str) -> Any:
        if isinstance(dtype := getattr(tl, name, None), tl.dtype):
            return dtype
        raise AttributeError(f"tl.{name} is not among the functions of headway.tracing.language")

    def range(self, *bounds: Any, **hints: Any) -> Iterator[Block]:
        return map(Block, builtins.range(*bounds))

    def multiple_of(self, x: Block, hint: Any) -> Block:
        return x

    def arange(self, start: int, end: int) -> Block:
        return Block(torch.arange(start, end))

    def full(self, shape: list[int], value: float, dtype: Any) -> Block:
        return Block(torch.full(shape, value)).to(dtype)

    def zeros(self, shape: list[int], dtype: Any) -> Block:
        return self.full(shape, 0, dtype)

    def cast(self, x: Any, dtype: Any) -> Block:
        return Block(x).to(dtype)

    def cdiv(self, a: Any, b: Any) -> Any:
        return (a + b - 1) // b

    def where(self, condition: Any, a: Any, b: Any) -> Block:
        return Block(torch.where(data_of(condition), data_of(a), data_of(b)), pointer_type(a, b))

    def split(self, x: Block) -> tuple[Block, Block]:
        return x[..., 0], x[..., 1]

    def join(self, a: Block, b: Block) -> Block:
        return Block(torch.stack([a.data, b.data], -1), a.dtype)

    def gather(self, x: Block, indices: Block, axis: int) -> Block:
        return Block(x.data.gather(axis, indices.data))

    def cumsum(self, x: Block, axis: int) -> Block:
        return Block(x.data.cumsum(axis))

    def dot(self, a: Block, b: Block, acc: Any = None, **hints: Any) -> Block:
        return Block(a.data @ b.data + (0 if acc is None else acc.data))

    def reduce(self, blocks: tuple[Block, ...], axis: int, combine: Callable[..., Any]) -> tuple[Block, ...]:
        while blocks[0].shape[axis] > 1:
            halves = zip(*(x.data.chunk(2, axis) for x in blocks), strict=True)
            blocks = combine(*(Block(x) for half in halves for x in half))
        return tuple(Block(x.data.squeeze(axis)) for x in blocks)
