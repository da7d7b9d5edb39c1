"""What a process changes in PyTorch and Triton while it checks."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from headway.device import tensors


@contextlib.contextmanager
def poisoned_empty() -> Iterator[None]:
    """Outputs and scratch start as NaN, so that an element that nothing wrote cannot pass for a result."""

    def poisoning(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def poisoned(*args: Any, **kwargs: Any) -> Tensor:
            x = allocate(*args, **kwargs)
            return x.fill_(torch.nan) if x.is_floating_point() and x.itemsize > 1 and not x.requires_grad else x

        return poisoned

    with contextlib.ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (tensors, "_empty_on_current_gpu")):
            stack.enter_context(mock.patch.object(owner, name, poisoning(getattr(owner, name))))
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
