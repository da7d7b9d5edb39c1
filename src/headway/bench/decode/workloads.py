"""The shapes of paged decoding, and their inputs."""

import random
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.bench.latent.workloads import Placement
from headway.testing.accuracy import Standard, decoding_standards

HEADS, KV_HEADS, HEAD_DIM, DTYPE = 32, 8, 128, torch.bfloat16


@dataclass(frozen=True)
class Workload:
    """`scored` marks the shapes that make up the geometric mean. A query sees at most `window` keys, with its own."""

    name: str
    lengths: tuple[int, ...]
    queries: int = 1
    page_size: int = 16
    cache_dtype: torch.dtype = DTYPE
    window: int | None = None
    scored: bool = False

    @property
    def layout(self) -> str:
        """An fp8 page is stored head by head, since one key makes a short read. All contenders read the same cache."""
        return "bshd" if self.cache_dtype == DTYPE else "bhsd"

    def _seen(self, length: int, queries: int = 1) -> int:
        """The keys that so many of a sequence's last queries see between them."""
        return length if self.window is None else min(length, self.window + queries - 1)

    @property
    def flops(self) -> int:
        return 4 * HEADS * HEAD_DIM * sum(self._seen(n - i) for n in self.lengths for i in range(self.queries))

    @property
    def bytes(self) -> int:
        """Of the keys and values that are seen."""
        return (
            2 * KV_HEADS * HEAD_DIM * self.cache_dtype.itemsize * sum(self._seen(n, self.queries) for n in self.lengths)
        )

    @property
    def cache_values(self) -> int:
        return 2 * KV_HEADS * HEAD_DIM * sum(-(-n // self.page_size) * self.page_size for n in self.lengths)

    def small(self) -> "Workload":
        """A size that the CPU can time, under a name of its own so that no one takes it for the real one."""
        lengths = tuple(max(self.queries, length // 128) for length in self.lengths[:3])
        return replace(self, name=f"{self.name}_small", lengths=lengths, window=self.window and self.window // 128)

    def record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "suite": "decode",
            "batch": len(self.lengths),
            "seq_len": self.queries,
            "kv_len": max(self.lengths),
            "heads": HEADS,
            "kv_heads": KV_HEADS,
            "head_dim": HEAD_DIM,
            "dtype": str(DTYPE).removeprefix("torch."),
            "mask": "paged",
            "tokens": sum(self.lengths),
            "page_size": self.page_size,
            "cache_dtype": str(self.cache_dtype).removeprefix("torch."),
            "window": self.window,
        }


def _workloads() -> list[Workload]:
    grid = {f"decode_{b}x{k}k": (1024 * k,) * b for b in (1, 4, 16, 64, 256) for k in (1, 8, 32)}
    usual, short = grid["decode_64x8k"], random.Random(0).choices(range(1, 1025), k=63)
    return [
        *(Workload(name, lengths, scored=True) for name, lengths in grid.items()),
        *(
            Workload(f"{name}_e4m3", grid[name], cache_dtype=torch.float8_e4m3fn)
            for name in ("decode_1x32k", "decode_64x8k")
        ),
        Workload("decode_page1", usual, page_size=1),
        Workload("decode_queries4", usual, queries=4),
        Workload("decode_window", usual, window=1024),
        Workload("decode_ragged", (131072, *short)),
    ]


ROWS = {workload.name: workload for workload in _workloads()}


class Inputs(NamedTuple):
    """q is `[B, Lq, H, D]`. `caches` holds K and then V, in the workload's layout."""

    workload: Workload
    q: Tensor
    caches: Tensor
    placement: Placement

    def standard(self, sequence: int) -> Standard:
        """Of its output `[Lq, H, D]`. An fp8 cache is exact in q's dtype."""
        w, tokens = self.workload, self.placement.tokens(sequence)
        stored = self.caches.view(torch.uint8)
        stored = stored if w.layout == "bshd" else stored.transpose(2, 3)
        k, v = stored[:, tokens // w.page_size, tokens % w.page_size].view(w.cache_dtype).to(DTYPE).transpose(1, 2)
        return decoding_standards(self.q[sequence], k, v, window=w.window)["out"]


def draw(workload: Workload, device: torch.device, seed: int) -> Inputs:
    """Normal values, on shuffled pages."""
    generator, size = torch.Generator(device).manual_seed(seed), workload.page_size
    placement = Placement(torch.tensor(workload.lengths, dtype=torch.int32, device=device), size, generator)
    page = (size, KV_HEADS, HEAD_DIM) if workload.layout == "bshd" else (KV_HEADS, size, HEAD_DIM)
    shapes = (len(workload.lengths), workload.queries, HEADS, HEAD_DIM), (2, len(placement.pages), *page)
    q, caches = (torch.randn(shape, dtype=DTYPE, device=device, generator=generator) for shape in shapes)
    return Inputs(workload, q, caches.to(workload.cache_dtype), placement)
