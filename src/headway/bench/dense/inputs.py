"""One row's inputs, in each layout that a contender may like, and the standards that its results are held to."""

import itertools
import random
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from headway.bench.accuracy import Standard, attention_standards
from headway.bench.dense.workloads import DTYPES, Workload


class Operands(NamedTuple):
    """`[B, H, L, D]` with any strides, or packed `[T, H, D]`. `lengths` are the keys that each entry attends to."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    lengths: list[int]


class Inputs:
    """Seeded normal values. Every layout holds the same ones, and is made when first asked for, outside any timing."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        draw = random.Random(f"{workload.seed} {workload.name} sample")
        self._entry, self._kv_head = draw.randrange(workload.batch), draw.randrange(workload.kv_heads)
        self._standards: dict[int, dict[str, Standard]] = {}

    @cached_property
    def bhsd(self) -> Operands:
        w = self.workload
        generator = torch.Generator(self.device).manual_seed(w.seed)
        queries, keys = (w.batch, w.heads, w.q_len, w.head_dim), (w.batch, w.kv_heads, w.kv_len, w.head_dim)
        q, k, v, dout = (
            torch.randn(shape, generator=generator, dtype=DTYPES[w.dtype], device=self.device)
            for shape in (queries, keys, keys, queries)
        )
        return Operands(q, k, v, dout, w.lengths)

    @cached_property
    def bshd(self) -> Operands:
        """Stored as `[B, L, H, D]`, and viewed as `[B, H, L, D]`."""
        q, k, v, dout = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in self.bhsd[:4])
        return Operands(q, k, v, dout, self.workload.lengths)

    @cached_property
    def packed(self) -> Operands:
        """With no padding."""
        q, k, v, dout, lengths = self.bhsd
        q, dout = (x.transpose(1, 2).flatten(0, 1).contiguous() for x in (q, dout))
        k, v = (torch.cat([x[b, :, :n].transpose(0, 1) for b, n in enumerate(lengths)]).contiguous() for x in (k, v))
        return Operands(q, k, v, dout, lengths)

    @cached_property
    def at_mean_length(self) -> Operands:
        """The same amount of work, with no mask."""
        q, k, v, dout, lengths = self.bhsd
        mean = round(sum(lengths) / len(lengths))
        return Operands(q, k[:, :, :mean].contiguous(), v[:, :, :mean].contiguous(), dout, [mean] * len(lengths))

    @cached_property
    def kv_lengths(self) -> Tensor:
        return torch.tensor(self.workload.lengths, dtype=torch.int32, device=self.device)

    @cached_property
    def cu_seqlens(self) -> tuple[Tensor, Tensor]:
        """Of the packed queries and keys."""
        w = self.workload
        cu_q, cu_k = (
            torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self.device)
            for lengths in ([w.q_len] * w.batch, w.lengths)
        )
        return cu_q, cu_k

    def sample(self, tensors: Mapping[str, Tensor], lengths: list[int]) -> dict[str, Tensor]:
        """The sampled batch entry and KV head of each tensor, as `[1, heads, L, D]` with no padding."""
        w, entry, samples = self.workload, self._entry, {}
        for name, x in tensors.items():
            of_keys = name in ("k", "v", "dk", "dv")
            group, counts = (1, lengths) if of_keys else (w.heads // w.kv_heads, [w.q_len] * w.batch)
            if x.ndim == 3:
                x = x.narrow(0, sum(counts[:entry]), counts[entry]).transpose(0, 1)
            else:
                x = x[entry, :, : counts[entry]]
            samples[name] = x.detach().narrow(0, self._kv_head * group, group)[None]
        return samples

    def standards(self, lengths: list[int]) -> dict[str, Standard]:
        """Of the sample. Float64 is slow, so all contenders and both passes share them."""
        keys, causal = lengths[self._entry], self.workload.mask == "causal"
        if keys not in self._standards:
            q, k, v, dout = self.sample(
                dict(zip(("q", "k", "v", "dout"), self.bhsd[:4], strict=True)), lengths
            ).values()
            self._standards[keys] = attention_standards(
                q, k, v, lambda i, j: j <= i if causal else j >= 0, scale=self.workload.scale, dout=dout
            )
        return self._standards[keys]
