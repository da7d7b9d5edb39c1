"""Check a call's arguments, and describe them without their memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headway.call.arguments import INTS
from headway.decode.latent.formats import BLOCK, FLOATS, FP4_DTYPES, SCALE_DTYPES


class View(NamedTuple):
    """A tensor but for its address, of which only the alignment (up to 16 bytes) is kept."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    alignment: int


def view_of(x: Tensor | None) -> View | None:
    return None if x is None else View(x.shape, x.stride(), x.dtype, x.device, math.gcd(x.data_ptr(), 16))


class Part(NamedTuple):
    """Rows of values, `offset` elements into the tensor called `name`. `strides` are those of the leading axes."""

    name: str
    dtype: torch.dtype
    alignment: int
    offset: int
    strides: tuple[int, ...]
    unit_stride: bool

    @classmethod
    def of(cls, name: str, view: View, offset: int = 0) -> "Part":
        # The stride of an axis of one element is arbitrary, and must not count against alignment.
        strides = tuple(stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True))
        return cls(name, view.dtype, view.alignment, offset, strides[:-1], strides[-1] == 1 or view.shape[-1] <= 1)

    @property
    def aligned(self) -> bool:
        """Whether every row can be read 16 bytes at a time."""
        steps = (self.offset, *self.strides)
        return self.unit_stride and self.alignment == 16 and all(n * self.dtype.itemsize % 16 == 0 for n in steps)


@dataclass(frozen=True)
class Storage:
    """A cache: `format` is "plain", "fp8" or "mxfp4", and `widths` count the values in each of its one or two tensors.

    A packed cache has pages of one token. `scales` is mxfp4's, by page and row.
    """

    format: str
    views: tuple[View, ...]
    widths: tuple[int, ...]
    pages: int
    page_size: int
    scales: Part | None

    @property
    def packed(self) -> bool:
        return len(self.views[0].shape) == 2

    def parts(self, split: int) -> tuple[Part, Part]:
        """A token's first `split` values, and the rest."""
        return _split("cache", self.views, split // 2 if self.format == "mxfp4" else split)


@dataclass(frozen=True)
class Problem:
    """`addressing` is "table", "packed" or "contiguous". No sequence can hold more than `capacity` keys."""

    device: torch.device
    dtype: torch.dtype
    batch: int
    queries: int
    heads: int
    latent: int
    rope: int
    q: tuple[Part, Part]
    storage: Storage
    addressing: str
    capacity: int
    lengths: View
    places: View | None
    scale: float
    causal: bool
    batch_invariant: bool

    @property
    def rows(self) -> int:
        return self.queries * self.heads

    @property
    def q_in_rows(self) -> bool:
        """Whether a sequence's queries and heads form one axis of aligned rows, as the kernels read them."""
        one_axis = min(self.queries, self.heads) == 1
        return all(part.aligned and (one_axis or part.strides[1] == self.heads * part.strides[2]) for part in self.q)


def _split(name: str, views: tuple[View, ...], at: int) -> tuple[Part, Part]:
    rest = Part.of(f"{name}_rope", views[1]) if len(views) == 2 else Part.of(name, views[0], at)
    return Part.of(name, views[0]), rest


def check_pair(name: str, views: tuple[View, ...]) -> None:
    first, last = views[0], views[-1]
    if first.shape[:-1] != last.shape[:-1] or first.dtype != last.dtype:
        raise ValueError(
            f"the latent and rotary parts of {name} must agree in dtype and in all but their last axis, got "
            f"{first.dtype} {tuple(first.shape)} and {last.dtype} {tuple(last.shape)}"
        )


def check_devices(**arguments: tuple[View | None, ...]) -> None:
    (first, device), *others = [(name, view.device) for name, views in arguments.items() for view in views if view]
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other}, but {first} is on {device}")


def check_indices(name: str, view: View, count: int, of: str) -> None:
    if view.dtype not in INTS:
        raise TypeError(f"{name} must be int32 or int64, got {view.dtype}")
    if view.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), one entry for each {of}, got {tuple(view.shape)}")


def check_fp8_scale(name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if dtype != torch.float32:
        raise TypeError(f"{name} of an fp8 cache must be float32, got {dtype}")
    if math.prod(shape) != 1:
        raise ValueError(f"{name} of an fp8 cache must hold one value, got shape {tuple(shape)}")


def view_as_fp8(name: str) -> str:
    """Advice for an error. Servers such as vLLM keep an fp8 cache as bytes."""
    return f"if it holds fp8, pass {name}.view(torch.float8_e4m3fn)"


def check_block_scales(
    name: str, dtype: torch.dtype, shape: tuple[int, ...], leading: tuple[int, ...], blocks: int
) -> None:
    """mxfp4's scales have the cache's `leading` axes, or one row for each token. Any axis may be padded."""
    if dtype not in SCALE_DTYPES:
        raise TypeError(f"{name} of an mxfp4 cache must be uint8 or float8_e8m0fnu, got {dtype}")
    needed = (math.prod(leading), blocks) if len(shape) == 2 else (*leading, blocks)
    if len(shape) != len(needed):
        raise ValueError(f"{name} has shape {tuple(shape)}, but its cache needs {needed}")
    if any(have < need for have, need in zip(shape, needed, strict=True)):
        raise ValueError(f"{name} of shape {tuple(shape)} is too small for its cache, which needs {needed}")


def _block_scales(scale: View, leading: tuple[int, ...], blocks: int) -> Part:
    check_block_scales("cache_scale", scale.dtype, scale.shape, leading, blocks)
    part = Part.of("cache_scale", scale)
    if len(scale.shape) == len(leading) == 2:
        return part._replace(strides=(leading[1] * scale.strides[0], scale.strides[0]))
    return part


def describe_storage(cache: tuple[View, ...], scale: View | None, name: str, width: int) -> Storage:
    """The argument called `name` has `width` values to a token, and so must the cache."""
    check_pair("cache", cache)
    dtype, leading = cache[0].dtype, tuple(cache[0].shape[:-1])
    if len(leading) not in (1, 2):
        raise ValueError(f"cache must be [pages, page_size, width] or [tokens, width], got {tuple(cache[0].shape)}")
    format = "mxfp4" if dtype in FP4_DTYPES else "fp8" if dtype == torch.float8_e4m3fn else "plain"
    widths = tuple(view.shape[-1] * (2 if format == "mxfp4" else 1) for view in cache)
    if format == "plain" and dtype not in FLOATS:
        raise TypeError(f"cache must be of a float dtype, float8_e4m3fn (fp8) or uint8 (mxfp4), got {dtype}")
    if dtype == torch.uint8 and sum(widths) == 2 * width:
        raise TypeError(f"cache is uint8, with a byte for each of the {width} values of {name}: {view_as_fp8('cache')}")
    if sum(widths) != width:
        holds = f", which is {sum(widths)} values in mxfp4" if format == "mxfp4" else ""
        raise ValueError(f"cache has width {sum(v.shape[-1] for v in cache)}{holds}, but {name} has width {width}")
    scales = None
    if format == "plain":
        if scale is not None:
            raise ValueError(f"cache_scale was given, but a {dtype} cache is not quantised")
    elif scale is None:
        raise ValueError(f"cache_scale is required: a {dtype} cache is in the {format} format")
    elif format == "fp8":
        check_fp8_scale("cache_scale", scale.dtype, scale.shape)
    elif any(part % BLOCK for part in widths):
        raise ValueError(f"the width of an mxfp4 cache must be a multiple of 16 bytes, got {cache[-1].shape[-1]}")
    else:
        scales = _block_scales(scale, leading, width // BLOCK)
    return Storage(format, cache, widths, leading[0], math.prod(leading[1:]), scales)


def _addressing(storage: Storage, batch: int, table: View | None, starts: View | None) -> tuple[str, int]:
    if storage.packed:
        if table is not None or starts is None:
            raise ValueError(
                "a packed cache [tokens, width] takes kv_starts and no block_table; for pages of one token, "
                "pass it as [tokens, 1, width]"
            )
        check_indices("kv_starts", starts, batch, "sequence of q")
        return "packed", storage.pages
    if starts is not None:
        raise ValueError(f"kv_starts is for a packed cache [tokens, width], got {tuple(storage.views[0].shape)}")
    if table is None:
        if storage.pages < batch:
            raise ValueError(f"without a block_table, q's {batch} sequences need as many pages, got {storage.pages}")
        return "contiguous", storage.page_size
    if table.dtype != torch.int32:
        raise TypeError(f"block_table must be int32, got {table.dtype}")
    if len(table.shape) != 2:
        raise ValueError(f"block_table must be [batch, max_pages], got {tuple(table.shape)}")
    if table.shape[0] != batch:
        raise ValueError(f"q has {batch} sequences, but block_table has {table.shape[0]} rows")
    return "table", table.shape[1] * storage.page_size


def describe(
    q: tuple[View, ...],
    cache: tuple[View, ...],
    lengths: View,
    table: View | None,
    starts: View | None,
    cache_scale: View | None,
    scale: float,
    v_dim: int,
    causal: bool,
    batch_invariant: bool,
) -> Problem:
    check_devices(
        q=q, cache=cache, kv_lengths=(lengths,), block_table=(table,), kv_starts=(starts,), cache_scale=(cache_scale,)
    )
    check_pair("q", q)
    if len(q[0].shape) != 4:
        raise ValueError(f"q must be [batch, queries, heads, width], got {tuple(q[0].shape)}")
    if q[0].dtype not in FLOATS:
        raise TypeError(f"q must be bfloat16, float16, float32 or float64, got {q[0].dtype}")
    (batch, queries, heads), width = q[0].shape[:3], sum(view.shape[-1] for view in q)
    storage = describe_storage(cache, cache_scale, "q", width)
    if storage.format == "plain" and cache[0].dtype != q[0].dtype:
        raise TypeError(f"q is {q[0].dtype}, but cache is {cache[0].dtype}")
    if not 0 < v_dim <= width:
        raise ValueError(f"v_dim must be between 1 and q's width, {width}, got {v_dim}")
    for name, widths in (("q", [view.shape[-1] for view in q]), ("cache", storage.widths)):
        if len(widths) == 2 and widths[0] != v_dim:
            raise ValueError(f"the latent part of {name} has width {widths[0]}, but v_dim is {v_dim}")
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, got {scale}")
    addressing, capacity = _addressing(storage, batch, table, starts)
    check_indices("kv_lengths", lengths, batch, "sequence of q")
    return Problem(
        device=q[0].device,
        dtype=q[0].dtype,
        batch=batch,
        queries=queries,
        heads=heads,
        latent=v_dim,
        rope=width - v_dim,
        q=_split("q", q, v_dim),
        storage=storage,
        addressing=addressing,
        capacity=capacity,
        lengths=lengths,
        places=table or starts,
        scale=scale,
        causal=causal,
        batch_invariant=batch_invariant,
    )


@dataclass(frozen=True)
class Appending:
    """Each token's first `latent` values go to one part of the cache, and its other `rope` values to the other."""

    device: torch.device
    dtype: torch.dtype
    tokens: int
    latent: int
    rope: int
    new: tuple[Part, Part]
    storage: Storage
    slots: View


def describe_append(cache: tuple[View, ...], new: tuple[View, ...], slots: View, cache_scale: View | None) -> Appending:
    check_devices(cache=cache, new=new, slots=(slots,), cache_scale=(cache_scale,))
    check_pair("new", new)
    if len(new[0].shape) != 2:
        raise ValueError(f"new must be [tokens, width], got {tuple(new[0].shape)}")
    if new[0].dtype not in FLOATS:
        raise TypeError(f"new must be bfloat16, float16, float32 or float64, got {new[0].dtype}")
    (tokens, first), width = new[0].shape, sum(view.shape[1] for view in new)
    storage = describe_storage(cache, cache_scale, "new", width)
    check_indices("slots", slots, tokens, "token of new")
    latent = min(first, storage.widths[0])
    if (len(new) == len(cache) == 2 and first != storage.widths[0]) or (storage.format == "mxfp4" and latent % BLOCK):
        raise ValueError(f"the latent part of new has width {first}, which does not suit a cache of {storage.widths}")
    return Appending(
        new[0].device, new[0].dtype, tokens, latent, width - latent, _split("new", new, latent), storage, slots
    )
