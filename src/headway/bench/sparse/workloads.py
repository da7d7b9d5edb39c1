"""The shapes of the sparse benchmark, and their inputs."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import headway
from headway.bench.latent.standards import sequence_standards
from headway.bench.latent.workloads import SCALE, V_DIM, WIDTH, Placement
from headway.testing.accuracy import Standard

PAGE_SIZE = 64


@dataclass(frozen=True)
class Workload:
    """Each query of each of `batch` sequences chooses `top_k` of its sequence's `keys` at random."""

    name: str
    batch: int
    queries: int
    keys: int
    heads: int
    format: str
    top_k: int = 2048

    def small(self) -> "Workload":
        """A size that the CPU can time."""
        return replace(self, batch=min(self.batch, 2), queries=min(self.queries, 3), keys=256, top_k=128)

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.queries * self.heads * self.top_k * (WIDTH + V_DIM)

    def record(self) -> dict[str, Any]:
        sizes = {"batch": self.batch, "seq_len": self.keys, "tokens": self.batch * self.keys, "q_len": self.queries}
        cache = {"layout": f"top {self.top_k}", "format": self.format}
        return {"name": self.name, "suite": "sparse-mla", **sizes, "heads": self.heads, "head_dim": WIDTH, **cache}


ROWS = {
    workload.name: workload
    for workload in (
        Workload("sparse_decode_heads128", 128, 2, 8192, 128, "fp8_blocks"),
        Workload("sparse_decode_heads64", 16, 1, 32768, 64, "fp8_blocks"),
        *(Workload(f"sparse_prefill_heads{heads}", 1, 4096, 16384, heads, "bf16") for heads in (128, 64)),
    )
}


class Inputs(NamedTuple):
    """q is `[B, Lq, H, 576]`, the cache has shuffled pages, and `indices` are slots, `[B, Lq, top_k]`."""

    q: Tensor
    cache: Tensor
    indices: Tensor

    def standards(self) -> dict[int, Standard]:
        """Of the first, middle and last queries, counted over the whole batch."""
        q, slots, indices = self.q.flatten(0, 1), self.cache.flatten(0, 1), self.indices.flatten(0, 1)

        def standard(token: int) -> Standard:
            keys = slots[indices[token]]
            keys = keys if keys.itemsize > 1 else headway.dequantize_latents(keys, None, torch.float32)
            return sequence_standards(q[token, None], keys, SCALE, V_DIM)["out"]

        return {token: standard(token) for token in sorted({0, len(q) // 2, len(q) - 1})}


def draw(workload: Workload, device: torch.device, seed: int) -> Inputs:
    w, generator = workload, torch.Generator(device).manual_seed(seed)
    shapes = (w.batch, w.queries, w.heads, WIDTH), (w.batch * w.keys // PAGE_SIZE, PAGE_SIZE, WIDTH)
    q, cache = (torch.randn(shape, dtype=torch.bfloat16, device=device, generator=generator) for shape in shapes)
    cache = cache if w.format == "bf16" else headway.quantize_latents(cache, w.format)[0]
    placement = Placement(torch.full((w.batch,), w.keys, dtype=torch.int32, device=device), PAGE_SIZE, generator)
    chosen = torch.rand(w.batch, w.queries, w.keys, device=device, generator=generator).topk(w.top_k).indices
    return Inputs(q, cache, torch.stack([placement.tokens(b)[chosen[b]] for b in range(w.batch)]).int())
