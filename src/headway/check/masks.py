"""Masks of each kind, beside the bools that they stand for."""

import torch
from torch import Tensor

import headway
from headway.check.dice import STORAGES, Dice
from headway.runtime.sizes import cdiv

KINDS = ("bools", "from_dense", "from_function", "from_ranges", "from_segments", "blocks of 64", "blocks of 128")


def _patches(dice: Dice, batch: int, heads: int, rows: int, keys: int) -> Tensor:
    """Squares that are hidden, seen or speckled, so that tiles of all three sorts come up."""
    side = dice.choice([8, 50, 128, 256])
    coarse = dice.uniform_tensor(batch, heads, rows // side + 1, keys // side + 1) * 3 - 0.7
    coarse[..., 0, 0].clamp_(min=0.5)
    return (
        dice.uniform_tensor(batch, heads, rows, keys)
        < coarse[:, :, dice.arange(rows) // side][..., dice.arange(keys) // side]
    )


def draw_mask(
    dice: Dice, kind: str, batch: int, heads: int, rows: int, keys: int
) -> tuple[Tensor | headway.Mask, Tensor]:
    batch, heads = dice.broadcast(batch, heads)
    if kind == "from_ranges":
        slope, width = keys / rows, dice.length(keys)
        start, end = (
            (dice.arange(rows) * slope + side * width * (1 + dice.normal(batch, rows, std=0.1))).int()
            for side in (-dice.random(), dice.random())
        )
        at = dice.arange(keys)
        return headway.Mask.from_ranges(start, end), ((start[..., None] <= at) & (at < end[..., None]))[:, None]
    if kind == "from_segments":  # ids may come back, so that a segment has gaps
        count, cycle = dice.count(8), dice.choice([3, 100])
        q_ids, kv_ids = ((dice.uniform_tensor(batch, n) < count / n).cumsum(1) % cycle for n in (rows, keys))
        return headway.Mask.from_segments(q_ids, kv_ids), (q_ids[..., None] == kv_ids[:, None])[:, None]
    if kind.startswith("blocks"):
        size = int(kind.split()[-1])
        down, across = cdiv(rows, size), cdiv(keys, size)
        lists = (dice.uniform_tensor(batch, heads, down, dice.count(across + 1)) * (across + 1)).int().clamp(
            max=across
        ) - 1
        seen = (lists[..., None] == dice.arange(across)).any(-2)
        bools = seen[:, :, dice.arange(rows) // size][..., dice.arange(keys) // size]
        return headway.Mask.from_blocks(lists, rows, keys, block_size=size), bools
    if kind == "from_function":
        bools = _patches(dice, batch, heads, rows, keys)
        mask = headway.Mask.from_function(lambda *at: bools[at], batch, heads, rows, keys, dice.device)
        return mask, bools
    bools = _patches(dice, batch, heads, *(n if dice.chance(0.85) else 1 for n in (rows, keys)))
    stored = dice.stored(bools.to(torch.uint8), dice.choice(STORAGES)).view(torch.bool)
    return stored if kind == "bools" else headway.Mask.from_dense(stored), bools
