"""Each query token's sequence and keys, in plain PyTorch: what the kernels work out for a tile at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from headway.call.arguments import FAR
from headway.call.pages import check_lengths, check_pages, missing_pages
from headway.decode.paged.problem import Problem


def find_sequences(bounds: Tensor, total: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each token's sequence (-1 or B if it has none), its row there, that sequence's rows, and whether it is sound.

    A bound that falls or leaves q is replaced by the one before it, which keeps every token in one sequence.
    """
    given = torch.cat([bounds.new_zeros(1), bounds, bounds.new_full((1,), total)]).long()
    edges = given.where((given >= 0) & (given <= total), 0).cummax(0).values
    tokens = torch.arange(total, device=bounds.device)
    after = torch.searchsorted(edges, tokens, right=True)
    kept = edges == given
    return after - 2, tokens - edges[after - 1], edges[after] - edges[after - 1], kept[after - 1] & kept[after]


class Tokens(NamedTuple):
    """Of each of q's tokens, sequence after sequence.

    It is row `row` of a `sequence` with `length` keys, and stands at `position`. It sees the keys `start` to `end`,
    but that a draft mask rules the keys at its sequence's first rows. None that it sees lies at or beyond `reach`.
    A token outside every sequence is given to the nearest, with a length of 0. One is not `live` if `q_lengths` hides
    it, and not `sound` if its sequence has a wrong bound or too great a length.
    """

    sequence: Tensor
    row: Tensor
    length: Tensor
    position: Tensor
    start: Tensor
    end: Tensor
    reach: Tensor
    live: Tensor
    sound: Tensor

    @classmethod
    def of(cls, problem: Problem, tensors: dict[str, Tensor]) -> "Tokens":
        options, total = problem.options, problem.entries * problem.q_size
        count: Tensor | int
        if problem.packed:
            owner, row, count, sound = find_sequences(tensors["cu_seqlens_q"], total)
            sequence = owner.clamp(0, problem.sequences - 1)
            served = sound & (owner == sequence)
        else:
            tokens, count = torch.arange(total, device=problem.device), problem.q_size
            sequence, row = tokens // count, tokens % count
            sound = served = torch.ones_like(tokens, dtype=torch.bool)
        given = tensors["kv_lengths"].long()[sequence] * served
        length = given.clamp(0, problem.capacity)
        if "q_offset" in tensors:
            position = row + tensors["q_offset"].long().clamp(-FAR, FAR)[sequence]
        else:
            position = row + (length - count if options.offset is None else options.offset)
        start = torch.zeros_like(row) if options.left is None else (position - options.left).clamp(min=0)
        end = reach = length if options.right is None else length.minimum(position + options.right + 1)
        if (drafts := tensors.get("draft_mask")) is not None:
            reach = end.maximum(length.minimum(position - row + drafts.shape[1])).where(row < drafts.shape[1], end)
        live = ~served | (row < (tensors["q_lengths"][sequence] if "q_lengths" in tensors else count))
        sound = sound & (given <= problem.capacity)
        return cls(sequence, row, length, position, start, end * live, reach * live, live, sound)

    def pick(self, index: Tensor) -> "Tokens":
        return Tokens(*(x[index] for x in self))

    def keys_seen(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """The half-open range of keys that some query of each sequence sees."""
        start = self.start.where(self.length > 0, problem.capacity)
        none = start.new_zeros(problem.sequences)
        first = (none + problem.capacity).scatter_reduce(0, self.sequence, start, "amin")
        return first, none.scatter_reduce(0, self.sequence, self.reach, "amax")

    def spoilt(self, problem: Problem, table: Tensor | None) -> Tensor:
        """The tokens whose results are NaN: all that are live in a sequence that is not sound, or lacks a key."""
        spoilt = ~self.sound
        if table is not None:
            lacking = missing_pages(table, *self.keys_seen(problem), problem.pages, problem.page_size).any(1)
            spoilt |= lacking[self.sequence] & (self.length > 0)
        return spoilt & self.live


def check_bounds(bounds: list[int], total: int) -> None:
    for b, (before, bound) in enumerate(zip([0, *bounds], bounds, strict=False)):
        if not before <= bound <= total:
            raise ValueError(f"cu_seqlens_q must rise within q's {total} rows, but entry {b} is {bound} after {before}")


def check_keys(problem: Problem, tensors: dict[str, Tensor]) -> None:
    """Refuse a call with a wrong bound, or whose cache lacks a key. It reads them, so they should be on the host."""
    table, lengths = tensors.get("block_table"), tensors["kv_lengths"]
    if (bounds := tensors.get("cu_seqlens_q")) is not None:
        check_bounds(bounds.tolist(), problem.q_size)
        lengths = lengths * (bounds.diff() > 0)
    check_lengths("kv_lengths", lengths, problem.capacity, "k_cache" if table is None else "block_table")
    if table is not None and problem.sequences:
        seen = Tokens.of(problem, tensors).keys_seen(problem)
        check_pages("block_table", table, *seen, problem.pages, problem.page_size)
