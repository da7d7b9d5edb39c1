"""Split tiles. Where there are too few tiles to fill the card, several programs share each one's block range.

Each *split* leaves its share of the result in float32, and a last kernel joins the splits in a fixed order.

Where there are enough tiles, but the last wave of them would leave SMs idle, only each head's first tiles are split:
the *remainder*. One launch takes the others whole, and the splits' launch runs beside it, on each SM that comes free.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.masking import BlockRange
from headway.blocks.overlap import follow, follow_unless
from headway.blocks.tiles import Span, clamp


class Split(NamedTuple):
    """Results `[count, rows, width]`, whose rows are the first `size` of each head, end to end.

    They are the output and the LSE, dK and dV, or dQ alone. For dK and dV the splits first divide a KV head's query
    heads, in so many `teams`, and only then the block range. A score may be too large for float32 to add a logarithm
    to, so the LSE is kept as two columns: `row_max` and `row_sum`.

    Splits come in `rounds`, each of which divides half of what is left, and the last all of it. Programs start in the
    order of their splits, so the small ones fill the gaps that uneven lengths leave, and all SMs finish together.
    """

    count: Any
    teams: Any
    rounds: Any
    beside: Any  # whether another launch takes the other rows
    size: Any
    rows: Any
    first: Any
    second: Any


@triton.jit
def begin(order, F: tl.constexpr):
    """`follow`, for a kernel that may take a remainder."""
    if F.split:
        follow_unless(order.split.beside, F.overlap)
    else:
        follow(F.overlap)


@triton.jit
def between(block_range, start, end):
    """The block range's steps from `start` to `end`."""
    steps = block_range.steps
    start = clamp(start, steps.start, steps.end)
    end = clamp(end, start, steps.end)
    return BlockRange(
        Span(start, clamp(steps.full_start, start, end), clamp(steps.full_end, start, end), end),
        block_range.band,
        block_range.line,
    )


@triton.jit
def portion(steps, work, order):
    """Where this program's share of so many steps starts and ends."""
    count = order.split.count // order.split.teams // order.split.rounds
    split_index = work.split_index // order.split.teams
    turn, split_index = split_index // count, split_index % count
    left = steps >> turn
    size = tl.where(turn + 1 < order.split.rounds, left - (left >> 1), left)
    each, spare = size // count, size % count
    start = steps - left + split_index * each + tl.minimum(split_index, spare)
    return start, start + each + (split_index < spare).to(tl.int32)


@triton.jit
def share(block_range, work, order, F: tl.constexpr):
    """This program's steps. Whatever the lengths, the shares divide what is really visited."""
    if F.split:
        start, end = portion(block_range.steps.end - block_range.steps.start, work, order)
        block_range = between(block_range, block_range.steps.start + start, block_range.steps.start + end)
    return block_range


@triton.jit
def heads_of(work, batch, order, F: tl.constexpr):
    """The first of the query heads that a program with keys visits, and their count."""
    if F.split:
        count = batch.group // order.split.teams
        return work.head * batch.group + work.split_index % order.split.teams * count, count
    else:
        return work.head * batch.group, batch.group


@triton.jit
def origin_of(batch, work, order, BY_KEYS: tl.constexpr, F: tl.constexpr):
    """Where row or key 0 of this program's sequence and head lies: among the splits' rows, or else in the LSE."""
    if BY_KEYS:
        batch_head, size, start = work.entry * (batch.heads // batch.group) + work.head, batch.kv_size, work.kv.start
    else:
        batch_head, size, start = work.entry * batch.heads + work.head, batch.q_size, work.q.start
    if F.split:
        return work.split_index * order.split.rows + batch_head * order.split.size + start
    else:
        return batch_head * size + start


@triton.jit
def store_split(splits, rows, columns, tile, live, WIDTH: tl.constexpr):
    tl.store(splits + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], tile, live[:, None])


@triton.jit
def store_lse(LSE, rows, lse, row_max, row_sum, scale, live, F: tl.constexpr):
    """Of whole rows, or of a split. With `F.max_score`, `lse` is a pair, and so is `LSE` for whole rows."""
    if F.split:
        lse = lse[0] if F.max_score else lse
        row_max = row_max if F.scaled else row_max * scale
        tl.store(LSE + 2 * rows.to(tl.int64), tl.where(lse == float("-inf"), lse, row_max), live)
        tl.store(LSE + 2 * rows.to(tl.int64) + 1, tl.where(lse == float("-inf"), 0.0, row_sum), live)
    elif F.max_score:
        tl.store(LSE[0] + rows, lse[0], live)
        tl.store(LSE[1] + rows, lse[1], live)
    else:
        tl.store(LSE + rows, lse, live)
