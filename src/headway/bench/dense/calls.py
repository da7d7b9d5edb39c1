"""One contender's call on one row."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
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
