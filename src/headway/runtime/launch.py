"""Launch a kernel in a few microseconds of host time.

Triton's ordinary launch binds, checks and encodes every argument on each call, which takes over 100 microseconds with
four TMA descriptors. A `Launch` does that once. The caching allocator brings the same addresses back again and again,
so most calls find even those encoded.
"""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import triton

from headway.runtime import driver
from headway.runtime.ahead import blocks, build_all, is_new
from headway.runtime.arguments import Long, Pointer, Tiles
from headway.runtime.build import Variant, build, descriptor, leaves, rebuild
from headway.runtime.card import card_of, interpreting
from headway.runtime.private_torch import current_gpu, current_raw_stream
from headway.runtime.private_triton import copy_for, keep_comparisons_bool, settle_key
from headway.runtime.tensors import Blank

Buffers = Mapping[str, Any]
"""Tensors by name. On a GPU, anything with a `data_ptr()` serves."""

Later = Callable[[], Iterable["Launch"]]
"""It makes launches that may be needed later. They serve only to be compiled."""

# The releases whose way of passing arguments `driver` knows. Others take Triton's own launcher, which is slower.
KNOWN_TRITONS = ("3.6.", "3.7.", "3.8.", "3.9.")
_AS_BYTES = (torch.bool, torch.float8_e4m3fn, torch.float8_e5m2)


class Launch:
    """A kernel with its grid and all of its arguments, but for the addresses of its buffers.

    `args` are in the kernel's order, as `headway.runtime.arguments` describes them, and `options` are Triton's, such
    as `num_warps`. Nothing is compiled before the first call. Calls run on the device's current stream.
    """

    def __init__(
        self, kernel: Any, device: torch.device, grid: tuple[int, ...], args: tuple[Any, ...], **options: Any
    ) -> None:
        self.kernel, self.device, self.args, self.options = kernel, device, args, options
        self.grid = (*grid, 1, 1)[:3]

    @functools.cached_property
    def variant(self) -> Variant:
        if not interpreting():  # where a Gluon kernel's portable helpers have no hash
            for function in (self.kernel, *self.args):
                settle_key(function)
        return Variant.of(self.kernel, self.args, self.options)

    @property
    def values(self) -> list[Any]:
        """The arguments that the kernel receives at run time, with no tuples."""
        constants = {i for i, _ in self.variant.constants}
        return [leaf for path, leaf in leaves(self.args) if path[0] not in constants]

    def compiled(self) -> Any:
        card = card_of(self.device)
        assert card is not None
        return build(self.variant, card.arch)

    @functools.cached_property
    def _alone(self) -> "Chain | None":
        if not _is_direct():
            return None
        names = (leaf.name for leaf in self.values if isinstance(leaf, Pointer | Tiles) and leaf.name is not None)
        return Chain([self], tuple(dict.fromkeys(names)))

    def __call__(self, buffers: Buffers) -> None:
        if chain := self._alone:
            chain([buffers[name] for name in chain.names])
        elif interpreting():
            keep_comparisons_bool()
            _call_public(self.kernel[self.grid], self.args, (), buffers)
        else:
            run, constants = copy_for(self.compiled(), self.device.index), [i for i, _ in self.variant.constants]
            with torch.cuda.device(self.device):
                _call_public(run[self.grid], self.args, constants, buffers)


class Chain:
    """Launches on one device that run in order. A call gives their buffers in the order of `names`.

    Kernels get fp8 and bools as bytes.

    The first call compiles their kernels side by side. With them it compiles the `backward`'s, if a buffer requires a
    gradient, and under `precompile` those of the same call `resized`.

    Each call allocates its own `scratch`, in one piece. The allocator keeps each stream's blocks apart, and a graph's
    in a pool of its own, so no two calls share any.
    """

    def __init__(
        self,
        launches: Sequence[Launch],
        names: Sequence[str],
        resized: Later = tuple,
        backward: Later = tuple,
        scratch: Mapping[str, Blank] = {},
    ) -> None:
        self.launches, self.names, self.resized, self.backward = launches, names, resized, backward
        self._index, self._direct, self._era = launches[0].device.index, _is_direct(), -1
        sizes = (math.prod(x.shape) * x.dtype.itemsize + 255 & -256 for x in scratch.values())
        *starts, size = itertools.accumulate(sizes, initial=0)
        self.scratch, self._starts = scratch, dict(zip(scratch, starts, strict=True))
        self._piece = Blank.of([size], torch.uint8, launches[0].device)

    def _look_ahead(self, buffers: Sequence[Any]) -> None:
        self._era, card = blocks.era, card_of(self.launches[0].device)
        if card is None or interpreting():
            return
        variants = [launch.variant for launch in self.launches if all(launch.grid)]
        if any(is_new(x, card.arch) for x in variants) and any(getattr(x, "requires_grad", False) for x in buffers):
            with contextlib.suppress(Exception):  # a backward that cannot be made fails when it is asked for
                variants += [launch.variant for launch in self.backward()]
        if blocks.open:
            variants += [launch.variant for launch in self.resized()]
        build_all(variants, card.arch)
        for variant in variants if blocks.open else ():
            build(variant, card.arch)

    @functools.cached_property
    def _kernels(self) -> list[driver.Kernel]:
        return [driver.Kernel(x.compiled(), self._index, x.grid, x.values) for x in self.launches if all(x.grid)]

    def __call__(self, buffers: Sequence[Any], addresses: Sequence[int] = ()) -> None:
        """A caller who has the first buffers' `addresses` spares the time of asking for them again."""
        index = self._index
        if self._era != blocks.era:
            self._look_ahead(buffers)
        if not self._direct:
            buffers = [x.view(torch.uint8) if getattr(x, "dtype", None) in _AS_BYTES else x for x in buffers]
            named = dict(zip(self.names, buffers, strict=True)) | {n: x.allocate() for n, x in self.scratch.items()}
            for launch in self.launches:
                launch(named)
        elif current_gpu() != index:
            with torch.cuda.device(index):
                self(buffers)
        else:
            rest = [x.data_ptr() for x in buffers[len(addresses) :]]
            piece = self._piece.allocate() if self.scratch else None
            origin = 0 if piece is None else piece.data_ptr()
            driver.launch(index, _encode(self, current_raw_stream(index), origin, *addresses, *rest))


def is_known_triton() -> bool:
    return bool(triton.__version__.startswith(KNOWN_TRITONS))


def _is_direct() -> bool:
    return is_known_triton() and not interpreting()


def can_build(launches: Later) -> bool:
    """Whether a Triton that we do not know compiles these launches of Hopper's kernels. A known one is trusted to.

    The kernels' modules are imported only as their launches are made, since even that may fail.
    """
    if is_known_triton():
        return True
    with contextlib.suppress(Exception):  # Gluon is experimental, and a change to it may raise anything
        if all(_builds(launch.variant) for launch in launches()):
            return True
    _warn_unbuilt()
    return False


def fit_shared_memory(launches: Sequence[Launch]) -> bool:
    """Only compiling them can tell, to the byte."""
    card = card_of(launches[0].device)
    if card is None or interpreting():
        return True
    build_all([launch.variant for launch in launches], card.arch)
    return all(launch.compiled().metadata.shared <= card.shared_bytes for launch in launches)


@functools.cache
def _builds(variant: Variant) -> bool:
    """A failure is remembered too, since finding it may take seconds."""
    with contextlib.suppress(Exception):
        return build(variant, 90) is not None
    return False


@functools.cache
def _warn_unbuilt() -> None:
    warnings.warn(
        f"headway is using its slower portable kernels where Triton {triton.__version__} cannot compile those for "
        f"Hopper. It is tested up to Triton {KNOWN_TRITONS[-1]}x. Pass backend='hopper' to see the error.",
        stacklevel=2,
    )


@functools.lru_cache(4096)
def _encode(chain: Chain, stream: int, scratch: int, *addresses: int) -> list[driver.Start]:
    by_name = dict(zip(chain.names, addresses, strict=True)) | {n: scratch + at for n, at in chain._starts.items()}
    return [kernel.encode(stream, by_name) for kernel in chain._kernels]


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
