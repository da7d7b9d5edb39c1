"""What a process changes in PyTorch and Triton while it checks."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from headway.device import tensors

_GUARD_BYTES = 4096


@contextlib.contextmanager
def allocating(change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Every output and scratch buffer passes through `change` as it is allocated."""

    def changed(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda *args, **kwargs: x if (x := allocate(*args, **kwargs)).requires_grad else change(x)

    with contextlib.ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (tensors, "_empty_on_current_gpu")):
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


@contextlib.contextmanager
def ordered_products() -> Iterator[None]:
    """Have Triton's interpreter sum products in an order that does not depend on the operands' shapes.

    BLAS sums `q @ k.T` and `k @ q.T` in different orders, and the backward would then not find the forward's scores.
    As on a GPU, float32 takes one FMA after another. fp16 products are summed in float64, where no order shows.
    """
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    by_blas = interpreter_builder.create_dot

    def dot(a: Any, b: Any, start: Any, *options: Any) -> Any:
        if not (a.dtype.is_fp32() or a.dtype.is_fp16()):
            return by_blas(a, b, start, *options)
        left, right, sums = a.data.astype("float64"), b.data.astype("float64"), start.data
        if a.dtype.is_fp16():
            return TensorHandle((sums + left @ right).astype(sums.dtype), start.dtype.scalar)
        for i in range(left.shape[-1]):
            sums = (sums + left[..., i, None] * right[..., None, i, :]).astype("float32")
        return TensorHandle(sums, start.dtype.scalar)

    with mock.patch.object(interpreter_builder, "create_dot", dot):
        yield


@contextlib.contextmanager
def quick_interpreter() -> Iterator[None]:
    """Triton's interpreter patches all of `tl` again for each call of a helper, and computes overflow checks that it
    then drops. Together those are most of its time."""
    from triton.runtime import interpreter

    patch, run, builder = interpreter._patch_lang, interpreter.GridExecutor.__call__, interpreter.interpreter_builder
    patched: set[str] = set()

    def patch_once(fn: Any) -> Any:
        if fn.__module__ not in patched:
            patched.add(fn.__module__)
            return patch(fn)
        return None

    def run_afresh(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return run(*args, **kwargs)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", run_afresh),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield
