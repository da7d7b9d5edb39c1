"""Capture a call in a CUDA graph, so that a capture that fails spoils no later one."""

import contextlib
import functools
from collections.abc import Callable

import torch

from headway.runtime import private_torch


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, since libraries keep a workspace for each stream that they have seen."""
    return torch.cuda.Stream(device)


def capture(call: Callable[[], object], device: torch.device) -> torch.cuda.CUDAGraph:
    """A graph of `call`, with a memory pool of its own that goes when the graph does."""
    stream, graph, pool = _side_stream(device), torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    torch.cuda.synchronize(device)
    # Not `torch.cuda.graph`: it stays on the side stream when a capture fails, and empties the cache each time.
    with torch.cuda.stream(stream):
        call()  # whatever is set up once for each stream must not be captured
        torch.cuda.synchronize(device)
        graph.capture_begin(pool=pool)
        try:
            try:
                call()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # the call's own error says more
                    graph.capture_end()
                raise
            graph.capture_end()
        except Exception:
            _recover(device, pool)
            raise
    return graph


def _recover(device: torch.device, pool: tuple[int, int]) -> None:
    """An invalidated capture may leave the allocator filling its pool, and the generator believing itself captured."""
    with contextlib.suppress(RuntimeError, AttributeError):
        private_torch.stop_allocating_to_pool(torch.cuda.current_device(), pool)
    _side_stream.cache_clear()
    # The first launch collects the error that the capture left behind. A capture that ends well resets the generator.
    with contextlib.suppress(RuntimeError):
        torch.zeros(1, device=device)
    with contextlib.suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=_side_stream(device)):
        torch.zeros(1, device=device)
