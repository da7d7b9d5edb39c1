"""Compile a kernel from the description of its arguments. No GPU is needed."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from headway.runtime.arguments import Long, Pointer, Tiles
from headway.runtime.assembler import OLDER_PTX, prefers_older_ptxas
from headway.runtime.private_triton import source_of, tensor_descriptor, type_name


@dataclass(frozen=True, slots=True)
class Address:
    """What Triton needs of a tensor to type it and to encode a descriptor."""

    address: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.address


def descriptor(tiles: Tiles, address: int) -> Any:
    """Triton's descriptor of `tiles` at `address`, with the widest swizzle that a row of the block allows."""
    row_bytes = tiles.block[-1] * tiles.dtype.itemsize
    swizzle = next((n for n in (128, 64, 32) if row_bytes % n == 0 and len(tiles.block) > 1), 0)
    return tensor_descriptor(Address(address, tiles.dtype), swizzle, tiles.shape, tiles.strides, tiles.block)


def leaves(value: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Everything in nested tuples that is not a tuple, with its indices."""
    if isinstance(value, tuple):
        for i, item in enumerate(value):
            yield from leaves(item, (*path, i))
    else:
        yield path, value


def rebuild(like: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    """`items` as a tuple of the same kind as `like`, named or plain."""
    return type(like)(*items) if hasattr(like, "_fields") else tuple(items)


@functools.cache
def _buffer_type(dtype: torch.dtype, block: tuple[int, ...] | None) -> str:
    if block is None:
        return type_name(Address(0, dtype))
    return type_name(descriptor(Tiles("", dtype, block, (16,) * (len(block) - 1) + (1,), block), 0))


def type_of(value: Any) -> Any:
    """Triton's name for the type of an argument."""
    if isinstance(value, int):
        if not -(2**31) <= value < 2**31:
            raise OverflowError(f"{value} does not fit a kernel's 32-bit argument")
        return "i32"
    if isinstance(value, tuple):
        return rebuild(value, [type_of(item) for item in value])
    if isinstance(value, Pointer):
        return _buffer_type(value.dtype, None)
    if isinstance(value, Tiles):
        return _buffer_type(value.dtype, value.block)
    return {Long: "i64", float: "fp32"}[type(value)]


def _multiple(value: Any) -> int:
    return value.alignment if isinstance(value, Pointer) else value.multiple if isinstance(value, Long) else 1


class Variant(NamedTuple):
    """All that a compiled kernel depends on."""

    kernel: Any
    types: tuple[Any, ...]
    constants: tuple[tuple[int, Any], ...]
    multiples: tuple[tuple[tuple[int, ...], int], ...]
    options: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, kernel: Any, args: tuple[Any, ...], options: dict[str, Any]) -> "Variant":
        types, constants, multiples = [], [], []
        for i, (parameter, value) in enumerate(zip(kernel.params, args, strict=True)):
            if parameter.is_constexpr or value is None:
                types.append("constexpr")
                constants.append((i, value))
            else:
                types.append(type_of(value))
                multiples += [(path, n) for path, leaf in leaves(value, (i,)) if (n := _multiple(leaf)) > 1]
        return cls(kernel, tuple(types), tuple(constants), tuple(multiples), tuple(sorted(options.items())))


@functools.cache
def build(variant: Variant, arch: int | str) -> Any:
    """The compiled kernel for a CUDA compute capability, as in 90, or an AMD one, as in "gfx942"."""
    kernel = variant.kernel
    source = source_of(kernel, variant.types, {(i,): x for i, x in variant.constants}, dict(variant.multiples))
    target = GPUTarget("cuda", arch, 32) if isinstance(arch, int) else GPUTarget("hip", arch, 64)
    # Triton's own default for fusing products with sums differs between releases.
    options: dict[str, Any] = {"enable_fp_fusion": True, **dict(variant.options)}
    if arch == 90 and kernel.is_gluon() and prefers_older_ptxas():
        options["ptx_version"] = OLDER_PTX
    return triton.compile(source, target=target, options=options)
