"""One row's inputs, in each layout that a contender may like, and the standards that its results are held to."""

import itertools
import random
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.bench.dense.terms import MaskFunction, Terms
from headway.bench.dense.workloads import BOTH, DTYPES, PEAKED_DEVIATION, Workload
from headway.testing.accuracy import Standard, Verdict, attention_standards


class Operands(NamedTuple):
    """`[B, H, L, D]` with any strides, or packed `[T, H, D]`. `lengths` are the keys that each entry attends to."""

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    lengths: list[int]


class Sequences(NamedTuple):
    """Of packed tensors, by the names that FlashAttention gives them."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int


class Inputs:
    """Seeded normal values. Every layout holds the same ones, and is made when first asked for, outside any timing."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        draw = random.Random(f"{workload.seed} {workload.name} sample")
        entry, kv_head = draw.randrange(workload.batch), draw.randrange(workload.kv_heads)
        # A learned term's gradient is a sum over the batch. A sink's is one number, too few for the accuracy rule.
        learned = workload.variant in ("bias", "sinks", "relative-table")
        self._entries = range(workload.batch) if learned else range(entry, entry + 1)
        self._kv_heads = range(workload.kv_heads) if workload.variant == "sinks" else range(kv_head, kv_head + 1)
        self._standards: dict[int, dict[str, Standard]] = {}

    @cached_property
    def bhsd(self) -> Operands:
        w = self.workload
        generator = torch.Generator(self.device).manual_seed(w.seed)
        queries, keys = (w.batch, w.heads, w.q_len), (w.batch, w.kv_heads, w.kv_len)
        drawn = torch.bfloat16 if w.fp8 else DTYPES[w.dtype]
        q, k, v, dout = (
            torch.randn(shape, generator=generator, dtype=drawn, device=self.device)
            for shape in ((*queries, w.head_dim), (*keys, w.head_dim), (*keys, w.value_dim), (*queries, w.value_dim))
        )
        if w.inputs == "peaked":
            q *= PEAKED_DEVIATION / (1 if w.scale is None else abs(w.scale) * w.head_dim**0.5)
        q, k, v, dout = (x.to(DTYPES[w.dtype]) for x in (q, k, v, dout))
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
    def terms(self) -> Terms:
        return self.workload.terms(self.device)

    @cached_property
    def seen(self) -> MaskFunction:
        """The row's whole mask but for its lengths."""
        further, causal = self.terms.seen, self.workload.mask == "causal"
        if further is None:
            return (lambda b, h, i, j: j <= i) if causal else (lambda b, h, i, j: j >= 0)
        return (lambda b, h, i, j: (j <= i) & further(b, h, i, j)) if causal else further

    @cached_property
    def baseline(self) -> "Inputs":
        assert self.workload.baseline is not None
        return Inputs(self.workload.baseline[1], self.device)

    @cached_property
    def kv_lengths(self) -> Tensor:
        return torch.tensor(self.workload.lengths, dtype=torch.int32, device=self.device)

    @cached_property
    def sequences(self) -> Sequences | None:
        """For a row that can be given as packed sequences: one with documents, or with lengths."""
        w, documents = self.workload, self.terms.documents
        if not documents and w.mask != "lengths":
            return None
        rows, keys = documents or [w.q_len] * w.batch, documents or w.lengths
        cu_q, cu_k = (
            torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self.device)
            for lengths in (rows, keys)
        )
        return Sequences(cu_q, cu_k, max(rows), max(keys))

    def sample(self, tensors: Mapping[str, Tensor], lengths: list[int]) -> dict[str, Tensor]:
        """The sampled batch entries and KV heads of each tensor, as `[entries, heads, L, D]` with no padding."""
        w, entry, samples = self.workload, self._entries[0], {}
        for name, x in tensors.items():
            of_keys = name in ("k", "v", "dk", "dv")
            group, counts = (1, lengths) if of_keys else (w.heads // w.kv_heads, [w.q_len] * w.batch)
            if x.ndim == 3:
                x = x.narrow(0, sum(counts[:entry]), counts[entry]).transpose(0, 1)[None]
            elif x.ndim == 4:  # a bias has one entry, and its rows are sampled whole
                x = x[entry : self._entries.stop, :, : counts[entry]]
            samples[name] = x.detach().narrow(
                min(1, x.ndim - 1), self._kv_heads[0] * group, len(self._kv_heads) * group
            )
        return samples

    def standards(self, lengths: list[int], kept: Tensor | None = None) -> dict[str, Standard]:
        """Of the sample. Float64 is slow, so all contenders and both passes share them.

        Under dropout they cannot: `kept` is then one contender's mask over the sample.
        """
        if kept is not None:
            return self._compute_standards(lengths, kept)
        keys = lengths[self._entries[0]]
        if keys not in self._standards:
            self._standards[keys] = self._compute_standards(lengths, None)
        return self._standards[keys]

    def judge(self, tensors: Mapping[str, Tensor]) -> dict[str, Verdict]:
        """Results for the row's own lengths, with no dropout."""
        lengths = self.workload.lengths
        return {name: self.standards(lengths)[name].judge(x) for name, x in self.sample(tensors, lengths).items()}

    def _compute_standards(self, lengths: list[int], kept: Tensor | None) -> dict[str, Standard]:
        w, terms = self.workload, self.terms
        entries = torch.tensor(self._entries, device=self.device)[:, None, None, None]
        tensors = dict(
            zip(("q", "k", "v") if BOTH not in w.passes else ("q", "k", "v", "dout"), self.bhsd[:4], strict=False)
        )
        arguments: dict[str, Any] = self.sample(tensors | terms.learned, lengths)
        if terms.alibi_slopes is not None:
            slopes = self.sample({"slopes": terms.alibi_slopes}, lengths)["slopes"].double()
            arguments["alibi"] = lambda i, j: slopes[:, None, None] * (i - j).abs()
        if (table := arguments.pop("table", None)) is not None:
            at = torch.arange(w.q_len, device=self.device)
            distances = (at[:, None] - at).abs()

            def dtable(dbias: Tensor) -> Tensor:
                return dbias.new_zeros(table.shape).index_add_(0, distances.flatten(), dbias.flatten(1).T)

            arguments |= {"bias": table[distances].permute(2, 0, 1), "from_dbias": {"dtable": dtable}}
        if kept is not None:
            arguments["keep"] = lambda i, j: kept[:, :, i, j] / (1 - terms.dropout)
        return attention_standards(
            **arguments, seen=lambda i, j: self.seen(entries, entries * 0, i, j), scale=w.scale, softcap=terms.softcap
        )
