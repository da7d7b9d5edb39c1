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

    They are the output and the LSE, dK and dV, or dQ alone. For dK and dV the parts first divide a KV head's query
    heads, in so many `teams`, and only then the walk. A bias may be too large for float32 to add a logarithm to, so
    with one the LSE is kept as two columns: the top score and the sum.

    Parts come in `rounds`, each of which divides half of what is left, and the last all of it. Programs start in the
    order of their parts, so the small ones fill the gaps that uneven lengths leave, and all SMs finish together.
    """

    count: Any
    teams: Any
    rounds: Any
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
def portion(steps, work, order):
    """Where this program's part of so many steps starts and ends."""
    count, part = order.split.count // order.split.teams // order.split.rounds, work.part // order.split.teams
    turn, part = part // count, part % count
    left = steps >> turn
    size = tl.where(turn + 1 < order.split.rounds, left - (left >> 1), left)
    each, spare = size // count, size % count
    start = steps - left + part * each + tl.minimum(part, spare)
    return start, start + each + (part < spare).to(tl.int32)


@triton.jit
def share(walk, work, order, F: tl.constexpr):
    """This program's steps. Whatever the lengths, the shares divide what is really visited."""
    if F.split:
        start, end = portion(walk.steps.end - walk.steps.start, work, order)
        walk = between(walk, walk.steps.start + start, walk.steps.start + end)
    return walk


@triton.jit
def heads_of(work, batch, order, F: tl.constexpr):
    """The first of the query heads that a program with keys visits, and their count."""
    if F.split:
        count = batch.group // order.split.teams
        return work.head * batch.group + work.part % order.split.teams * count, count
    else:
        return work.head * batch.group, batch.group


@triton.jit
def origin_of(batch, work, order, BY_KEYS: tl.constexpr, F: tl.constexpr):
    """Where row or key 0 of this program's sequence and head lies: among the parts' rows, or else in the LSE."""
    if BY_KEYS:
        within = (work.entry * (batch.heads // batch.group) + work.head) * batch.kv_size + work.kv.start
    else:
        within = (work.entry * batch.heads + work.head) * batch.q_size + work.q.start
    return work.part * order.split.rows + within if F.split else within


@triton.jit
def store_part(parts, rows, columns, tile, live, WIDTH: tl.constexpr):
    tl.store(parts + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], tile, live[:, None])


@triton.jit
def store_lse(LSE, rows, lse, top, total, live, F: tl.constexpr):
    """Of whole rows, or of a part."""
    if F.split and F.bias:
        tl.store(LSE + 2 * rows.to(tl.int64), tl.where(lse == float("-inf"), lse, top), live)
        tl.store(LSE + 2 * rows.to(tl.int64) + 1, tl.where(lse == float("-inf"), 0.0, total), live)
    else:
        tl.store(LSE + rows, lse, live)
