"""The forward for `mma.sync`."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import slot_in, tile_in, times_rows
from headway.blocks.dropout import drop
from headway.blocks.hopper import barrier, commit_copies, wait_for_copies
from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.rows import finish_rows
from headway.blocks.softmax import softmax_step
from headway.blocks.tiles import locate
from headway.dense.ampere.tiles import (
    add_product,
    allocate_heads,
    dots,
    fetch_rows,
    no_sums,
    operand_layout,
    result_layout,
    store_sums,
)
from headway.dense.common.scores import finish_by_row
from headway.dense.common.splits import origin_of, share, store_lse


class Forward(NamedTuple):
    """K and V each have a ring of so many `stages`."""

    rows: int
    keys: int
    stages: int
    width: int
    v_width: int
    hold_q: bool


@gluon.jit
def _fetch(view, ring, work, kv_head, block_range, n, DIM: gl.constexpr, F: gl.constexpr):
    """Step `n`'s tile, as one group of copies, which is empty past the last step."""
    KEYS: gl.constexpr = ring[0].shape[1]
    if block_range.steps.start + n < block_range.steps.end:
        first = tile_at(block_range, block_range.steps.start + n, KEYS, F) * KEYS
        fetch_rows(view, work, work.kv, kv_head, first, slot_in(ring, n), DIM)
    commit_copies()


@gluon.jit
def ampere_forward(
    Q, K, V, OUT, LSE, batch, order, scale, P: gl.constexpr, W: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """A program owns some rows of one head, and each warp its share of those. Tiles of K and V come in turn.

    As one is taken up, the slot of the one before it is filled again.
    """
    ROWS: gl.constexpr = P.rows
    KEYS: gl.constexpr = P.keys
    STAGES: gl.constexpr = P.stages
    LAYOUT: gl.constexpr = result_layout(gl.num_warps(), gl.num_warps())
    q = tile_in(allocate_heads(Q, 1, ROWS, P.width), 0)
    k, v = allocate_heads(K, STAGES, KEYS, P.width), allocate_heads(V, STAGES, KEYS, P.v_width)
    follow(F.overlap)
    work, args = locate(gl.program_id(0), order, batch, ROWS, False, F), batch.score_args
    fetch_rows(Q, work, work.q, work.head, work.first, q, W.dim)
    block_range = share(key_range(work, work.first, args, ROWS, KEYS, F), work, order, F)
    kv_head = work.head // batch.group
    for i in gl.static_range(STAGES):
        _fetch(K, k, work, kv_head, block_range, i, W.dim, F)
        if i < STAGES - 1:
            _fetch(V, v, work, kv_head, block_range, i, W.v_dim, F)
    if P.hold_q:
        wait_for_copies(2 * STAGES - 2)
        barrier()
        q = (q[0].load(operand_layout(0, LAYOUT)),) + ((q[1].load(operand_layout(0, LAYOUT)),) if len(q) > 1 else ())

    rows = work.first + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, KEYS, gl.SliceLayout(0, LAYOUT))
    row_max = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(1, LAYOUT))
    # Each of a row's four threads keeps its own sum, and they are joined only at the end.
    totals = gl.sum(gl.sum(gl.zeros([ROWS, KEYS], gl.float32, LAYOUT).reshape(ROWS, KEYS // 8, 4, 2), 3), 1)
    acc = no_sums(ROWS, P.v_width, LAYOUT)
    for n in range(block_range.steps.end - block_range.steps.start):
        tile = tile_at(block_range, block_range.steps.start + n, KEYS, F)
        wait_for_copies(2 * STAGES - 2)
        barrier()
        _fetch(V, v, work, kv_head, block_range, n + STAGES - 1, W.v_dim, F)
        products = dots(q, slot_in(k, n), LAYOUT)
        s, _gain, at = finish_by_row(products, work, rows, columns, block_range, tile, scale, args, None, MODS, F)
        wait_for_copies(2 * STAGES - 2)
        barrier()
        _fetch(K, k, work, kv_head, block_range, n + STAGES, W.dim, F)
        p, row_max, rescale = softmax_step(s, row_max, scale, F.scaled, True)
        totals = times_rows((totals,), rescale)[0] + gl.sum(gl.sum(p.reshape(ROWS, KEYS // 8, 4, 2), 3), 1)
        p = gl.convert_layout(drop(p, at, args, F).to(k[0].dtype), operand_layout(0, LAYOUT), assert_trivial=True)
        acc = add_product(times_rows(acc, rescale), p, slot_in(v, n), LAYOUT)
    wait_for_copies(0)
    barrier()

    row_sum = gl.convert_layout(gl.sum(totals, 1), gl.SliceLayout(1, LAYOUT))
    factor, lse = finish_rows(row_max, row_sum, row_sum, rows < work.q.length, scale, work.head, args, F)
    origin = origin_of(batch, work, order, False, F)
    store_sums(OUT, acc, factor[:, None], work, work.q, origin, W.v_dim, W.v_width, F)
    store_lse(LSE, origin + rows, lse, row_max, row_sum, scale, rows < work.q.size, F)
