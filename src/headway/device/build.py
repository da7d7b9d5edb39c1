"""Compile a kernel from the description of its arguments. No GPU is needed."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime.jit import mangle_type

from headway.device.arguments import Long, Pointer, Tiles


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
    layout = NVMMASharedLayout(swizzle, 8 * tiles.dtype.itemsize, rank=len(tiles.block))
    return TensorDescriptor(
        Address(address, tiles.dtype), list(tiles.shape), list(tiles.strides), list(tiles.block), layout
    )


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
        return str(mangle_type(Address(0, dtype)))
    return str(mangle_type(descriptor(Tiles("", dtype, block, (16,) * (len(block) - 1) + (1,), block), 0)))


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


def settle_key(function: Any) -> None:
    """Have Triton hash a function's source, which names its binaries on disk, after that of all its callees.

    The hash takes in the constants of just those that were hashed before. Left to itself it would depend on what else
    the process has compiled, and the next process might compile the same kernel again.
    """
    if getattr(function, "hash", "") is None:
        for callee in map(function.fn.__globals__.get, function.fn.__code__.co_names):
            if callee is not function:
                settle_key(callee)
        hash(function)


@functools.cache
def build(variant: Variant, arch: int | str) -> Any:
    """The compiled kernel for a CUDA compute capability, as in 90, or an AMD one, as in "gfx942"."""
    kernel = variant.kernel
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(
        kernel,
        dict(zip(kernel.arg_names, variant.types, strict=True)),
        {(i,): value for i, value in variant.constants},
        {path: [["tt.divisibility", n]] for path, n in variant.multiples},
    )
    target = GPUTarget("cuda", arch, 32) if isinstance(arch, int) else GPUTarget("hip", arch, 64)
    return triton.compile(source, target=target, options=dict(variant.options))
