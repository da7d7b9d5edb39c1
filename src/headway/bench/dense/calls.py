"""One contender's call on one row."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.deterministic
from torch import Tensor

from headway.bench.dense.inputs import Inputs, Operands
from headway.bench.dense.workloads import FORWARD


@contextlib.contextmanager
def _deterministic_algorithms() -> Iterator[None]:
    """Without the filling of new tensors that comes with them, which would slow a peer for nothing."""
    settings: Any = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        settings.fill_uninitialized_memory = before[1]


class Setup(NamedTuple):
    """`attend(q, k, v, **learned)` takes the operands, and gives an output laid out like q.

    `deterministic` turns on PyTorch's switch for both passes. A baseline solves another problem, and has its `inputs`.
    """

    attend: Callable[..., Tensor]
    operands: Operands
    note: str | None = None
    learned: Mapping[str, Tensor] = {}
    deterministic: bool = False
    inputs: Inputs | None = None

    def run(self, pass_name: str) -> dict[str, Tensor]:
        q, k, v, dout, _ = self.operands
        with _deterministic_algorithms() if self.deterministic else contextlib.nullcontext():
            if pass_name == FORWARD:
                return {"out": self.attend(q, k, v, **self.learned)}
            # New leaves each time: autograd ties a leaf to the stream of its first use, and a capture has another.
            qkv = [x.detach().requires_grad_() for x in (q, k, v)]
            learned = {name: x.detach().requires_grad_() for name, x in self.learned.items()}
            out = self.attend(*qkv, **learned)
            gradients = torch.autograd.grad(out, [*qkv, *learned.values()], dout)
        return {"out": out.detach()} | {f"d{name}": x for name, x in zip([*"qkv", *learned], gradients, strict=True)}


def in_bshd(inputs: Inputs, attend: Callable[..., Tensor]) -> Setup:
    """For an `attend` that takes and gives `[B, L, H, D]`."""

    def swapped(*qkv: Tensor, **learned: Tensor) -> Tensor:
        return attend(*(x.transpose(1, 2) for x in qkv), **learned).transpose(1, 2)

    return Setup(swapped, inputs.bshd, learned=inputs.terms.learned)


def as_packed(inputs: Inputs, attend: Callable[..., Tensor]) -> Setup:
    """For an `attend` that takes and gives `inputs.sequences` as `[T, H, D]`. Documents are packed as they lie."""
    if not inputs.terms.documents:
        return Setup(attend, inputs.packed)
    batch = inputs.workload.batch
    return in_bshd(inputs, lambda *qkv: attend(*(x.flatten(0, 1) for x in qkv)).unflatten(0, (batch, -1)))


def eager_call(attend: Callable[..., Any], qkv: Sequence[Tensor], dout: Tensor, pass_name: str) -> Callable[[], Any]:
    """With as little as can be around `attend`, for a time in which the host's counts."""
    if pass_name == FORWARD:
        return functools.partial(attend, *qkv)
    leaves = [x.requires_grad_() for x in qkv]
    return lambda: torch.autograd.grad(attend(*leaves), leaves, dout)
