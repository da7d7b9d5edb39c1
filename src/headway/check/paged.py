"""Problems for `paged_attention`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

import headway
from headway.check import caches, definition
from headway.check.definition import Options
from headway.check.dice import ALIGNED, FP8, STORAGES, Dice, Verdicts, bits, calls_for, poisoned

_FEATURES = ("fp8 cache", "softcap", "alibi", "sinks", "q_lengths", "fp8 q", "fp32", "unaligned")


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

    @classmethod
    def draw(cls, dice: Dice, index: int) -> "Variant":
        features, half = dice.features(_FEATURES, index), dice.choice(dice.halves)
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
            features=tuple(x for x in features if x in _FEATURES[1:5])
            + ("descales",) * ((dtype in FP8 or cache_dtype in FP8) and dice.chance(0.7)),
            offset=dice.maybe(0.3, "int", "tensor"),
            terms=dice.choice([torch.float32, usual]),
            indices=torch.int64 if dice.chance(0.2) else torch.int32,
        )

    def run(self, dice: Dice) -> Iterator[Verdicts]:
        (queries, group), kv_heads = caches.draw_rows(dice, self.rows), dice.count(dice.widest // 2)
        batch = dice.count(dice.widest * (8 if dice.chance(0.1) else 1))
        lengths = caches.draw_lengths(dice, batch, kv_heads * max(self.dim, self.v_dim, queries) * group // 4 + 1)
        options = definition.draw_band(dice, dice.chance(0.3), max(lengths))
        options["causal"] |= dice.chance(0.5) or self.offset is not None
        options["scale"] = dice.maybe(0.3, self.dim**-0.5 * dice.choice([-1, 0.5, 2]))
        options["softcap"] = dice.maybe("softcap" in self.features, 1.0, 5.0, 50.0)
        options |= {"layout": dice.choice(["bshd", "bhsd"]), "out_dtype": self.out_dtype}
        indices = {"kv_lengths": lengths}
        if "q_lengths" in self.features:
            indices["q_lengths"] = dice.lengths(batch, queries)
        if self.offset is None and "q_lengths" in self.features and queries > 1:
            if options["causal"] or options.get("window") or "alibi" in self.features:
                indices["q_offset"] = [n - own for n, own in zip(lengths, indices["q_lengths"], strict=True)]
        elif self.offset == "tensor":
            indices["q_offset"] = [definition.draw_offset(dice, queries, n) for n in lengths]
        elif self.offset == "int":
            options["q_offset"] = definition.draw_offset(dice, queries, max(lengths))
        scores, heads = dice.maybe(0.25, "peaked") or "normal", kv_heads * group
        dice.tell(queries=queries, heads=heads, kv_heads=kv_heads, **indices, **options, scores=scores)
        by_keys = batch, max(lengths), kv_heads
        shapes = (batch, queries, heads, self.dim), (*by_keys, self.dim), (*by_keys, self.v_dim)
        for _ in calls_for(2 * heads * min(n for n in indices.get("q_lengths", [queries]) if n)):
            qkv = definition.draw_qkv(dice, scores, shapes, (self.dtype, self.cache_dtype, self.cache_dtype))
            yield self._call(dice, qkv, indices, options)

    def _call(self, dice: Dice, qkv: list[torch.Tensor], indices: dict[str, list[int]], options: Options) -> Verdicts:
        (q, k, v), lengths = qkv, indices["kv_lengths"]
        (batch, queries, heads, _), places = q.shape, caches.Places(dice, lengths, self.addressing, self.indices)
        options = options | definition.draw_score_args(dice, self.features, q, k, self.terms)
        options |= {name: dice.stored(dice.ints(x, self.indices)) for name, x in indices.items()}
        q_lengths = options.get("q_lengths", dice.ints([queries] * batch))
        inputs = poisoned(q, dice.arange(queries) < q_lengths[:, None]), places.cache_of(k), places.cache_of(v)
        swapped = options["layout"] == "bhsd"
        given = options | places.options
        for name, x in zip(("q", "k_cache", "v_cache"), inputs, strict=True):
            given[name] = dice.stored(x.transpose(1, 2) if swapped else x, self.storage)
        out, lse = headway.paged_attention(**given, return_lse=True, backend=dice.backend)
        results = {"out": out if swapped else out.transpose(1, 2), "lse": lse}

        offset = torch.as_tensor(options.get("q_offset", options["kv_lengths"] - queries), device=dice.device)
        by_sequence = {"q_lengths": q_lengths, "kv_lengths": options["kv_lengths"], "offset": offset.expand(batch)}
        for name, x in options.items():
            if name == "alibi_slopes" or name.endswith("descale"):
                by_sequence[name] = x.expand(batch, heads if name == "alibi_slopes" else k.shape[2])
        # fp8 values are exact in the dtype of the products, and the rule is stricter there.
        working = next((dtype for dtype in (self.dtype, self.cache_dtype) if dtype not in FP8), torch.float16)
        verdicts = {}
        for words, members in caches.by_length(lengths).items():
            keys = max(1, *(lengths[b] for b in members))
            q_part, k_part, v_part = (
                bits(x)[members].view(x.dtype).to(working).transpose(1, 2) for x in (q, k[:, :keys], v[:, :keys])
            )
            own = options | {name: x[members] for name, x in by_sequence.items()}
            for name, standard in definition.standards_of(q_part, k_part, v_part, own).items():
                verdicts[f"{name} {words}"] = standard.judge(results[name][members])
        return verdicts
