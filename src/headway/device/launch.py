"""Launch a kernel in a few microseconds of host time.

Triton's ordinary launch binds, checks and encodes every argument on each call, which takes over 100 microseconds with
four TMA descriptors. A `Launch` does that once. A call then only fills in addresses.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton

from headway.device import driver
from headway.device.arguments import Long, Pointer, Tiles
from headway.device.build import Variant, build, descriptor, leaves, rebuild
from headway.device.card import card_of, interpreting

Buffers = Mapping[str, Any]
"""Tensors by name. On a GPU, anything with a `data_ptr()` serves."""

# The releases whose way of passing arguments `driver` knows. Others take Triton's own launcher, which is slower.
KNOWN_TRITONS = ("3.6.", "3.7.", "3.8.")


class Launch:
    """A kernel with its grid and all of its arguments, but for the addresses of its buffers.

    `args` are in the kernel's order, as `headway.device.arguments` describes them, and `options` are Triton's, such
    as `num_warps`. Nothing is compiled before the first call. Calls run on the device's current stream.
    """

    def __init__(
        self, kernel: Any, device: torch.device, grid: tuple[int, ...], args: tuple[Any, ...], **options: Any
    ) -> None:
        self.kernel, self.device, self.args, self.options = kernel, device, args, options
        self.grid = (*grid, 1, 1)[:3]
        self._index = device.index if device.type == "cuda" else None
        self._run: Callable[[Buffers], None] | None = None

    @property
    def variant(self) -> Variant:
        return Variant.of(self.kernel, self.args, self.options)

    @property
    def values(self) -> list[Any]:
        """The arguments that the kernel receives at run time, with no tuples."""
        constants = {i for i, _ in self.variant.constants}
        return [leaf for path, leaf in leaves(self.args) if path[0] not in constants]

    def __call__(self, buffers: Buffers) -> None:
        if self._index is not None and torch._C._cuda_getDevice() != self._index:
            with torch.cuda.device(self._index):
                return self(buffers)
        if self._run is None:
            self._run = self._bind()
        return self._run(buffers)

    def _bind(self) -> Callable[[Buffers], None]:
        if interpreting():
            return functools.partial(_call_public, self.kernel[self.grid], self.args, ())
        card, variant = card_of(self.device), self.variant
        assert card is not None
        compiled = build(variant, card.arch)
        if triton.__version__.startswith(KNOWN_TRITONS):
            return driver.bind(compiled, self.device.index, self.grid, self.values)
        run = _copy_for(compiled, self.device.index)[self.grid]
        return functools.partial(_call_public, run, self.args, [i for i, _ in variant.constants])


def _call_public(run: Any, args: tuple[Any, ...], constants: Any, buffers: Buffers) -> None:
    def fill(value: Any) -> Any:
        if isinstance(value, tuple):
            return rebuild(value, [fill(item) for item in value])
        if isinstance(value, Pointer):
            return torch.empty(0, dtype=value.dtype) if value.name is None else buffers[value.name]
        if isinstance(value, Tiles):
            return descriptor(value, buffers[value.name].data_ptr())
        return value.value if isinstance(value, Long) else value

    run(*(value if i in constants else fill(value) for i, value in enumerate(args)))


@functools.cache
def _copy_for(compiled: Any, index: int) -> Any:
    """A copy of `compiled` for the device of that index, since a loaded kernel belongs to one context."""
    return type(compiled)(compiled.src, compiled.metadata_group, compiled.hash)
