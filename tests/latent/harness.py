"""Lay sequences out in a cache, decode them, and hold the results to the accuracy rule."""

from dataclasses import dataclass

import pytest
import torch

import headway
from headway.bench.latent.standards import sequence_standards
from headway.runtime.card import refusal

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
HOPPER = GPU and not refusal("hopper", torch.device("cuda"))
BACKENDS = ["hopper"] * HOPPER + ["triton", "reference"]
# Triton's interpreter cannot multiply bf16.
HALF = torch.bfloat16 if GPU else torch.float16
FORMATS = ["plain", "fp8", "mxfp4"]
TOKEN_WIDTHS = {"fp8_blocks": 576, "fp8_v4": 512, "mxfp8": 512}
SCALE = 1 / 24

every_backend = pytest.mark.parametrize("backend", BACKENDS)
# For calls of which Hopper's kernel serves only some.
with_the_default = pytest.mark.parametrize("backend", [None] * HOPPER + BACKENDS[-2:])
every_kernel = pytest.mark.parametrize("backend", BACKENDS[:-1])
every_format = pytest.mark.parametrize("format", FORMATS)


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def normal(*shape, dtype=HALF, seed=0):
    return torch.randn(shape, generator=torch.Generator(DEVICE).manual_seed(seed), device=DEVICE).to(dtype)


def same_bits(a, b):
    return torch.equal(a.flatten().view(torch.uint8), b.flatten().view(torch.uint8))


@dataclass
class Case:
    """`keys` has each sequence's latents as the cache stands for them, and `options` the rest of the call."""

    q: torch.Tensor
    cache: torch.Tensor
    lengths: torch.Tensor
    keys: list
    options: dict

    def decode(self, backend, **options):
        options = {"scale": SCALE, **self.options, **options}
        return headway.mla_decode(self.q, self.cache, self.lengths, return_lse=True, backend=backend, **options)

    def verdicts(self, out, lse, scale=SCALE, causal=True):
        q = self.q if isinstance(self.q, torch.Tensor) else torch.cat(self.q, -1)
        assert (out.dtype, len(out), len(lse)) == (q.dtype, len(q), len(q))
        for b, keys in enumerate(self.keys):
            standards = sequence_standards(q[b], keys, scale, out.shape[-1], causal)
            yield f"out[{b}]", standards["out"].judge(out[b])
            yield f"lse[{b}]", standards["lse"].judge(lse[b])

    def judge(self, out, lse, **options):
        assert not {name: verdict for name, verdict in self.verdicts(out, lse, **options) if not verdict.ok}

    def check(self, backend, **options):
        out, lse = self.decode(backend, **options)
        self.judge(out, lse, **{name: options[name] for name in ("scale", "causal") if name in options})
        return out, lse


def _places(lengths, layout, seed):
    """The cache's leading shape, each sequence's tokens in it, and the arguments that say so."""
    if layout == "contiguous":
        room = max(lengths) + 3
        return (len(lengths), room), [b * room + torch.arange(n) for b, n in enumerate(lengths)], {}
    if layout == "packed":  # last sequence first, with gaps
        starts = [sum(lengths[b + 1 :]) + 2 * (len(lengths) - b) for b in range(len(lengths))]
        tokens = [start + torch.arange(n) for start, n in zip(starts, lengths, strict=True)]
        return (starts[0] + lengths[0] + 1,), tokens, {"kv_starts": ints(starts)}
    counts = [-(-n // layout) for n in lengths]
    pages = torch.randperm(sum(counts) + 2, generator=torch.Generator().manual_seed(seed))
    table = torch.tensor([-1, 2**31 - 1, pages[-1]]).repeat(len(lengths), max(counts) // 3 + 1)
    for row, used in zip(table, pages[:-2].split(counts), strict=True):
        row[: len(used)] = used
    keys = [torch.arange(n) for n in lengths]
    tokens = [row[j // layout] * layout + j % layout for row, j in zip(table, keys, strict=True)]
    return (len(pages), layout), tokens, {"block_table": table.int().to(DEVICE)}


def draw(lengths, format="plain", layout=64, heads=16, queries=1, dtype=HALF, width=576, seed=0, latents=None, **fp8):
    """`layout` is a page size, "packed" or "contiguous". All that no sequence owns is NaN, and unused ids are junk."""
    leading, tokens, options = _places(lengths, layout, seed)
    tokens = torch.cat(tokens).to(DEVICE)
    latents = normal(len(tokens), width, dtype=dtype, seed=seed + 1) if latents is None else latents
    cache = torch.full((*leading, width), torch.nan, dtype=dtype, device=DEVICE)
    cache.view(-1, width)[tokens] = latents
    if format != "plain":
        cache, options["cache_scale"] = headway.quantize_latents(cache, format, **fp8)
        latents = headway.dequantize_latents(cache, options["cache_scale"], torch.float32).view(-1, width)[tokens]
    q = normal(len(lengths), queries, heads, width, dtype=dtype, seed=seed)
    return Case(q, cache, ints(lengths), list(latents.split(lengths)), options)
