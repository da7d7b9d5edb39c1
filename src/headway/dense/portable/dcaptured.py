"""The gradients of the tensors that a user's score function reads, on any back end."""

import triton
import triton.language as tl

from headway.blocks.dropout import score_gradient
from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.products import dots
from headway.blocks.rows import backward_statistics, load_row_statistics
from headway.blocks.softmax import weights
from headway.blocks.tiles import flat_row, locate
from headway.blocks.views import load_keys, load_rows, row_pointers
from headway.dense.portable.scores import scores_by_row


@triton.jit
def captured_gradients(
    Q,
    K,
    V,
    DOUT,
    LSE,
    DELTA,
    sums,
    peaks,
    units,
    batch,
    order,
    scale,
    STAGE: tl.constexpr,
    BEFORE: tl.constexpr,
    CUSTOM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    W: tl.constexpr,
    F: tl.constexpr,
):
    """A program owns `ROWS` rows of one head. It finds each tile's dS again, and adds it where elements were read.

    `BEFORE` are the options ahead of the user's function, and `CUSTOM` that function and the one that does the adding.
    """
    follow(F.overlap)
    work, args = locate(tl.program_id(0), order, batch, ROWS, False, F), batch.score_args
    rows = work.first + tl.arange(0, ROWS)
    live = rows < work.q.length
    q = load_rows(row_pointers(Q, work.entry, work.head, work.q.start + rows), live, W.dim, W.width, F.fp8)
    dout = load_rows(row_pointers(DOUT, work.entry, work.head, work.q.start + rows), live, W.v_dim, W.v_width, F.fp8)
    lse, delta = load_row_statistics(LSE, DELTA, flat_row(batch, work, work.head, rows), live)
    level, delta = backward_statistics(lse, delta, F)
    block_range = key_range(work, work.first, args, ROWS, KEYS, F)
    for i in range(block_range.steps.end - block_range.steps.start):
        tile = tile_at(block_range, block_range.steps.start + i, KEYS, F)
        keys = tile * KEYS + tl.arange(0, KEYS)
        k, v = load_keys(K, V, work, work.head // batch.group, keys, keys < work.kv.length, W, F)
        s, _gain, at = scores_by_row(q, k, work, rows, block_range, tile, scale, args, True, BEFORE, F)
        modified = tl.where(s == float("-inf"), s, CUSTOM.functions[0](s, at, args.mods, True, F)[0])
        p = weights(modified, level[:, None], scale, True)
        ds = score_gradient(p, dots(dout, v), delta[:, None], at, args, F)
        CUSTOM.functions[1](s, at, args.mods, ds, sums, peaks, units, STAGE, F)
