"""Compile kernels side by side, and before they are needed."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from headway.runtime.assembler import sound_binary
from headway.runtime.build import Variant, build

# A chain of launches looks ahead on its first call in each `era`. Each `precompile` block begins one, and is `open`.
blocks = SimpleNamespace(era=0, open=0)
_tried: set[tuple[Variant, int]] = set()


def is_new(variant: Variant, arch: int) -> bool:
    return (variant, arch) not in _tried


def build_all(variants: Iterable[Variant], arch: int) -> None:
    """Fill the cache of `build`, on a thread for each core. Triton's passes and its assembler need no Python lock.

    Errors stay in their threads. A kernel that failed is compiled again where it is needed, and raises there.
    """
    new = [variant for variant in dict.fromkeys(variants) if is_new(variant, arch)]
    _tried.update((variant, arch) for variant in new)
    if len(new) > 1:
        # Triton saves and restores the warnings' filters, which threads would do out of turn.
        with warnings.catch_warnings(), ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
            for variant in new:
                threads.submit(lambda x: sound_binary(build(x, arch)), variant)


@contextlib.contextmanager
def precompile() -> Iterator[None]:
    """Each call in this block first compiles, in parallel, the kernels that it would need at other sizes.

    It then runs as usual. So one small call for each kind of layer prepares a server for any batch and any length.
    Dtypes, heads, page sizes, options and alignment must be those of the later calls.
    """
    blocks.era, blocks.open = blocks.era + 1, blocks.open + 1
    try:
        yield
    finally:
        blocks.open -= 1
