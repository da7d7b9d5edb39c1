"""Draw lists of slots, attend to them, and hold the results to the accuracy rule."""

from dataclasses import dataclass

import torch

import headway
from headway.testing.accuracy import attention_standards
from tests.latent.harness import DEVICE, HALF, SCALE, ints, normal


@dataclass
class Source:
    """`values` are those that the cache stands for, `[slots, width]`."""

    cache: torch.Tensor
    indices: torch.Tensor
    counts: torch.Tensor | None
    scale: torch.Tensor | None
    values: torch.Tensor

    def slots(self, token):
        listed = self.indices.flatten(0, -2)[token] if self.indices.ndim > 1 else self.indices
        listed = listed if self.counts is None else listed[: max(0, self.counts.flatten()[token])]
        return listed[listed >= 0]


def draw_source(tokens, top_k, format="plain", width=576, pages=(25, 6), counts=None, seed=0, dtype=HALF):
    """A quarter of the entries are gaps. Slots that no list names are NaN, and entries past a count are junk."""
    generator, slots = torch.Generator().manual_seed(seed), torch.Size(pages).numel()
    indices = torch.randint(1, slots, (*tokens, top_k), generator=generator)
    indices = indices.where(torch.rand(indices.shape, generator=generator) > 0.25, -1).to(DEVICE)
    # Blocks of unlike sizes, so that no scale can stand for another.
    sizes = 2.0 ** torch.randint(-2, 2, (slots, width // 32), generator=generator).repeat_interleave(32, 1)
    latents = normal(slots, width, dtype=dtype, seed=seed + 1) * sizes.to(DEVICE, dtype)
    latents[~torch.isin(torch.arange(slots, device=DEVICE), indices)] = torch.nan
    cache, scale, values = latents.view(*pages, width), None, latents
    if format != "plain":
        cache, scale = headway.quantize_latents(cache, format)
        values = headway.dequantize_latents(cache, scale, torch.float32).view(-1, width)
    if counts is not None:
        counts = ints(counts).view(tokens)
        indices = indices.where(torch.arange(top_k, device=DEVICE) < counts[..., None], 2**31 - 1)
    return Source(cache, indices.int(), counts, scale, values)


def row_standards(q, keys, sinks=None, v_dim=512, scale=SCALE):
    """For one token's q `[H, D]`. Results are `[1, H, 1, v_dim]` and `[1, H, 1]`."""
    k = keys[None, None]
    return attention_standards(q[None, :, None], k, k[..., :v_dim], lambda _, j: j >= 0, scale=scale, sinks=sinks)


def wrong_tokens(q, keys, out, lse, **options):
    """`keys` has each token's own, and the LSE has its heads before its last axis of tokens."""
    assert (out.dtype, out.shape[:-1], lse.numel()) == (q.dtype, q.shape[:-1], q.shape[:-1].numel())
    q, out = (x.reshape(len(keys), *x.shape[-2:]) for x in (q, out))
    lse, wrong = (lse.mT if lse.ndim > 1 else lse).reshape(q.shape[:2]), set()
    for token, own in enumerate(keys):
        standards = row_standards(q[token], own, v_dim=out.shape[-1], **options)
        results = {"out": out[token], "lse": lse[token]}
        wrong |= {(token, name) for name, x in results.items() if not standards[name].judge(x[None, :, None]).ok}
    return wrong


class Sparse:
    def __init__(self, *sources, heads=4, sinks=None, dtype=HALF):
        self.sources, self.sinks = sources, sinks
        self.q = normal(*sources[0].indices.shape[:-1], heads, sources[0].values.shape[-1], dtype=dtype, seed=9)

    def keys(self):
        tokens = range(self.q.shape[:-2].numel())
        return [torch.cat([x.values[x.slots(token)].float() for x in self.sources]) for token in tokens]

    def attend(self, backend, **options):
        first, *others = self.sources
        given = {"scale": SCALE, "counts": first.counts, "cache_scale": first.scale, "sinks": self.sinks}
        for x in others:
            given["extra"] = (x.cache, x.indices, x.counts) + (x.scale,) * (x.scale is not None)
        given |= {"q": self.q, "cache": first.cache, "indices": first.indices, "return_lse": True, "backend": backend}
        return headway.sparse_mla(**given | options)

    def wrong(self, out, lse, scale=SCALE):
        return wrong_tokens(self.q, self.keys(), out, lse, sinks=self.sinks, scale=scale)

    def check(self, backend, **options):
        out, lse = self.attend(backend, **options)
        assert not self.wrong(out, lse, options.get("scale", SCALE))
        return out, lse
