"""What the warpgroups of the Hopper backward share. Tiles are transposed, `[keys, rows]`, as dK and dV need them."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import padded_columns_of, send_chunks, slot_in, tile_in
from headway.blocks.hopper import barrier, tma_store_wait
from headway.blocks.masking import hide_by_bits, labels_of
from headway.blocks.pipeline import accumulator_layout, opaque_zero, read_words, slot, wait_for
from headway.blocks.rows import clear_rows, scores
from headway.blocks.score_mod import Place, modify
from headway.blocks.tiles import mask_rows
from headway.dense.common.splits import store_split
from headway.dense.hopper.work_tiles import receive_work_tile


class Step(NamedTuple):
    """The loader's message on a tile of rows: its first row, in its sequence and in all, and the rows left.

    Only a call with options sends the query `head`, and the `slot` of the mask's bits.
    """

    masked: Any
    row: Any
    flat_row: Any
    live: Any
    head: Any
    slot: Any


@gluon.jit
def receive_step(shared, n):
    wait_for(shared.ring.full, n)
    SIZE: gl.constexpr = shared.step.shape[1]
    words = read_words(slot(shared.step, n))
    return Step(words[0], words[1], words[2], words[3], words[4 % SIZE], words[5 % SIZE])


@gluon.jit
def held(ring, i, n):
    """A tile that stays through the loop over steps `n`."""
    return slot_in(ring, i + opaque_zero(n)) if ring[0].shape[0] > 1 else tile_in(ring, opaque_zero(n))


@gluon.jit
def place_of(work, step, first_key, bias, ROWS: gl.constexpr):
    LAYOUT: gl.constexpr = accumulator_layout(ROWS)
    # No change, but the compiler then knows the rows' low bits.
    rows = (step.row & -ROWS) + gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))
    return Place(work, step.head, rows[None, :], first_key, gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None], bias)


@gluon.jit
def _hide_outside_ranges(s, at, score_args, shared, n):
    """The loader has sent each row's start and width. Unsigned, a label before the start is past any width."""
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, s.type.layout)
    start, width = slot(shared.ranges, 2 * n).load(BY_COLUMN), slot(shared.ranges, 2 * n + 1).load(BY_COLUMN)
    inside = (labels_of(at, score_args) - start[None, :]).to(gl.uint32) < width[None, :].to(gl.uint32)
    return gl.where(inside, s, float("-inf"))


@gluon.jit
def finish_scores(products, shared, n, work, step, scoring, HALF: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """The scores of one `HALF` of the keys, after the options and any masks. Also their gain, and their place."""
    ROWS: gl.constexpr = products.shape[1]
    scale, score_args = scoring
    first_key = work.first + 64 * HALF
    s = scores(products, scale, F)
    bias = slot(shared.bias, 2 * n + HALF).permute((1, 0)).load(s.type.layout) if F.bias_tiles else ()
    at = place_of(work, step, first_key, bias, ROWS)
    s, gain = modify(s, at, score_args, True, MODS, F)
    if step.masked != 0:
        # They are found here, so that they hold no register between masks.
        keys = gl.arange(0, 64, gl.SliceLayout(1, s.type.layout)) ^ opaque_zero(n)
        s = mask_rows(s, first_key + keys, step.row, gl.arange(0, ROWS, gl.SliceLayout(0, s.type.layout)), work, F)
        if F.ranges:
            s = _hide_outside_ranges(s, at, score_args, shared, n)
        if F.bias_tiles or MODS.custom:
            s = gl.where(at.rows < work.q.length, s, float("-inf"))
    return hide_by_bits(s, at, score_args, step.slot, 64, F), gain, at


@gluon.jit
def store_keys(tensor, staging, gradient, work, origin, first_key, column, WIDTH: gl.constexpr, F: gl.constexpr):
    """Store chunks of the dK or dV of 64 keys: through `staging`, or a split's to its scratch, from `origin`."""
    cleared = ()  # type: tuple[Any, ...]
    for i in gl.static_range(gl.constexpr(len(gradient))):
        chunk, keys = gradient[i], first_key + gl.arange(0, 64, gl.SliceLayout(1, gradient[i].type.layout))
        if first_key + 64 > work.kv.length:
            chunk = clear_rows(chunk, keys < work.kv.length)
        if F.split:
            columns = i * gradient[0].shape[1] + gl.arange(0, chunk.shape[1], gl.SliceLayout(0, chunk.type.layout))
            store_split(tensor, origin + keys, column + columns, chunk, keys < work.kv.size, WIDTH)
        cleared += (chunk,)
    if not F.split:
        send_chunks(tensor, work, work.kv, first_key, column, staging, cleared)


@gluon.jit
def send_gradient(tensor, staging, gradient, factor, shared, m, key, F: gl.constexpr):
    """Of work tile `m`, which it reads again, so that this held no registers meanwhile.

    If the `staging` has one chunk for the gradient's two, they take it in turn.
    """
    WIDTH: gl.constexpr = padded_columns_of(gradient)
    work, extras = receive_work_tile(shared.work_ring, shared.work_tiles, m)
    gradient = [chunk * factor for chunk in gradient]
    if F.split or len(staging) == len(gradient):
        store_keys(tensor, staging, gradient, work, extras[1], work.first + key, 0, WIDTH, F)
    else:
        store_keys(tensor[:1], staging, gradient[:1], work, extras[1], work.first + key, 0, WIDTH, F)
        tma_store_wait(0)
        barrier()
        narrower = (staging[0].slice(0, gradient[1].shape[1], 1),)
        store_keys(tensor[1:], narrower, gradient[1:], work, 0, work.first + key, gradient[0].shape[1], WIDTH, F)
