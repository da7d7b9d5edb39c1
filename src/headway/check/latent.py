"""Problems for `mla_decode`, and for `append_latents`, which may fill its cache."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

import headway
from headway.check import caches
from headway.check.definition import Options
from headway.check.dice import ALIGNED, Dice, Verdicts, bits, calls_for, exactly, untouched_around
from headway.check.latent_tokens import Mixed
from headway.testing.accuracy import attention_standards

_FORMATS = ("plain", "fp8", "mxfp4")


class Variant(NamedTuple):
    """A sequence has up to `rows` rows. With `pairs`, q and the cache come in two parts. `many` is a batch over 64."""

    dtype: torch.dtype
    format: str
    rows: int
    v_dim: int
    rope: int
    addressing: int | str
    pairs: bool
    many: bool
    batch_invariant: bool
    appended: bool
    indices: torch.dtype
    fp8_q: bool

    @classmethod
    def draw(cls, dice: Dice, index: int) -> "Variant":
        """The first nine have each format with each kernel's rows."""
        widths = (512, 64) if dice.backend == "hopper" or dice.chance(0.6) else dice.choice([(128, 32), (256, 128)])
        dtype, format = dice.choice(dice.halves), _FORMATS[index % 3]
        return cls(
            dtype,
            format,
            (16, 32, 4 * max(12, dice.widest))[(index + index // 3) % 3],
            *widths,
            addressing=dice.maybe(0.65, 1, 7, 16, 64, 64, 480) or dice.choice(["contiguous", "packed"]),
            pairs=dice.chance(0.3),
            many=dice.chance(0.15) and dice.widest > 8,
            batch_invariant=dice.chance(0.2),
            appended=dice.chance(0.4),
            indices=torch.int64 if dice.chance(0.2) else torch.int32,
            fp8_q=format == "fp8" and dtype == torch.bfloat16 and dice.chance(0.6),
        )

    def run(self, dice: Dice) -> Iterator[Verdicts]:
        queries, heads = caches.draw_rows(dice, self.rows)
        lengths = caches.draw_lengths(dice, dice.randint(65, 300) if self.many else dice.count(dice.widest), 576)
        scale = (self.v_dim + self.rope) ** -0.5 * dice.choice([1, 1, 2, 8])
        options = {"scale": scale, "causal": dice.chance(0.7)}
        dice.tell(queries=queries, heads=heads, kv_lengths=lengths, **options)
        for _ in calls_for(2 * queries * heads):
            q = dice.normal(len(lengths), queries, heads, self.v_dim + self.rope, dtype=self.dtype)
            yield self._call(dice, q, lengths, options)

    def _call(self, dice: Dice, q: Tensor, lengths: list[int], options: Options) -> Verdicts:
        places = caches.Places(
            dice, lengths, self.addressing, self.indices if self.addressing == "packed" else torch.int32
        )
        latents = dice.normal(len(lengths), max(lengths), q.shape[-1], dtype=self.dtype)
        data, scale, keys = latents, None, latents
        if self.format != "plain":
            given = dice.maybe(0.5 * (self.format == "fp8"), 0.013, 0.5)
            data, scale = headway.quantize_latents(latents, self.format, scale=given)
            keys = headway.dequantize_latents(data, scale, torch.float32)
        cache, scale, verdicts = self._filled(dice, places, latents, data, scale)
        q = q.to(torch.float8_e4m3fn) if self.fp8_q else q
        decode = functools.partial(
            headway.mla_decode,
            self._parts(dice, q, self.v_dim),
            cache,
            dice.stored(dice.ints(lengths, self.indices)),
            **options | places.options,
            cache_scale=scale,
            v_dim=self.v_dim,
            batch_invariant=self.batch_invariant,
            backend=dice.backend,
        )
        out, lse = decode(return_lse=True)
        out, q = decode() if self.fp8_q else out, q.to(self.dtype)  # only without the LSE are the products in fp8
        # All heads share the keys, so they are rows of one head.
        results = {"out": out.flatten(1, 2)[:, None], "lse": lse.mT.flatten(1)[:, None]}
        later = (q.shape[1] - 1 - dice.arange(q.shape[1])).repeat_interleave(q.shape[2]) * options["causal"]
        for words, members in caches.by_length(lengths).items():
            own = [lengths[b] for b in members]
            k, ends = keys[members, None, : max(1, *own)], dice.ints(own).view(-1, 1, 1, 1)

            def seen(rows: Tensor, columns: Tensor, ends: Tensor = ends) -> Any:
                return columns < ends - later[rows]

            rows = q[members].flatten(1, 2)[:, None]
            for name, standard in attention_standards(
                rows, k, k[..., : self.v_dim], seen, scale=options["scale"]
            ).items():
                verdicts[f"{name} {words}"] = standard.judge(results[name][members])
        return verdicts

    def _parts(self, dice: Dice, x: Tensor, split: int) -> Any:
        if self.pairs:
            return [dice.stored(part, dice.choice(ALIGNED)) for part in (x[..., :split], x[..., split:])]
        return dice.stored(x, dice.choice(ALIGNED))

    def _filled(
        self, dice: Dice, places: caches.Places, latents: Tensor, data: Tensor, scale: Tensor | None
    ) -> tuple[Any, Tensor | None, Verdicts]:
        """The cache and its scale. If they are `appended`, they must come to the bits that quantising gives."""
        blocks = self.format == "mxfp4"
        split, wanted = self.v_dim // (1 + blocks), [places.cache_of(data)]
        if blocks and scale is not None:
            wanted.append(places.cache_of(scale))
        first = [torch.full_like(bits(x), -1).view(x.dtype) for x in wanted] if self.appended else wanted
        cache = self._parts(dice, first[0], split)
        scale = dice.stored(first[1], dice.choice(ALIGNED)) if blocks else scale
        if not self.appended:
            return cache, scale, {}
        new = torch.cat([latents[places.real], latents[0, :1]])
        slots = torch.cat([places.slots, dice.ints([-1])]).to(self.indices)
        backend = "reference" if dice.backend == "reference" else "triton"
        headway.append_latents(cache, self._parts(dice, new, self.v_dim), slots, cache_scale=scale, backend=backend)
        parts = cache if self.pairs else [cache]
        verdicts = {"appended values": exactly(torch.cat([bits(x) for x in parts], -1) != bits(wanted[0]))}
        if blocks and scale is not None:
            verdicts["appended scales"] = exactly(scale != wanted[1])
        return cache, scale, verdicts | {f"memory around part {i}": untouched_around(x) for i, x in enumerate(parts)}


def draw(dice: Dice, index: int) -> Variant | Mixed:
    """Every fourth variant has packed queries."""
    return Mixed.draw(dice, index // 4) if index % 4 == 3 else Variant.draw(dice, index - index // 4)
