"""The shapes of the benchmark, and their inputs."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

import headway

WIDTH, V_DIM, SCALE = 576, 512, 1 / 24
ALL_FP8 = "fp8, q too"
TOKEN_BYTES = {"bf16": 1152, "fp8": 576, ALL_FP8: 576, "mxfp4": 306}
PAGE_SIZES = {"page 1": 1, "page 64": 64, "packed": None}


@dataclass(frozen=True)
class Workload:
    """`scored` marks the shapes of GPU MODE's mixed-MLA task, which make up the geometric mean."""

    name: str
    lengths: tuple[int, ...]
    heads: int = 16
    queries: int = 1
    scored: bool = False

    def small(self) -> "Workload":
        """A size that the CPU can time."""
        return replace(self, lengths=tuple(max(self.queries, length // 64) for length in self.lengths[:3]))

    def record(self) -> dict[str, Any]:
        sizes = {"batch": len(self.lengths), "seq_len": max(self.lengths), "tokens": sum(self.lengths)}
        return {"name": self.name, **sizes, "q_len": self.queries, "heads": self.heads, "head_dim": WIDTH}


def _workloads() -> list[Workload]:
    short = random.Random(0).choices(range(1, 1025), k=63)
    return [
        *(Workload(f"mla_{b}x{k}k", (1024 * k,) * b, scored=True) for b in (4, 32, 64, 256) for k in (1, 8)),
        Workload("mla_heads128", (8192,) * 64, heads=128),
        Workload("mla_heads128_queries2", (8192,) * 64, heads=128, queries=2),
        Workload("mla_heads128_8x16k", (16384,) * 8, heads=128),
        Workload("mla_heads64", (4096,) * 128, heads=64),
        Workload("mla_queries4", (8192,) * 64, queries=4),
        Workload("mla_ragged", (131072, *short)),
    ]


ROWS = {workload.name: workload for workload in _workloads()}


class Cache(NamedTuple):
    """`[tokens, width]`, with room for every sequence's pages of 64."""

    data: Tensor
    scale: Tensor | None

    def values(self, tokens: Tensor) -> Tensor:
        if self.scale is None:
            return self.data[tokens]
        data = self.data.view(torch.uint8)[tokens].view(self.data.dtype)
        scale = self.scale[tokens] if self.scale.ndim == 2 else self.scale
        return headway.dequantize_latents(data, scale, torch.float32)


class Placement:
    """Where each sequence's keys lie: on shuffled pages, or with no page size one sequence after another."""

    def __init__(self, lengths: Tensor, page_size: int | None, generator: torch.Generator) -> None:
        self.lengths, self.page_size = lengths, page_size
        self.page_counts = -(-lengths // (page_size or 1))
        self.starts = (self.page_counts.cumsum(0) - self.page_counts).int()
        if page_size:
            self.pages = torch.randperm(int(self.page_counts.sum()), generator=generator, device=lengths.device).int()
            used = torch.arange(int(self.page_counts.max()), device=lengths.device) < self.page_counts[:, None]
            self.table = torch.zeros_like(used, dtype=torch.int32).masked_scatter_(used, self.pages)

    def tokens(self, sequence: int) -> Tensor:
        keys = torch.arange(int(self.lengths[sequence]), device=self.lengths.device)
        if self.page_size is None:
            return self.starts[sequence] + keys
        return self.table[sequence, keys // self.page_size] * self.page_size + keys % self.page_size

    def view(self, data: Tensor) -> Tensor:
        return data if self.page_size is None else data.unflatten(0, (-1, self.page_size))

    def arguments(self) -> dict[str, Any]:
        return {"kv_starts": self.starts} if self.page_size is None else {"block_table": self.table}


def draw(
    workload: Workload, device: torch.device, seed: int, formats: Iterable[str] = TOKEN_BYTES
) -> tuple[Tensor, dict[str, Cache], dict[str, Placement]]:
    """The queries, one set of latents in bf16 and each of the formats, and each layout's way through them."""
    generator = torch.Generator(device).manual_seed(seed)
    shapes = (
        (len(workload.lengths), workload.queries, workload.heads, WIDTH),
        (sum(-(-length // 64) * 64 for length in workload.lengths), WIDTH),
    )
    q, latents = (torch.randn(shape, dtype=torch.bfloat16, device=device, generator=generator) for shape in shapes)
    caches = {"bf16": Cache(latents, None)}
    stored = {format: format.partition(",")[0] for format in formats if format != "bf16"}
    quantised = {format: Cache(*headway.quantize_latents(latents, format)) for format in set(stored.values())}
    caches |= {format: quantised[kind] for format, kind in stored.items()}
    lengths = torch.tensor(workload.lengths, dtype=torch.int32, device=device)
    return q, caches, {layout: Placement(lengths, size, generator) for layout, size in PAGE_SIZES.items()}
