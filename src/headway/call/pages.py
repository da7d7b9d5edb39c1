"""What the operators over a cache share on the host: whether its keys are there, and how many they are.

Where lengths and tables lie on a GPU, reading them would wait. There a missing key makes its sequence's output NaN.
"""

import torch
from torch import Tensor

from headway.runtime.private_torch import is_fake


def missing_pages(table: Tensor, start: Tensor, end: Tensor, pages: int, page_size: int) -> Tensor:
    """Which of the table's entries lie outside the cache, of those for each sequence's keys `start` to `end`."""
    first_keys = torch.arange(table.shape[1], device=table.device) * page_size
    seen = (first_keys + page_size > start[:, None]) & (first_keys < end[:, None]) & (start < end)[:, None]
    return seen & ((table < 0) | (table.long() >= pages))


def check_pages(name: str, table: Tensor, start: Tensor, end: Tensor, pages: int, page_size: int) -> None:
    for b, entry in missing_pages(table, start, end, pages, page_size).nonzero()[:1].tolist():
        raise ValueError(
            f"{name} gives sequence {b} the page {int(table[b, entry])} for its keys from {entry * page_size} on, "
            f"but the cache has {pages} pages"
        )


def check_lengths(name: str, lengths: Tensor, capacity: int, room: str) -> None:
    for (b,) in (lengths.long() > capacity).nonzero()[:1].tolist():
        raise ValueError(f"{name} gives sequence {b} {int(lengths[b])} keys, but {room} has room for {capacity}")


def count_keys(lengths: Tensor, capacity: int) -> int:
    """For a count of operations, which may wait for the GPU. Lengths that hold no values count in full."""
    if lengths.is_meta or is_fake(lengths):
        return lengths.shape[0] * capacity
    return sum(max(0, min(length, capacity)) for length in lengths.tolist())
