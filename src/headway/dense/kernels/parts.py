"""Split tiles. Where there are too few tiles to fill the card, several programs share each one's walk.

Each leaves its part of the result in float32, and a last kernel joins the parts in a fixed order.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.dense.kernels.masking import Walk
from headway.dense.kernels.tiles import Span, clamp


class Split(NamedTuple):
    """Results `[count, rows, width]`, whose rows are those of all heads, end to end.

    They are the output and the LSE, dK and dV, or dQ alone.
    """

    count: Any
    rows: Any
    first: Any
    second: Any


@triton.jit
def between(walk, start, end):
    """The walk's steps from `start` to `end`."""
    steps = walk.steps
    start = clamp(start, steps.start, steps.end)
    end = clamp(end, start, steps.end)
    return Walk(
        Span(start, clamp(steps.full_start, start, end), clamp(steps.full_end, start, end), end), walk.band, walk.line
    )


@triton.jit
def share(walk, work, order, F: tl.constexpr):
    """This program's steps. The shares are even whatever the lengths, since they divide what is really visited."""
    if F.split:
        steps = walk.steps.end - walk.steps.start
        each, spare = steps // order.split.count, steps % order.split.count
        start = walk.steps.start + work.part * each + tl.minimum(work.part, spare)
        walk = between(walk, start, start + each + (work.part < spare).to(tl.int32))
    return walk


@triton.jit
def first_part_row(batch, work, order, BY_KEYS: tl.constexpr):
    """Where row or key 0 of this program's sequence and head lies among the parts' rows."""
    if BY_KEYS:
        within = (work.entry * (batch.heads // batch.group) + work.head) * batch.kv_size + work.kv.start
    else:
        within = (work.entry * batch.heads + work.head) * batch.q_size + work.q.start
    return work.part * order.split.rows + within


@triton.jit
def store_part(parts, rows, columns, tile, live, WIDTH: tl.constexpr):
    tl.store(parts + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], tile, live[:, None])
