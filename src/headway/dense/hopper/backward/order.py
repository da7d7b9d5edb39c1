"""The order in which the Hopper backward's programs take their tiles of keys, and visit the rows for each.

Together they stream more rows than L2 holds, so they must reach the same rows at the same time. With no mask they do,
since all start together and take equally long. Under a causal mask the later tiles of keys meet fewer rows, and so a
program takes a *pair*: a long tile, for which it goes from the last row back, and then a short one, for which it goes
forwards. All pairs then take equally long, and all programs on a head are at one of two rows.

Under a window only the last tiles are short. The others each begin at the row whose number is a multiple of their count
of rows, and go round. A tile's order depends on nothing but its place in its head, so dK and dV are repeatable.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Pairs(NamedTuple):
    """A head's last tiles make `count` pairs, from the outside in. In the first `heads`, one program takes both."""

    count: Any
    heads: Any


class Walk(NamedTuple):
    """Step `i` visits the row tile `first + i * stride`, or `count` further on if that is below the block range."""

    first: Any
    stride: Any
    count: Any


@triton.jit
def work_tile_for(turn, order, pairs):
    """The work tile that a program begins with, when it is the `turn`th to come free."""
    return turn + tl.minimum(turn // (order.tiles - pairs.count), pairs.heads) * pairs.count


@triton.jit
def partner_of(work_tile, order, pairs):
    """The work tile that the same program must take next, or 0."""
    before_middle = order.tiles - pairs.count - work_tile % order.tiles
    paired = (work_tile < pairs.heads * order.tiles) & (before_middle > 0) & (before_middle <= pairs.count)
    return tl.where(paired, work_tile + 2 * before_middle - 1, 0)


@triton.jit
def walk_of(steps, tile, order, pairs, F: tl.constexpr):
    """For the tile of keys that has that place in its head."""
    count, forwards = steps.end - steps.start, (pairs.count > 0) & (tile >= order.tiles - pairs.count)
    last = steps.end - 1
    if F.left:
        last -= tl.where(
            (pairs.count > 0) & (tile < order.tiles - 2 * pairs.count), steps.end % tl.maximum(count, 1), 0
        )
    return Walk(tl.where(forwards, steps.start, last), tl.where(forwards, 1, -1), count)


@triton.jit
def step_of(walk, steps, i, F: tl.constexpr):
    step = walk.first + i * walk.stride
    return tl.where(step < steps.start, step + walk.count, step) if F.left else step
