"""The shapes of paged decoding, and their inputs."""

import itertools
import random
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.bench.latent.workloads import Placement
from headway.testing.accuracy import Standard, decoding_standards

DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Workload:
    """`scored` marks the shapes that make up the geometric mean. A query sees at most `window` keys, with its own.

    Each sequence has so many `queries`, or in a packed row its own number of `new` tokens.
    """

    name: str
    lengths: tuple[int, ...]
    queries: int = 1
    page_size: int = 16
    cache_dtype: torch.dtype = DTYPE
    window: int | None = None
    scored: bool = False
    new: tuple[int, ...] = ()
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    invariant: bool = False
    dtype: torch.dtype = DTYPE

    @property
    def suite(self) -> str:
        return "serving" if self.new else "decode"

    @property
    def counts(self) -> tuple[int, ...]:
        return self.new or (self.queries,) * len(self.lengths)

    @property
    def layout(self) -> str:
        """For decodes an fp8 page is stored head by head, since one key makes a short read. All read the same cache."""
        return "bshd" if self.cache_dtype == self.dtype else "bhsd"

    def _seen(self, length: int, queries: int = 1) -> int:
        """The keys that so many of a sequence's last queries see between them."""
        return length if self.window is None else min(length, self.window + queries - 1)

    @property
    def flops(self) -> int:
        pairs = (self._seen(n - i) for n, count in zip(self.lengths, self.counts, strict=True) for i in range(count))
        return 4 * self.heads * self.dim * sum(pairs)

    @property
    def bytes(self) -> int:
        """Of the keys and values that are seen."""
        return (
            2 * self.kv_heads * self.dim * self.cache_dtype.itemsize * sum(map(self._seen, self.lengths, self.counts))
        )

    @property
    def cache_values(self) -> int:
        return 2 * self.kv_heads * self.dim * sum(-(-n // self.page_size) * self.page_size for n in self.lengths)

    def small(self) -> "Workload":
        """A size that the CPU can time, under a name of its own so that no one takes it for the real one."""
        new = tuple(-(-count // 128) for count in self.new[-6:])
        kept = zip(new, self.lengths[-6:], strict=True) if new else ((self.queries, n) for n in self.lengths[:3])
        lengths, window = tuple(max(count, n // 128) for count, n in kept), self.window and self.window // 128
        return replace(self, name=f"{self.name}_small", lengths=lengths, new=new, window=window)

    def record(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "suite": self.suite,
            "batch": len(self.lengths),
            "seq_len": max(self.counts),
            "kv_len": max(self.lengths),
            "heads": self.heads,
            "kv_heads": self.kv_heads,
            "head_dim": self.dim,
            "dtype": str(self.dtype).removeprefix("torch."),
            "mask": "paged",
            "tokens": sum(self.lengths),
            "page_size": self.page_size,
            "cache_dtype": str(self.cache_dtype).removeprefix("torch."),
            "window": self.window,
        } | ({"new_tokens": sum(self.new), "batch_invariant": self.invariant} if self.new else {})


def _decoding() -> list[Workload]:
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


def _batch(
    name: str, heads: tuple[int, int, int], decodes: tuple[int, int, int], *prompts: tuple[int, int]
) -> Workload:
    """So many `decodes`, with lengths uniform between two ends, and then each prompt's new tokens and all its keys."""
    dice, (count, shortest, longest) = random.Random(0), decodes
    new, lengths = zip(*((1, dice.randint(shortest, longest)) for _ in range(count)), *prompts, strict=True)
    return Workload(
        f"serving_{name}", lengths, scored=bool(prompts), new=new, heads=heads[0], kv_heads=heads[1], dim=heads[2]
    )


def _serving() -> list[Workload]:
    llama, qwen, none = (32, 8, 128), (64, 4, 128), (0, 0, 0)
    chat = _batch("chat", llama, (124, 500, 4000), (512, 512), (300, 2300), (1000, 1000), (112, 6000))
    long_decodes = _batch("decodes128", qwen, (128, 500, 8000))
    batches = [
        _batch("prefill", llama, none, (8192, 8192)),
        _batch("chunk", llama, none, (2048, 32768)),
        chat,
        _batch("agents", qwen, (24, 8000, 60000), (700, 41000), (90, 20000), (1200, 9000)),
        _batch("chat_d64", (64, 8, 64), (200, 200, 3000), (1848, 1848)),
        _batch("chat_d256", (16, 2, 256), (60, 500, 8000), (1988, 5000)),
        _batch("drafts", qwen, none, *[(8, 4096)] * 64),
        _batch("decodes1", llama, (1, 8192, 8192)),
        _batch("decodes16", llama, (16, 500, 4000)),
        long_decodes,
    ]
    kinds: dict[str, Any] = {"e4m3": {"cache_dtype": torch.float8_e4m3fn}, "invariant": {"invariant": True}}
    fp8: dict[str, Any] = {"scored": False, "dtype": torch.float8_e4m3fn, "cache_dtype": torch.float8_e4m3fn}
    prompts = [replace(w, name=f"{w.name}_d{dim}_fp8", dim=dim, **fp8) for w in batches[:2] for dim in (64, 128, 256)]
    return [
        *(replace(w, name=f"{w.name}_page{size}", page_size=size) for w in batches for size in (16, 128)),
        *(replace(w, name=f"{w.name}_{x}", scored=False, **kinds[x]) for x in kinds for w in (chat, long_decodes)),
        *prompts,
        *(replace(w, name=f"{w.name}_page128", page_size=128) for w in prompts),
    ]


ROWS = {workload.name: workload for workload in (*_decoding(), *_serving())}


class Inputs(NamedTuple):
    """q is `[B, Lq, H, D]`, or packed `[T, H, D]` with its `bounds`. `caches` holds K and then V."""

    workload: Workload
    q: Tensor
    caches: Tensor
    placement: Placement
    bounds: Tensor

    def standards(self) -> dict[int, Standard]:
        """By their place on q's first axis: three sequences, or tokens from the ends and middles of a few."""
        w, batch = self.workload, len(self.workload.lengths)
        sample = sorted({0, batch // 2, batch - 1})
        if not w.new:
            return {b: self._standard(b, self.q[b], w.lengths[b]) for b in sample}
        ends, standards = list(itertools.accumulate(w.new)), {}
        for b in sorted({*sample, *[b for b, count in enumerate(w.new) if count > 1][:4]}):
            for behind in sorted({0, w.new[b] // 2, w.new[b] - 1}):
                token = ends[b] - 1 - behind
                standards[token] = self._standard(b, self.q[token, None], w.lengths[b] - behind)
                standards[token].truth = standards[token].truth[0]
        return standards

    def _standard(self, sequence: int, q: Tensor, keys: int) -> Standard:
        """An fp8 cache is exact in q's dtype."""
        w, tokens = self.workload, self.placement.tokens(sequence)[:keys]
        stored = self.caches.view(torch.uint8)
        stored = stored if w.layout == "bshd" else stored.transpose(2, 3)
        k, v = stored[:, tokens // w.page_size, tokens % w.page_size].view(w.cache_dtype).to(w.dtype).transpose(1, 2)
        return decoding_standards(q, k, v, window=w.window)["out"]


def draw(workload: Workload, device: torch.device, seed: int) -> Inputs:
    """Normal values, on shuffled pages."""
    generator, size = torch.Generator(device).manual_seed(seed), workload.page_size
    placement = Placement(torch.tensor(workload.lengths, dtype=torch.int32, device=device), size, generator)
    page = (size, workload.kv_heads) if workload.layout == "bshd" else (workload.kv_heads, size)
    tokens = (sum(workload.new),) if workload.new else (len(workload.lengths), workload.queries)
    shapes = (*tokens, workload.heads, workload.dim), (2, len(placement.pages), *page, workload.dim)
    q, caches = (torch.randn(shape, dtype=DTYPE, device=device, generator=generator) for shape in shapes)
    bounds = torch.tensor([0, *itertools.accumulate(workload.counts)], dtype=torch.int32, device=device)
    return Inputs(workload, q.to(workload.dtype), caches.to(workload.cache_dtype), placement, bounds)
