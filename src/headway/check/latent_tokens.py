"""Latent problems that are judged token by token: `sparse_mla`, and what only the portable `mla_decode` serves."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

import headway
from headway.check import caches
from headway.check.dice import ALIGNED, Dice, Verdicts, bits, calls_for, exactly, untouched_around
from headway.testing.accuracy import attention_standards

_KINDS = [("fp8_blocks", 576), ("plain", 576), ("fp8_v4", 512), ("fp8", 576), ("mxfp8", 512), ("plain", 512)]
_KINDS += [("mxfp4", 576), ("fp8", 512), ("mxfp4", 512)]


def _kind(dice: Dice, index: int) -> tuple[str, int]:
    kinds = [kind for kind in _KINDS if dice.backend != "hopper" or kind[0] not in ("fp8_v4", "mxfp8")]
    return kinds[index % len(kinds)]


def _cache(dice: Dice, latents: Tensor, format: str) -> tuple[Tensor, Tensor | None, Tensor, Verdicts]:
    """The cache, its scale, and its values by slot. Tokens that hold their scales are appended, which is checked."""
    if format == "plain":
        return dice.stored(latents, dice.choice(ALIGNED)), None, latents.flatten(0, 1), {}
    data, scale = headway.quantize_latents(latents, format)
    values = headway.dequantize_latents(data, scale, torch.float32).flatten(0, 1)
    if scale is not None:
        return dice.stored(data, dice.choice(ALIGNED)), scale, values, {}
    cache, slots = dice.stored(torch.zeros_like(data)), dice.uniform_tensor(len(values)).argsort()
    headway.append_latents(cache, latents.flatten(0, 1)[slots], slots, backend=dice.backend.replace("hopper", "triton"))
    verdicts = {"appended bytes": exactly(bits(cache) != bits(data)), "memory around cache": untouched_around(cache)}
    return cache, None, values, verdicts


def _options(dice: Dice, q: Tensor, sinks: bool) -> dict[str, Any]:
    options = {"scale": q.shape[-1] ** -0.5 * dice.choice([1, 1, 2, 8]), "return_lse": True, "backend": dice.backend}
    if sinks:
        options["sinks"] = dice.stored(dice.normal(q.shape[1], std=3))
    if storage := dice.maybe(0.5, "contiguous", "padded"):
        options["out"] = dice.stored(torch.full_like(q[..., :512], torch.nan), storage)
    return options


def _judge(q: Tensor, keys: Tensor, seen: Tensor, out: Tensor, lse: Tensor, options: dict[str, Any]) -> Verdicts:
    """A token has those of its `keys` that are `seen`. Its heads are rows of one head, and a sink is a key of 0."""
    verdicts, bias = {"memory around out": untouched_around(options["out"])} if "out" in options else {}, None
    keys = pad(keys.where(seen[..., None], 0), (0, 0, 0, 1))
    if (sinks := options.get("sinks")) is not None:
        bias = pad(sinks[:, None], (seen.shape[1], 0))
    groups, seen = caches.by_length(seen.sum(1).tolist()), pad(seen, (0, 1), value=sinks is not None)
    for words, members in groups.items():
        k, own = keys[members, None], seen[members, None, None]

        def visible(rows: Tensor, columns: Tensor, own: Tensor = own) -> Tensor:
            return own

        standards = attention_standards(q[members, None], k, k[..., :512], visible, scale=options["scale"], bias=bias)
        for name, result in (("out", options.get("out", out)), ("lse", lse.T)):
            verdicts[f"{name} {words}"] = standards[name].judge(result[members, None])
    return verdicts


class Sparse(NamedTuple):
    """`extra` is the page size of a second cache, if there is one, and `extra_format` its format."""

    dtype: torch.dtype
    format: str
    width: int
    page_size: int
    extra: int | None
    sinks: bool
    many: bool
    extra_format: str | None

    @classmethod
    def draw(cls, dice: Dice, index: int) -> "Sparse":
        sizes = dice.choice([1, 6, 64]), dice.maybe(0.4 * (dice.backend != "hopper"), 2, 64)
        many = dice.chance(0.3) and dice.widest > 8
        dtype, kind, sinks = dice.choice(dice.halves), _kind(dice, index), dice.chance(0.5)
        others = [format for format, width in _KINDS if width == kind[1]]
        return cls(dtype, *kind, *sizes, sinks, many, dice.choice(others) if sizes[1] else None)

    def run(self, dice: Dice) -> Iterator[Verdicts]:
        tokens, heads = dice.randint(65, 300) if self.many else dice.count(dice.widest), dice.count(4 * dice.widest)
        most = max(8, min(2 * dice.longest, 2 * dice.budget // (tokens * self.width)))
        top_k = [dice.length(most) for size in (self.page_size, self.extra) if size]
        dice.tell(tokens=tokens, heads=heads, top_k=top_k)
        for _ in calls_for(heads):
            q = dice.normal(tokens, heads, self.width, dtype=self.dtype)
            options, formats = _options(dice, q, self.sinks), (self.format, self.extra_format or "")
            sizes = zip(top_k, (self.page_size, self.extra or 0), formats, strict=False)
            sources, keys, seen, appended = zip(*(self._listed(dice, tokens, *each) for each in sizes), strict=True)
            verdicts = {f"{name} {i}": verdict for i, each in enumerate(appended) for name, verdict in each.items()}
            (cache, indices, counts, scale), extra = sources[0], sources[1] if self.extra else None
            given = {"counts": counts, "cache_scale": scale, "extra": extra}
            out, lse = headway.sparse_mla(dice.stored(q, dice.choice(ALIGNED)), cache, indices, **given, **options)
            yield verdicts | _judge(q, torch.cat(keys, 1), torch.cat(seen, 1), out, lse, options)

    def _listed(
        self, dice: Dice, tokens: int, top_k: int, page_size: int, format: str
    ) -> tuple[Any, Tensor, Tensor, Verdicts]:
        """A cache with its lists, each token's keys, and which count. Slot 0 is NaN, and later entries are junk."""
        latents = dice.normal(top_k // page_size + 2, page_size, self.width, dtype=self.dtype)
        latents[0, 0] = torch.nan
        cache, scale, values, verdicts = _cache(dice, latents, format)
        slots = (dice.uniform_tensor(tokens, top_k) * (len(values) - 1)).long() % (len(values) - 1) + 1
        seen = dice.uniform_tensor(tokens, top_k) >= dice.choice([0, 0.1, 0.9])
        indices, counts = slots.where(seen, -1), None
        if dice.chance(0.6):
            counts = dice.stored(dice.ints(dice.lengths(tokens, top_k)))
            within = dice.arange(top_k) < counts[:, None]
            indices, seen = indices.where(within, dice.choice([0, 2**31 - 1])), seen & within
        return (cache, dice.stored(indices.int(), dice.choice(ALIGNED)), counts, scale), values[slots], seen, verdicts


class Mixed(NamedTuple):
    """Packed queries over pages."""

    dtype: torch.dtype
    format: str
    width: int
    page_size: int
    sinks: bool
    batch_invariant: bool

    @classmethod
    def draw(cls, dice: Dice, index: int) -> "Mixed":
        kind, invariant = _kind(dice, index), dice.chance(0.2) and dice.backend != "hopper"
        return cls(dice.choice(dice.halves), *kind, dice.choice([1, 6, 64]), dice.chance(0.5), invariant)

    def run(self, dice: Dice) -> Iterator[Verdicts]:
        rows, heads = dice.lengths(dice.count(dice.widest), dice.widest), dice.count(4 * dice.widest)
        bounds = list(itertools.accumulate(rows, initial=dice.randint(0, 1)))
        tokens, causal = bounds[-1] + dice.randint(0, 2), dice.chance(0.7)
        lengths = dice.lengths(len(rows), max(8, min(4 * dice.longest, 2 * dice.budget // (tokens * self.width))))
        hint = dice.maybe(0.5, 1, max(rows))
        dice.tell(heads=heads, cu_seqlens_q=bounds, max_seqlen_q=hint, kv_lengths=lengths, causal=causal)
        owners, ends = [0] * tokens, [0] * tokens
        for b, (first, end) in enumerate(itertools.pairwise(bounds)):
            for token in range(first, end):
                owners[token], ends[token] = b, lengths[b] - (end - 1 - token) * causal
        for _ in calls_for(heads):
            places = caches.Places(dice, lengths, self.page_size, torch.int32)
            latents = dice.normal(len(rows), max(lengths), self.width, dtype=self.dtype)
            cache, scale, values, verdicts = _cache(dice, places.cache_of(latents), self.format)
            keys = values.new_zeros(latents.shape).index_put((places.real,), values[places.slots])
            q = dice.normal(tokens, heads, self.width, dtype=self.dtype)
            options = _options(dice, q, self.sinks)
            out, lse = headway.mla_decode(
                dice.stored(q, dice.choice(ALIGNED)),
                cache,
                dice.stored(dice.ints(lengths)),
                **options | places.options,
                cache_scale=scale,
                cu_seqlens_q=dice.stored(dice.ints(bounds)),
                max_seqlen_q=hint,
                causal=causal,
                batch_invariant=self.batch_invariant,
            )
            yield verdicts | _judge(
                q, keys[owners], dice.arange(max(lengths)) < dice.ints(ends)[:, None], out, lse, options
            )
