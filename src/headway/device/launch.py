"""Launch a kernel in a few microseconds of host time.

Triton's ordinary launch binds, checks and encodes every argument on each call, which takes over 100 microseconds with
four TMA descriptors. A `Launch` does that once. A call then only fills in addresses.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
import triton

from headway.device.arguments import Long, Pointer, Tiles
from headway.device.build import Variant, build, descriptor, leaves, rebuild, type_of
from headway.device.card import card_of, interpreting

Buffers = Mapping[str, Any]
"""Tensors by name. On a GPU, anything with a `data_ptr()` serves."""

# The releases whose launcher we call with descriptors already encoded. Others take the public, slower way.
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
        self._run: Callable[[Buffers], None] | None = None

    @property
    def variant(self) -> Variant:
        return Variant.of(self.kernel, self.args, self.options)

    def __call__(self, buffers: Buffers) -> None:
        if self.device.type == "cuda" and torch._C._cuda_getDevice() != self.device.index:
            with torch.cuda.device(self.device):
                return self(buffers)
        if self._run is None:
            self._run = self._bind()
        return self._run(buffers)

    def _bind(self) -> Callable[[Buffers], None]:
        if interpreting():
            return functools.partial(_call_public, self.kernel[self.grid], self.args, ())
        card = card_of(self.device)
        assert card is not None
        variant = self.variant
        compiled = build(variant, card.arch)
        constants = [i for i, _ in variant.constants]
        if not triton.__version__.startswith(KNOWN_TRITONS):
            return functools.partial(_call_public, _load(compiled, self.device.index)[self.grid], self.args, constants)
        values = [leaf for path, leaf in leaves(self.args) if path[0] not in constants]
        return _bind_direct(compiled, self.device.index, self.grid, values)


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
def _load(compiled: Any, index: int, flat_types: tuple[str, ...] | None = None) -> Any:
    """A copy of `compiled` for the device of that index, since a loaded kernel belongs to one context.

    With `flat_types`, its launcher takes those arguments: no tuples, no constants, and descriptors already encoded.
    """
    loaded = type(compiled)(compiled.src, compiled.metadata_group, compiled.hash)
    if flat_types is not None:
        loaded.src = SimpleNamespace(signature=dict(enumerate(flat_types)), constants={})
        loaded.metadata = loaded.metadata._replace(tensordesc_meta=None)
    return loaded


def _encoder(tiles: Tiles, layout: Any) -> Callable[[int], Any]:
    """Address to encoded descriptor. The caching allocator brings the same few addresses back again and again."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    unused = (None,) * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)

    @functools.lru_cache(64)
    def encode(address: int) -> Any:
        try:
            return make_tensordesc_arg(descriptor(tiles, address), layout, *unused)[0]
        except RuntimeError:  # a thread has no CUDA context until its first call to the runtime
            torch.cuda.current_stream().query()
            return make_tensordesc_arg(descriptor(tiles, address), layout, *unused)[0]

    return encode


def _bind_direct(compiled: Any, index: int, grid: tuple[int, ...], values: list[Any]) -> Callable[[Buffers], None]:
    types: list[str] = []
    template: list[Any] = []
    pointers, descriptors = [], []
    layouts = iter(compiled.metadata.tensordesc_meta or ())
    for value in values:
        if isinstance(value, Tiles):
            descriptors.append((len(template), value.name, _encoder(value, next(layouts))))
            types += ["nvTmaDesc", *["i32"] * len(value.shape), *["i64"] * len(value.shape)]
            template += [None, *value.shape, *value.strides]
            continue
        if isinstance(value, Pointer) and value.name is not None:
            pointers.append((len(template), value.name))
        types.append(type_of(value))
        template.append(0 if isinstance(value, Pointer) else value.value if isinstance(value, Long) else value)
    loaded = _load(compiled, index, tuple(types))
    launcher, function, metadata = loaded.run, loaded.function, loaded.packed_metadata
    current_stream = torch._C._cuda_getCurrentRawStream
    x, y, z = grid

    def run(buffers: Buffers) -> None:
        args = template.copy()
        for at, name in pointers:
            args[at] = buffers[name].data_ptr()
        for at, name, encode in descriptors:
            args[at] = encode(buffers[name].data_ptr())
        launcher(x, y, z, current_stream(index), function, metadata, None, None, None, *args)

    return run
