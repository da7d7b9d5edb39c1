"""One form for a paged call, and the checks that it must pass first."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
INTS = (torch.int32, torch.int64)


class Inputs(NamedTuple):
    """Something for each of a call's tensors, named as its argument is: the tensor, or its `Meta`, or None."""

    q: Any
    k_cache: Any
    v_cache: Any
    kv_lengths: Any
    block_table: Any = None
    q_offset: Any = None
    q_lengths: Any = None
    alibi_slopes: Any = None
    sinks: Any = None
    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None


class Meta(NamedTuple):
    """A tensor but for its address. `aligned` says that this is a multiple of 16 bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    aligned: bool

    @property
    def steps(self) -> tuple[int, ...]:
        """The strides, but 0 for an axis of one element: it then broadcasts, and cannot count against alignment."""
        return tuple(stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def rows_aligned(self) -> bool:
        return self.aligned and all(step * self.dtype.itemsize % 16 == 0 for step in self.steps[:-1])

    @property
    def in_vectors(self) -> bool:
        """Whether every row can be read 16 bytes at a time."""
        return self.rows_aligned and self.strides[-1] == 1 and self.shape[-1] * self.dtype.itemsize % 16 == 0


class Options(NamedTuple):
    """A call's Python values. A causal mask is a window whose `right` is 0."""

    layout: str = "bshd"
    left: int | None = None
    right: int | None = 0
    offset: int | None = None
    scale: float | None = None
    softcap: float | None = None
    out_dtype: torch.dtype | None = None
    backend: str | None = None


class Problem(NamedTuple):
    """All that a plan depends on. No sequence can hold more than `capacity` keys."""

    batch: int
    queries: int
    heads: int
    kv_heads: int
    dim: int
    v_dim: int
    pages: int
    page_size: int
    capacity: int
    inputs: Inputs
    options: Options

    @property
    def device(self) -> torch.device:
        return self.inputs.q.device  # type: ignore[no-any-return]

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def scale(self) -> float:
        return float(self.dim**-0.5) if self.options.scale is None else self.options.scale

    @property
    def out_shape(self) -> tuple[int, ...]:
        return *self.inputs.q.shape[:3], self.v_dim

    @property
    def out_dtype(self) -> torch.dtype:
        dtype = self.inputs.q.dtype
        return self.options.out_dtype or (torch.bfloat16 if dtype in FP8 else dtype)

    @property
    def lse_shape(self) -> tuple[int, ...]:
        return self.batch, self.heads, self.queries

    @property
    def lse_dtype(self) -> torch.dtype:
        return torch.float64 if self.inputs.q.dtype == torch.float64 else torch.float32


def as_bshd(values: tuple[int, ...], layout: str) -> tuple[int, ...]:
    return tuple(values) if layout == "bshd" else (values[0], values[2], values[1], values[3])


def check_types(tensors: Inputs) -> None:
    for i, x in enumerate(tensors):
        if not isinstance(x, Tensor) and (i < 4 or x is not None):
            raise TypeError(f"{Inputs._fields[i]} must be a tensor{' or None' * (i >= 4)}, got {type(x).__name__}")


def _check(name: str, x: Meta | None, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> None:
    if x is None:
        return
    if x.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dict.fromkeys(dtypes)))}, got {x.dtype}")
    if shapes and not any(len(x.shape) == len(shape) and tuple(x.shape) == shape for shape in shapes):
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, got {tuple(x.shape)}")


def _check_dtypes(inputs: Inputs) -> None:
    q, cache = inputs.q.dtype, inputs.k_cache.dtype
    _check("q", inputs.q, FLOATS + FP8)
    _check("k_cache", inputs.k_cache, (FLOATS[:2] if q in FP8 else (q,)) + FP8)
    _check("v_cache", inputs.v_cache, (cache,))


def _check_descale(name: str, x: Meta | None, of: str, dtype: torch.dtype, target: tuple[int, int]) -> None:
    if x is None:
        return
    if dtype not in FP8:
        raise ValueError(f"{name} is for fp8 values, but {of} is {dtype}")
    _check(name, x, (torch.float32,))
    if len(x.shape) > 2 or any(n != 1 and n != full for n, full in zip(x.shape[::-1], target[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to [B, Hkv], which is {target}, got shape {tuple(x.shape)}")


def _capacity(table: Meta | None, batch: int, pages: int, page_size: int) -> int:
    if table is None:
        if pages < batch:
            raise ValueError(f"without a block_table, q's {batch} sequences need as many pages in k_cache, got {pages}")
        return page_size
    _check("block_table", table, INTS)
    if len(table.shape) != 2:
        raise ValueError(f"block_table must have 2 axes, [B, max_pages], got shape {tuple(table.shape)}")
    if table.shape[0] != batch:
        raise ValueError(f"q has {batch} sequences, but block_table has {table.shape[0]} rows")
    return table.shape[1] * page_size


def describe(inputs: Inputs, options: Options) -> Problem:
    """The checked problem, from each tensor's `Meta`. Sizes may be symbolic."""
    layout, device = options.layout, inputs.q.device
    for name, x in zip(Inputs._fields, inputs, strict=True):
        if x is not None and x.device != device:
            raise ValueError(f"{name} is on {x.device}, but q is on {device}")
    for name, x in zip(Inputs._fields[:3], inputs, strict=False):
        if len(x.shape) != 4:
            axes = ["B", "Lq", "H", "D"] if name == "q" else ["pages", "page_size", "Hkv", "D"]
            axes[1:3] = axes[1:3] if layout == "bshd" else axes[2:0:-1]
            raise ValueError(f"{name} must have 4 axes, [{', '.join(axes)}], got shape {tuple(x.shape)}")
    _check_dtypes(inputs)
    if options.out_dtype not in (None, *FLOATS):
        raise TypeError(f"out_dtype must be float16, bfloat16, float32, float64 or None, got {options.out_dtype}")
    batch, queries, heads, dim = as_bshd(inputs.q.shape, layout)
    pages, page_size, kv_heads, k_dim = as_bshd(inputs.k_cache.shape, layout)
    v_dim = inputs.v_cache.shape[3]
    if k_dim != dim:
        raise ValueError(f"k_cache has head size {k_dim}, but q has {dim}")
    _check("v_cache", inputs.v_cache, FLOATS + FP8, (*inputs.k_cache.shape[:3], v_dim))
    if kv_heads == 0 or heads % kv_heads != 0:
        raise ValueError(f"q's {heads} heads must be a multiple of the {kv_heads} heads of k_cache and v_cache")
    for name, size in (("q and k_cache", dim), ("v_cache", v_dim)):
        if not 1 <= size <= 512:
            raise ValueError(f"{name} must have a head size from 1 to 512, got {size}")
    capacity = _capacity(inputs.block_table, batch, pages, page_size)
    for name in ("kv_lengths", "q_lengths", "q_offset"):
        _check(name, getattr(inputs, name), INTS, (batch,))
    logits = FLOATS[:3] if inputs.q.dtype in FP8 else (torch.float32, inputs.q.dtype)
    _check("alibi_slopes", inputs.alibi_slopes, logits, (heads,), (batch, heads))
    _check("sinks", inputs.sinks, logits, (heads,))
    for of, x, descale in zip(Inputs._fields, inputs[:3], inputs[-3:], strict=False):
        _check_descale(f"{of[0]}_descale", descale, of, x.dtype, (batch, kv_heads))
    return Problem(batch, queries, heads, kv_heads, dim, v_dim, pages, page_size, capacity, inputs, options)
