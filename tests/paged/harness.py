"""Lay sequences out in pages, attend to them, and hold the results to the accuracy rule."""

import itertools
from dataclasses import dataclass, field

import torch

import headway
from headway.testing.accuracy import Standard, full_precision
from tests.dense.harness import DEVICE, GPU, HALF, HOPPER, visibility

E4M3, E5M2 = FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
BACKENDS = ["triton", "reference"]
# For calls in a 16-bit dtype, on pages of 16 or more.
WITH_HOPPER = ["hopper"] * (HOPPER or not GPU) + BACKENDS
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
    counts = ints(case.counts or [queries] * batch)
    placed = {"causal": True, "q_offset": case.lengths - counts} | {n: options[n] for n in POSITIONS if n in options}
    placed["q_lengths"] = counts.minimum(options.get("q_lengths", counts))
    seen = visibility(queries, k.shape[2], kv_lengths=case.lengths, **placed)(rows, keys)
    if "draft_mask" in options:
        seen = seen.expand(batch, 1, queries, len(keys)).clone()
        behind = placed | {"causal": False, "window": (placed.get("window", (None,))[0], None)}
        allowed = visibility(queries, len(keys), kv_lengths=case.lengths, **behind)(rows, keys).expand_as(seen)
        for b, offset in enumerate(torch.as_tensor(placed["q_offset"]).expand(batch).tolist()):
            for j, column in enumerate(options["draft_mask"][b, :queries].T):
                if 0 <= offset + j < len(keys):
                    seen[b, 0, : len(column), offset + j] = column & allowed[b, 0, : len(column), offset + j]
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
    """`k` and `v` are `[B, L, Hkv, D]`, and hold what the caches do up to each length.

    With `counts`, the call is packed: it gets so many of each sequence's rows of q, between `margins` of other tokens.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    lengths: torch.Tensor
    table: torch.Tensor | None
    options: dict = field(default_factory=dict)
    counts: list | None = None
    margins: tuple = (0, 0)

    def packed(self):
        """q, as a slice of a wider tensor with NaN in its margins, and its bounds."""
        bounds = list(itertools.accumulate([self.margins[0], *self.counts]))
        q = torch.full((bounds[-1] + self.margins[1], 2, *self.q.shape[2:]), torch.nan, device=DEVICE)
        q[bounds[0] : bounds[-1], 1] = torch.cat([x[:n].float() for x, n in zip(self.q, self.counts, strict=True)])
        return q.to(self.q.dtype)[:, 1], ints(bounds)

    def padded(self, out, lse, sinks=None):
        """A packed call's results in the other form. Its margins must be rows that saw no key, as the padding is."""
        empty = torch.full_like(lse[:, :1], -torch.inf) if sinks is None else sinks[:, None].to(lse.dtype)
        first, last = self.margins[0], len(out) - self.margins[1]
        for margin in (slice(first), slice(last, None)):
            assert not out[margin].any() and (lse[:, margin] == empty).all()
        live = torch.arange(self.q.shape[1], device=DEVICE) < ints(self.counts)[:, None]
        outs, lses = out.new_zeros(*live.shape, *out.shape[1:]), empty.T.repeat(*live.shape, 1)
        outs[live], lses[live] = out[first:last], lse.T[first:last]
        return outs, lses.mT

    def attend(self, backend, function=headway.paged_attention, **options):
        """The output is `[B, Lq, H, Dv]` in any layout."""
        options = self.options | options
        swap = (lambda x: x.transpose(1, 2)) if options.get("layout") == "bhsd" else (lambda x: x)
        q = swap(self.q)
        if self.counts:
            q, options["cu_seqlens_q"] = self.packed()
        tensors = q, swap(self.k_cache), swap(self.v_cache), self.lengths
        out, lse = function(*tensors, block_table=self.table, return_lse=True, backend=backend, **options)
        assert out.is_contiguous() and lse.is_contiguous()
        return self.padded(out, lse, options.get("sinks")) if self.counts else (swap(out), lse)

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
    """With no page size there is no table. All that no sequence owns is NaN, and unused page ids are junk.

    A list of `queries` makes a packed call.
    """
    rows, queries = (queries, max(queries)) if isinstance(queries, list) else (None, queries)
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
    return Case(q, k, v, *caches, ints(lengths), table, counts=rows)
