"""Problems for `append_kv`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import headway
from headway.check import definition
from headway.check.dice import FP8, STORAGES, Dice, Verdicts, bits, exactly, untouched_around


class Variant(NamedTuple):
    dtype: torch.dtype
    cache_dtype: torch.dtype
    dim: int
    v_dim: int
    storage: str
    indices: torch.dtype

    @classmethod
    def draw(cls, dice: Dice, index: int) -> "Variant":
        dtype, dims = dice.choice([*dice.halves, torch.float32]), dice.choice(definition.HEAD_SIZES)
        cache_dtype = dice.choice(FP8) if index % 2 else dtype
        return cls(dtype, cache_dtype, *dims, dice.choice(STORAGES), dice.choice([torch.int32, torch.int64]))

    def _as_stored(self, x: Tensor, descale: Tensor | None) -> Tensor:
        if descale is None:
            return x
        largest = torch.finfo(self.cache_dtype).max
        return (x.float() / descale[:, None]).clamp(-largest, largest).to(self.cache_dtype)

    def run(self, dice: Dice) -> Iterator[Verdicts]:
        """Every bit of the caches must be right, in the slots that are written and in all others."""
        heads, page_size, tokens = dice.count(dice.widest), dice.choice([1, 7, 16, 64]), dice.length(dice.longest // 2)
        pages = tokens // page_size + 2
        dice.tell(tokens=tokens, kv_heads=heads, pages=pages, page_size=page_size)
        slots = dice.uniform_tensor(pages * page_size).argsort()[:tokens]
        kept = dice.uniform_tensor(tokens) < 0.8
        caches, news, descales, expected = [], [], {}, []
        for name, dim in (("k", self.dim), ("v", self.v_dim)):
            cache = dice.normal(pages, page_size, heads, dim, dtype=self.cache_dtype)
            new = dice.normal(tokens, heads, dim, dtype=self.dtype, std=dice.choice([0.01, 1, 300]))
            descale = 0.5 + dice.uniform_tensor(heads) if self.cache_dtype in FP8 else None
            caches.append(dice.stored(cache, self.storage))
            news.append(dice.stored(new, self.storage))
            descales[f"{name}_descale"] = descale
            bits(cache).flatten(0, 1)[slots[kept]] = bits(self._as_stored(new, descale))[kept]
            expected.append(bits(cache))
        given = dice.stored(slots.where(kept, -1).to(self.indices))
        headway.append_kv(*caches, *news, given, **descales, backend=dice.backend)  # type: ignore[arg-type, call-arg]
        verdicts: Verdicts = {}
        for name, cache, right in zip(("k_cache", "v_cache"), caches, expected, strict=True):
            verdicts |= {name: exactly(bits(cache) != right), f"around {name}": untouched_around(cache)}
        yield verdicts
