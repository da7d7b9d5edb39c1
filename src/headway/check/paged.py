"""Problems for `paged_attention`."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import headway
from headway.check import caches, definition
from headway.check.definition import Options
from headway.check.dice import (
    ALIGNED,
    FP8,
    STORAGES,
    Dice,
    Verdicts,
    bits,
    calls_for,
    exactly,
    poisoned,
    untouched_around,
)
from headway.decode.paged.problem import MOST_DRAFTS

_FEATURES = ("fp8 cache", "softcap", "alibi", "sinks", "q_lengths", "fp8 q", "fp32", "unaligned")
_SERVING = ("packed", "drafts", "invariant")


def _drafted(drafts: Tensor, offset: Tensor, keys: int) -> Tensor:
    """A draft mask as a dense one, `[B, 1, Lq, keys]`."""
    count, columns = drafts.shape[1], torch.arange(keys, device=drafts.device) - offset[:, None, None].long()
    picked = drafts.gather(2, columns.clamp(0, count - 1).expand(-1, count, -1))
    return (picked | (columns < 0))[:, None]


def _suit_hopper(sizes: tuple[int, int], fp8: bool, fp8_q: bool) -> bool:
    return sizes[0] % 16 == 0 and max(sizes) <= (256 if fp8_q else 128) if fp8 else sizes[0] % 8 == 0


class Variant(NamedTuple):
    """A KV head has up to `rows` rows. `offset` is the type of `q_offset`, and `terms` that of slopes and sinks."""

    dtype: torch.dtype
    cache_dtype: torch.dtype
    out_dtype: torch.dtype
    dim: int
    v_dim: int
    rows: int
    addressing: int | str
    storage: str
    features: tuple[str, ...]
    offset: str | None
    terms: torch.dtype
    indices: torch.dtype
    group: int | None = None  # if it is compiled for

    @classmethod
    def draw(cls, dice: Dice, index: int) -> "Variant":
        if dice.backend == "hopper":
            return cls._for_hopper(dice, index)
        features, half = dice.features(_FEATURES + _SERVING, index), dice.choice(dice.halves)
        dtype = dice.choice(FP8) if "fp8 q" in features else torch.float32 if "fp32" in features else half
        cache_dtype = dice.choice(FP8) if "fp8 cache" in features else half if dtype in FP8 else dtype
        usual = half if dtype in FP8 else dtype
        return cls(
            dtype,
            cache_dtype,
            torch.float32 if dice.chance(0.15) else usual,
            *dice.choice(definition.HEAD_SIZES + definition.WIDE_HEAD_SIZES * (dtype != torch.float32)),
            rows=dice.choice([16, 16, 32, 160]),
            addressing=dice.maybe(0.8, 1, 7, 16, 16, 64, 256, 480) or "contiguous",
            storage=dice.choice(STORAGES[3:] if "unaligned" in features else ALIGNED),
            features=tuple(x for x in features if x in _FEATURES[1:5] + _SERVING)
            + ("descales",) * ((dtype in FP8 or cache_dtype in FP8) and dice.chance(0.7)),
            offset=dice.maybe(0.3 * ("drafts" not in features), "int", "tensor"),
            terms=dice.choice([torch.float32, usual]),
            indices=torch.int64 if dice.chance(0.2) else torch.int32,
        )

    @classmethod
    def _for_hopper(cls, dice: Dice, index: int) -> "Variant":
        features = dice.features((*_FEATURES[:5], "packed", "invariant", "window", "fp8 q"), index)
        dtype, fp8 = dice.choice(dice.halves), "fp8 cache" in features or "fp8 q" in features
        cache_dtype = dice.choice(FP8) if fp8 else dtype
        return cls(
            *(cache_dtype if "fp8 q" in features else dtype, cache_dtype, dtype),
            *dice.choice([sizes for sizes in definition.HEAD_SIZES if _suit_hopper(sizes, fp8, "fp8 q" in features)]),
            rows=1024,
            addressing=dice.maybe(0.85, 1, 7, 16, 16, 64, 256, 480) or "contiguous",
            storage=dice.choice(ALIGNED),
            features=features + ("descales",) * fp8,
            offset=dice.maybe(0.3 * ("window" not in features), "int", "tensor"),
            terms=dice.choice([torch.float32, dtype]),
            indices=torch.int64 if dice.chance(0.2) else torch.int32,
            group=dice.choice([1, 2, 4, 7, 16]),
        )

    @property
    def on_fp8_cores(self) -> bool:
        """Only the Hopper kernel's variants have a `group`. Its fp8 products give no LSE."""
        return self.group is not None and self.dtype in FP8

    def run(self, dice: Dice) -> Iterator[Verdicts]:
        (queries, group), kv_heads = caches.draw_rows(dice, self.rows), dice.count(dice.widest // 2)
        if self.group is not None:
            queries, group = dice.count(self.rows // self.group), self.group
        queries = min(queries, MOST_DRAFTS) if "drafts" in self.features else queries
        batch = dice.count(dice.widest * (8 if dice.chance(0.1) else 1))
        lengths = caches.draw_lengths(dice, batch, kv_heads * max(self.dim, self.v_dim, queries) * group // 4 + 1)
        options = definition.draw_band(dice, dice.chance(0.3) and self.group is None, max(lengths))
        if "window" in self.features and "q_lengths" not in self.features:  # a shorter one would change the kernel
            options["window"] = 126 + dice.length(max(lengths)), dice.choice([None, 0, 9])
        options["causal"] |= dice.chance(0.5) or self.offset is not None
        options["scale"] = dice.maybe(0.3, self.dim**-0.5 * dice.choice([-1, 0.5, 2]))
        options["softcap"] = dice.maybe("softcap" in self.features, 1.0, 5.0, 50.0)
        options |= {"layout": dice.choice(["bshd", "bhsd"]), "out_dtype": self.out_dtype}
        options["batch_invariant"], packed = "invariant" in self.features, "packed" in self.features
        options["causal"] |= "drafts" in self.features
        indices, counts = {"kv_lengths": lengths}, dice.lengths(batch, queries) if packed else [queries] * batch
        if even := packed and dice.chance(0.3):
            filled = dice.choice([batch, dice.count(batch)])
            counts = [queries] * filled + [0] * (batch - filled)
        live = counts
        if packed:
            indices["cu_seqlens_q"] = list(itertools.accumulate([0 if even else dice.choice([0, 0, 3]), *counts]))
            options["max_seqlen_q"] = dice.choice([None, 1, max(counts)])
        if "q_lengths" in self.features:
            indices["q_lengths"] = dice.lengths(batch, queries)
            live = list(map(min, counts, indices["q_lengths"]))
        if self.offset is None and "q_lengths" in self.features and (queries > 1 or packed):
            if options["causal"] or options.get("window") or "alibi" in self.features:
                indices["q_offset"] = list(map(operator.sub, lengths, live))
        elif self.offset == "tensor":
            indices["q_offset"] = [definition.draw_offset(dice, queries, n) for n in lengths]
        elif self.offset == "int":
            options["q_offset"] = definition.draw_offset(dice, queries, max(lengths))
        scores, heads = dice.maybe(0.25, "peaked") or "normal", kv_heads * group
        dice.tell(queries=queries, heads=heads, kv_heads=kv_heads, **indices, **options, scores=scores)
        by_keys = batch, max(lengths), kv_heads
        shapes = (batch, queries, heads, self.dim), (*by_keys, self.dim), (*by_keys, self.v_dim)
        for _ in calls_for(2 * heads * min((n for n in live if n), default=queries)):
            qkv = definition.draw_qkv(dice, scores, shapes, (self.dtype, self.cache_dtype, self.cache_dtype))
            yield self._call(dice, qkv, indices, options)

    def _attend(self, dice: Dice, inputs: Sequence[Tensor], options: Options) -> tuple[dict[str, Tensor], Verdicts]:
        """The output `[B, H, Lq, Dv]` and the LSE, from q `[B, Lq, H, D]` and the caches, and what must hold exactly.

        A packed call gets spare tokens after the last sequence, whose results stand for those of the padding. Where its
        bounds begin at 0, they are as many as the padding, as in a server's CUDA graph.
        """
        queries, bounds = inputs[0].shape[1], options.get("cu_seqlens_q")
        swap = (1, 2 if options["layout"] == "bhsd" else 1)
        q, k_cache, v_cache = (x.transpose(*swap) for x in inputs)
        if bounds is not None:
            real, spare = dice.arange(queries) < bounds.diff()[:, None], int(bounds[-1])
            tokens = (bounds[:-1, None] + dice.arange(queries)).where(real, spare)
            q = bits(q).new_full((spare + 1 if bounds[0] else real.numel(), *inputs[0].shape[2:]), -1)
            q.index_put_((tokens[real],), bits(inputs[0])[real])
        given = [dice.stored(x, self.storage) for x in (q.view(self.dtype), k_cache, v_cache)]
        room = dice.stored(given[0].new_zeros(*q.shape[:-1], self.v_dim, dtype=self.out_dtype), self.storage)
        options = options | {"out": room if dice.chance(0.5) else None, "backend": dice.backend}
        found = headway.paged_attention(*given, **options, return_lse=not self.on_fp8_cores)
        out, *lse = [found] if self.on_fp8_cores else found
        verdicts = {"around out": untouched_around(room)}
        if bounds is None:
            results = [out.transpose(*swap).transpose(1, 2), *lse]
        else:
            verdicts["before the first sequence"] = exactly(out[: bounds[0]] != 0)
            results = [out[tokens].transpose(1, 2), *(x.T[tokens].mT for x in lse)]
        return dict(zip(("out", "lse"), results, strict=False)), verdicts

    def _call(self, dice: Dice, qkv: list[torch.Tensor], indices: dict[str, list[int]], options: Options) -> Verdicts:
        (q, k, v), lengths = qkv, indices["kv_lengths"]
        (batch, queries, heads, _), places = q.shape, caches.Places(dice, lengths, self.addressing, self.indices)
        options = options | definition.draw_score_args(dice, self.features, q, k, self.terms)
        options |= {name: dice.stored(dice.ints(x, self.indices)) for name, x in indices.items()}
        counts = options["cu_seqlens_q"].diff() if "cu_seqlens_q" in options else dice.ints([queries] * batch)
        q_lengths = counts.minimum(options.get("q_lengths", counts))
        if "drafts" in self.features:
            options["draft_mask"] = dice.stored(dice.uniform_tensor(batch, queries, queries) < 0.7, self.storage)
        inputs = poisoned(q, dice.arange(queries) < q_lengths[:, None]), places.cache_of(k), places.cache_of(v)
        results, verdicts = self._attend(dice, inputs, options | places.options)

        offset = torch.as_tensor(options.get("q_offset", options["kv_lengths"] - counts), device=dice.device)
        by_sequence = {"q_lengths": q_lengths, "kv_lengths": options["kv_lengths"], "offset": offset.expand(batch)}
        if "drafts" in self.features:
            by_sequence["mask"] = _drafted(options["draft_mask"], offset, max(1, *lengths))
            options |= {"causal": False, "window": options["window"] and (options["window"][0], None)}
        for name, x in options.items():
            if name == "alibi_slopes" or name.endswith("descale"):
                by_sequence[name] = x.expand(batch, heads if name == "alibi_slopes" else k.shape[2])
        # fp8 values are exact in the dtype of the products, and the rule is stricter there.
        working = next((dtype for dtype in (self.dtype, self.cache_dtype) if dtype not in FP8), torch.float16)
        working = self.dtype if self.on_fp8_cores else working
        for words, members in caches.by_length(lengths).items():
            keys = max(1, *(lengths[b] for b in members))
            q_part, k_part, v_part = (
                bits(x)[members].view(x.dtype).to(working).transpose(1, 2) for x in (q, k[:, :keys], v[:, :keys])
            )
            own = options | {name: x[members] for name, x in by_sequence.items()}
            if "mask" in own:
                own["mask"] = own["mask"][..., :keys]
            standards = definition.standards_of(q_part, k_part, v_part, own)
            verdicts |= {f"{name} {words}": standards[name].judge(x[members]) for name, x in results.items()}
        return verdicts
