"""What paged and latent problems share: where sequences lie in a cache, and which are judged together."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headway.check.dice import Dice, bits


def draw_lengths(dice: Dice, batch: int, width: int) -> list[int]:
    """Few long sequences or many short ones, of tokens that take `width` values each in the definition."""
    most = max(8, min(dice.longest * dice.choice([1, 8]), 4 * dice.budget // (batch * width)))
    return dice.lengths(batch, most) if dice.chance(0.8) else [dice.length(most)] * batch


class Places:
    """`addressing` is a page size, "contiguous" or "packed". A table's unused ids are junk.

    A cache's leading axes are `shape`, and `slots` has the place of each key in them, sequence after sequence.
    """

    def __init__(self, dice: Dice, lengths: Sequence[int], addressing: int | str, dtype: torch.dtype) -> None:
        batch, keys = len(lengths), dice.arange(max(lengths))
        self.real = keys < dice.ints(lengths)[:, None]
        self.options: dict[str, Any] = {}
        if isinstance(addressing, int):
            counts = [-(-n // addressing) for n in lengths]
            self.shape: tuple[int, ...] = (sum(counts) + 2, addressing)
            ids = dice.uniform_tensor(self.shape[0]).argsort()
            columns = dice.arange(max(counts) + dice.choice([0, 1, 5]))
            table = dice.ints([-1, 2**31 - 1, 0], torch.int64)[columns % 3].repeat(batch, 1)
            table[columns < dice.ints(counts)[:, None]] = ids[:-2]
            self.options["block_table"] = dice.stored(table.to(dtype), dice.choice(["contiguous", "padded"]))
            slots = table[:, keys // addressing] * addressing + keys % addressing
        elif addressing == "contiguous":
            self.shape = (batch + dice.randint(0, 1), len(keys) + dice.choice([0, 3]))
            slots = dice.arange(batch)[:, None] * self.shape[1] + keys
        else:
            starts, end = [0] * batch, 0
            for b in dice.sample(range(batch), batch):
                starts[b] = end + dice.randint(0, 2)
                end = starts[b] + lengths[b]
            self.shape, self.options["kv_starts"] = (end,), dice.stored(dice.ints(starts, dtype))
            slots = dice.ints(starts)[:, None] + keys
        self.slots: Tensor = slots[self.real]

    def cache_of(self, x: Tensor) -> Tensor:
        """`x` is `[B, L, ...]`. All that no sequence owns is NaN."""
        cache = bits(x).new_full((*self.shape, *x.shape[2:]), -1)
        cache.view(-1, *x.shape[2:])[self.slots] = bits(x)[self.real]
        return cache.view(x.dtype)


def by_length(lengths: Sequence[int]) -> dict[str, list[int]]:
    """Sequences of like length. Beside a short one's errors, a long one's whole output would be small."""
    groups: dict[str, list[int]] = {}
    for b, n in enumerate(lengths):
        groups.setdefault(f"of sequences under {4 ** ((n.bit_length() + 1) // 2)} keys", []).append(b)
    return groups


def draw_rows(dice: Dice, most: int) -> tuple[int, int]:
    """Queries, and heads that share their keys, for a tile of `most` rows: the next smaller would not hold them."""
    least = 1 if most == 16 else min(most // 2, 32) + 1
    queries = 1 if dice.chance(0.4) else dice.count(most // 4)
    return queries, dice.choice([most // queries, dice.randint(-(-least // queries), most // queries)])
