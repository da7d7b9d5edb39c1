"""Check a cache, find its format, and describe it without its memory."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from headway.decode.latent import token_formats
from headway.decode.latent.formats import BLOCK, FLOATS, FP4_DTYPES, SCALE_DTYPES
from headway.decode.latent.token_formats import TOKENS, Token


class View(NamedTuple):
    """A tensor but for its address, of which only the alignment (up to 16 bytes) is kept."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    alignment: int

    @property
    def meta(self) -> tuple[tuple[int, ...], torch.dtype, torch.device]:
        return self.shape, self.dtype, self.device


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
        return self.unit_stride and self.begins_on(16)

    def begins_on(self, size: int) -> bool:
        """Whether every row's address is a multiple of so many bytes."""
        steps = (self.offset, *self.strides)
        return self.alignment % size == 0 and all(n * self.dtype.itemsize % size == 0 for n in steps)


@dataclass(frozen=True)
class Storage:
    """A cache: `format` is "plain", "fp8", "mxfp4" or one of `TOKENS`, and `widths` count the values in its tensors.

    A packed cache has pages of one token. `scales` are those of a token's blocks, by page and row.
    """

    name: str
    format: str
    views: tuple[View, ...]
    widths: tuple[int, ...]
    pages: int
    page_size: int
    scales: Part | None

    @property
    def packed(self) -> bool:
        return len(self.views[0].shape) == 2

    @property
    def token(self) -> Token | None:
        return TOKENS.get(self.format)

    def parts(self, split: int) -> tuple[Part, Part]:
        """A token's first `split` values, and the rest. Of one of `TOKENS`, its codes and its tail."""
        if (token := self.token) is None:
            return split_parts(self.name, self.views, split // 2 if self.format == "mxfp4" else split)
        codes, size = Part.of(self.name, self.views[0]), token.size - token.scale_bytes * token.apart
        if token.apart:
            codes = codes._replace(strides=(codes.strides[0], size))
        return codes, codes._replace(offset=size - 2 * token.tail)


def split_parts(name: str, views: tuple[View, ...], at: int) -> tuple[Part, Part]:
    rest = Part.of(f"{name}_rope", views[1]) if len(views) == 2 else Part.of(name, views[0], at)
    return Part.of(name, views[0]), rest


def check_pair(name: str, views: tuple[View, ...]) -> None:
    first, last = views[0], views[-1]
    if first.shape[:-1] != last.shape[:-1] or first.dtype != last.dtype:
        raise ValueError(
            f"the latent and rotary parts of {name} must agree in dtype and in all but their last axis, got "
            f"{first.dtype} {tuple(first.shape)} and {last.dtype} {tuple(last.shape)}"
        )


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


def _block_scales(name: str, scale: View, leading: tuple[int, ...], blocks: int) -> Part:
    check_block_scales(name, scale.dtype, scale.shape, leading, blocks)
    part = Part.of(name, scale)
    if len(scale.shape) == len(leading) == 2:
        return part._replace(strides=(leading[1] * scale.strides[0], scale.strides[0]))
    return part


def _own_scales(name: str, cache: View, format: str) -> Part:
    token_formats.check_axes(name, cache.shape, format)
    token, part = TOKENS[format], Part.of(name, cache)
    if not token.apart:
        return part._replace(offset=token.coded)
    if not part.unit_stride or (cache.shape[1] > 1 and part.strides[1] != token.size):
        raise ValueError(f"each page of {name} must be contiguous in the {format} format, got strides {cache.strides}")
    values = cache.shape[1] * (token.size - token.scale_bytes)
    return part._replace(offset=values, strides=(part.strides[0], token.scale_bytes))


def _formats_for(width: int) -> str:
    """For an error."""
    known = [f"{width} of a float dtype", f"{width} of float8_e4m3fn (fp8)", f"{width // 2} bytes (mxfp4)"]
    known += [f"{token.size} bytes ({name}, for a width of {token.width})" for name, token in TOKENS.items()]
    return "a token may be " + ", ".join(known)


def describe_storage(cache: tuple[View, ...], scale: View | None, of: str, width: int, name: str = "cache") -> Storage:
    """The argument called `of` has `width` values to a token, and so must the cache."""
    check_pair(name, cache)
    dtype, leading = cache[0].dtype, tuple(cache[0].shape[:-1])
    if len(leading) not in (1, 2):
        raise ValueError(f"{name} must be [pages, page_size, width] or [tokens, width], got {tuple(cache[0].shape)}")
    sizes, size = (leading[0], math.prod(leading[1:])), sum(view.shape[-1] for view in cache)
    if len(cache) == 1 and (own := token_formats.format_of(dtype, size)) and TOKENS[own].width == width:
        if scale is not None:
            raise ValueError(f"{name}_scale was given, but a cache in the {own} format holds its own scales")
        return Storage(name, own, cache, (width,), *sizes, _own_scales(name, cache[0], own))
    format = "mxfp4" if dtype in FP4_DTYPES else "fp8" if dtype == torch.float8_e4m3fn else "plain"
    widths = tuple(view.shape[-1] * (2 if format == "mxfp4" else 1) for view in cache)
    if format == "plain" and dtype not in FLOATS:
        raise TypeError(f"{name} must be of a float dtype, float8_e4m3fn (fp8) or uint8 (mxfp4), got {dtype}")
    if dtype == torch.uint8 and size == width:
        raise TypeError(f"{name} is uint8, with a byte for each of the {width} values of {of}: {view_as_fp8(name)}")
    if sum(widths) != width:
        holds = f", which is {sum(widths)} values in mxfp4" if format == "mxfp4" else ""
        raise ValueError(f"{name} has width {size}{holds}, but {of} has width {width}: {_formats_for(width)}")
    scales = None
    if format == "plain":
        if scale is not None:
            raise ValueError(f"{name}_scale was given, but a {dtype} cache is not quantised")
    elif scale is None:
        raise ValueError(f"{name}_scale is required: a {dtype} cache is in the {format} format")
    elif format == "fp8":
        check_fp8_scale(f"{name}_scale", scale.dtype, scale.shape)
    elif any(part % BLOCK for part in widths):
        raise ValueError(f"the width of an mxfp4 cache must be a multiple of 16 bytes, got {cache[-1].shape[-1]}")
    else:
        scales = _block_scales(f"{name}_scale", scale, leading, width // BLOCK)
    return Storage(name, format, cache, widths, *sizes, scales)
