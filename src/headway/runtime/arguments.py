"""Kernel arguments, described without their memory.

A kernel is compiled for the types of these descriptions and never for their values, so a new length, batch size or
address compiles nothing. A plain `int` is an i32 and a plain `float` a float32. Named tuples may nest any of them,
but for `Tiles`, which Triton 3.6 and 3.7 accept only at the top level.
"""

from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class Pointer:
    """The address of the buffer called `name`, a multiple of `alignment` bytes. With no name it is null."""

    name: str | None
    dtype: torch.dtype
    alignment: int = 16


@dataclass(frozen=True, slots=True)
class Long:
    """An i64, known to be a multiple of `multiple`."""

    value: int
    multiple: int = 1


@dataclass(frozen=True, slots=True)
class Tiles:
    """A TMA descriptor over the buffer called `name`."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    block: tuple[int, ...]
