"""Lay sequences out in pages, attend to them, and hold the results to the accuracy rule."""

from dataclasses import dataclass, field

import torch

import headway
from headway.testing.accuracy import Standard, full_precision
from tests.dense.harness import DEVICE, HALF, visibility

E4M3, E5M2 = FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
BACKENDS = ["triton", "reference"]
POSITIONS = ("causal", "window", "q_offset", "q_lengths")


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def normal(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator(DEVICE).manual_seed(seed), device=DEVICE).to(dtype)


def _definition(case, options, dtype, narrow=lambda x: x, narrow_scores=lambda x: x):
    """Output `[B, H, Lq, Dv]` and LSE in `dtype`, sharing no code with any back end. `narrow` rounds the weights."""
    (batch, queries, heads, dim), group = case.q.shape, case.q.shape[2] // case.k.shape[2]

    def values(x, name):
        descale = options.get(f"{name}_descale", torch.ones((), device=DEVICE)).expand(batch, case.k.shape[2])
        x = x.to(dtype).transpose(1, 2).repeat_interleave(heads // x.shape[2], 1)
        return x * descale.repeat_interleave(group, 1)[..., None, None].to(dtype)

    q, k, v = values(case.q, "q"), values(case.k, "k"), values(case.v, "v")
    rows, keys = torch.arange(queries, device=DEVICE)[:, None], torch.arange(k.shape[2], device=DEVICE)
    placed = {"causal": True, "q_offset": case.lengths - queries} | {n: options[n] for n in POSITIONS if n in options}
    seen = visibility(queries, k.shape[2], kv_lengths=case.lengths, **placed)(rows, keys)
    s = narrow_scores(narrow_scores(q @ k.mT) * options.get("scale", dim**-0.5))
    if "softcap" in options:
        s = options["softcap"] * torch.tanh(s / options["softcap"])
    if "alibi_slopes" in options:
        position = rows + torch.as_tensor(placed["q_offset"], device=DEVICE).view(-1, 1, 1, 1)
        s = s - options["alibi_slopes"].to(dtype)[..., None, None] * (position - keys).abs()
    sinks = options.get("sinks", torch.full((heads,), -torch.inf, device=DEVICE)).to(dtype)
    s = torch.cat([s.where(seen, -torch.inf), sinks[:, None, None].expand(batch, heads, queries, 1)], -1)
    return narrow(s.softmax(-1)[..., :-1].where(seen, 0)) @ v, s.logsumexp(-1)


@dataclass
class Case:
    """`k` and `v` are `[B, L, Hkv, D]`, and hold what the caches do up to each length."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    lengths: torch.Tensor
    table: torch.Tensor | None
    options: dict = field(default_factory=dict)

    def attend(self, backend, function=headway.paged_attention, **options):
        """The output is `[B, Lq, H, Dv]` in either layout."""
        options = self.options | options
        swap = (lambda x: x.transpose(1, 2)) if options.get("layout") == "bhsd" else (lambda x: x)
        tensors = (*map(swap, (self.q, self.k_cache, self.v_cache)), self.lengths)
        out, lse = function(*tensors, block_table=self.table, return_lse=True, backend=backend, **options)
        assert out.is_contiguous() and lse.is_contiguous()
        return swap(out), lse

    def failures(self, out, lse, **options):
        options = self.options | options
        assert out.dtype == (options.get("out_dtype") or (torch.bfloat16 if self.q.dtype in FP8 else self.q.dtype))
        # Weights are rounded to the dtype of the products, which for fp8 is at least as fine as float16.
        working = next((x.dtype for x in (self.q, self.k) if x.dtype not in FP8), torch.float16)

        def narrow(x):
            return x.to(working).float()

        with full_precision():
            truth = _definition(self, options, torch.float64)
            baselines = [_definition(self, options, torch.float32, narrow)]
            if self.q.dtype == self.k.dtype == working:
                baselines.append(_definition(self, options, torch.float32, narrow, narrow))
        verdicts = {
            name: Standard(truth[i], [each[i].to(x.dtype) for each in baselines], x.dtype, gradient=False).judge(x)
            for i, (name, x) in enumerate({"out": out.transpose(1, 2), "lse": lse}.items())
        }
        return {name: verdict for name, verdict in verdicts.items() if not verdict.ok}

    def check(self, backend, **options):
        out, lse = self.attend(backend, **options)
        assert not self.failures(out, lse, **options)
        return out, lse


def draw(
    lengths, page_size=16, queries=1, heads=4, kv_heads=2, dim=32, v_dim=None, dtype=HALF, cache_dtype=None, seed=0
):
    """With no page size there is no table. All that no sequence owns is NaN, and unused page ids are junk."""
    batch, room = len(lengths), max(lengths) + 3
    q = normal(batch, queries, heads, dim, dtype=dtype, seed=seed)
    k, v = (
        normal(batch, room, kv_heads, d or dim, seed=seed + i).to(cache_dtype or dtype)
        for i, d in ((1, dim), (2, v_dim))
    )
    table, size = None, page_size or room
    pages = torch.arange(batch)[:, None]
    if page_size:
        counts = [-(-n // page_size) for n in lengths]
        ids = torch.randperm(sum(counts) + 2, generator=torch.Generator().manual_seed(seed))
        pages = torch.tensor([-1, 2**31 - 1, ids[-1]]).repeat(batch, max(counts) // 3 + 1)
        for row, used in zip(pages, ids[:-2].split(counts), strict=True):
            row[: len(used)] = used
        table = pages.int().to(DEVICE)
    caches = []
    for x in (k, v):
        cache = torch.full((len(ids) if page_size else batch, size, *x.shape[2:]), torch.nan, device=DEVICE)
        for b, n in enumerate(lengths):
            keys = torch.arange(n)
            cache[pages[b, keys // size], keys % size] = x[b, :n].float()
        caches.append(cache.to(x.dtype))
    return Case(q, k, v, *caches, ints(lengths), table)
