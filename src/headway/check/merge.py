"""Problems for `merge_attention`."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import headway
from headway.check import definition
from headway.check.dice import STORAGES, Dice, Verdicts, calls_for
from headway.testing.accuracy import Standard


def _merged(outs: Tensor, lses: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From `[parts, B, H, L, D]` and `[parts, B, H, L]`."""
    weights = lses.to(dtype).softmax(0).nan_to_num()[..., None]
    return (weights * outs.to(dtype).nan_to_num()).sum(0), lses.to(dtype).logsumexp(0)


class Variant(NamedTuple):
    dtype: torch.dtype
    dim: int
    parts: int
    storage: str

    @classmethod
    def draw(cls, dice: Dice, index: int) -> "Variant":
        dtype, dim = dice.choice([*dice.halves, torch.float32]), dice.choice(definition.HEAD_SIZES)[1]
        return cls(dtype, dim, dice.choice([2, 2, 3, 8]), dice.choice(STORAGES))

    def run(self, dice: Dice) -> Iterator[Verdicts]:
        batch, heads, length = dice.count(4), dice.count(dice.widest), dice.length(dice.longest // 4)
        layout = dice.choice(["bshd", "bhsd"])
        dice.tell(batch=batch, heads=heads, length=length, layout=layout)
        for _ in calls_for(batch * heads * length):
            yield self._call(dice, (self.parts, batch, heads, length), layout)

    def _call(self, dice: Dice, shape: tuple[int, ...], layout: str) -> Verdicts:
        """A part that saw no key is NaN. A gradient is asked for only to reach the reference."""
        empty, swap = dice.uniform_tensor(*shape) < 0.2, (1, 2 if layout == "bshd" else 1)
        lses = dice.normal(*shape, std=dice.choice([1, 30])).masked_fill(empty, -torch.inf)
        outs = dice.normal(*shape, self.dim, dtype=self.dtype).masked_fill(empty[..., None], torch.nan)
        parts = [dice.stored(x.transpose(*swap), self.storage) for x in outs]
        sizes = [dice.stored(x).requires_grad_(dice.backend == "reference") for x in lses]
        out, lse = headway.merge_attention(parts, sizes, layout=layout)
        results, verdicts = {"out": out.transpose(*swap), "lse": lse}, {}
        truths, baselines = _merged(outs, lses, torch.float64), _merged(outs, lses, torch.float32)
        for (name, x), truth, baseline in zip(results.items(), truths, baselines, strict=True):
            verdicts[name] = Standard(truth, [baseline.to(x.dtype)], x.dtype, gradient=False).judge(x)
        return verdicts
