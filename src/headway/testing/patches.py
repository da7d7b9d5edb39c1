"""What a process changes in PyTorch while it checks."""

import contextlib
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from torch import Tensor

from headway.runtime import tensors

_GUARD_BYTES = 4096


@contextlib.contextmanager
def allocating(change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Every output and scratch buffer passes through `change` as it is allocated."""

    def changed(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *args, **kwargs: x if (x := allocate(*args, **kwargs)).requires_grad else change(x)

    # The first block under a default device lists the functions that it steers, for good. It must find the real ones.
    with torch.device("cpu"):
        torch.empty(0)
    with contextlib.ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (tensors, "empty_on_current_gpu")):
            stack.enter_context(mock.patch.object(owner, name, changed(getattr(owner, name))))
        yield


class Guards:
    """Buffers among bytes of 255, which are NaN in every float format."""

    def __init__(self) -> None:
        self._memories: list[Tensor] = []

    def surround(self, x: Tensor) -> Tensor:
        """Move a new buffer there. It starts as NaN too, so that what nothing wrote cannot pass for a result."""
        memory = torch.full((x.nbytes + 2 * _GUARD_BYTES,), 255, dtype=torch.uint8, device=x.device)
        self._memories.append(memory)
        return x.set_(memory.untyped_storage(), _GUARD_BYTES // x.itemsize, x.shape, x.stride())

    def overwritten(self) -> int:
        """How many bytes have changed around the buffers since they were made. It then lets go of them."""
        guards = [part for x in self._memories for part in (x[:_GUARD_BYTES], x[-_GUARD_BYTES:])]
        self._memories.clear()
        return int(sum((guard != 255).sum() for guard in guards))
