"""The rows of `headway bench depth`."""

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

FORWARD, BACKWARD, STEP = "fwd", "bwd", "step"
EPS = 1e-6


def dtype_on(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


class Call(NamedTuple):
    """`queries` queries over the first `sources` sources. With several, the LSE has a gradient too, as in a block."""

    sources: int
    queries: int


@dataclass(frozen=True)
class Workload:
    """Calls of phase 1 that share their sources. Several make a sweep, whose source gradients must be summed."""

    name: str
    calls: tuple[Call, ...]
    batch: int
    length: int
    dim: int

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @property
    def passes(self) -> tuple[str, ...]:
        return (FORWARD, BACKWARD) if len(self.calls) == 1 else (BACKWARD,)

    def planes(self, pass_name: str) -> int:
        """The `[tokens, dim]` tensors that a pass must move. A sweep also reads the gradients that it adds to."""
        moved = sum((1 if pass_name == FORWARD else 2) * sources + queries for sources, queries in self.calls)
        return moved + sum(call.sources for call in self.calls[:-1])

    def small(self) -> "Workload":
        return dataclasses.replace(self, batch=2, length=16, dim=self.dim // 8)

    def record(self) -> dict[str, Any]:
        shape = {"batch": self.batch, "seq_len": self.length, "dim": self.dim}
        return {"name": self.name, **shape, "calls": [call._asdict() for call in self.calls]}


@dataclass(frozen=True)
class Training:
    """One step of AdamW on a pre-norm transformer."""

    name: str
    layers: int
    dim: int
    mlp_dim: int
    head_dim: int
    vocabulary: int
    batch: int
    length: int
    blocks: int

    @property
    def block_size(self) -> int:
        return 2 * self.layers // self.blocks

    def small(self) -> "Training":
        return dataclasses.replace(self, layers=3, dim=32, mlp_dim=64, head_dim=16, batch=2, length=16, blocks=2)

    def record(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        return {"seq_len": fields.pop("length"), **fields}


_PUBLISHED_CALLS = (Call(1, 8), Call(2, 8), Call(3, 8), Call(4, 8), Call(5, 1))
PUBLISHED = [Workload(f"depth_{call.sources}x{call.queries}", (call,), 32, 1024, 512) for call in _PUBLISHED_CALLS]
_ROWS: list[Workload | Training] = [
    *PUBLISHED,
    Workload("depth_sweep", _PUBLISHED_CALLS, 32, 1024, 512),
    Workload("depth_large_9x1", (Call(9, 1),), 1, 8192, 7168),
    Workload("depth_large_8x24", (Call(8, 24),), 1, 8192, 7168),
    Training(
        "depth_training", 24, dim=2048, mlp_dim=8192, head_dim=128, vocabulary=256, batch=4, length=2048, blocks=8
    ),
]
ROWS = {row.name: row for row in _ROWS}
