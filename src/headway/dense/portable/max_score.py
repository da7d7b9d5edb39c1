"""Each row's largest score, on any back end. A forward's running maximum may be an anchor, or one split's."""

import triton
import triton.language as tl

from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.rows import descale
from headway.blocks.tiles import flat_row, locate
from headway.blocks.views import load_rows, row_pointers
from headway.dense.portable.scores import scores_by_row


@triton.jit
def max_scores(
    Q,
    K,
    MAX_SCORE,
    batch,
    order,
    scale,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    W: tl.constexpr,
    MODS: tl.constexpr,
    F: tl.constexpr,
):
    """A program owns `ROWS` rows of one head. A NaN among a row's scores gives NaN."""
    follow(F.overlap)
    work, args = locate(tl.program_id(0), order, batch, ROWS, False, F), batch.score_args
    rows, kv_head = work.first + tl.arange(0, ROWS), work.head // batch.group
    live = rows < work.q.length
    q = load_rows(row_pointers(Q, work.entry, work.head, work.q.start + rows), live, W.dim, W.width, F.fp8)
    if F.fp8 != 0:
        scale *= descale(args, work, kv_head, 0) * descale(args, work, kv_head, 1)
    largest = tl.full([ROWS, KEYS], float("-inf"), tl.float32)
    block_range = key_range(work, work.first, args, ROWS, KEYS, F)
    for i in range(block_range.steps.end - block_range.steps.start):
        tile = tile_at(block_range, block_range.steps.start + i, KEYS, F)
        keys = tile * KEYS + tl.arange(0, KEYS)
        pointers = row_pointers(K, work.entry, kv_head, work.kv.start + keys)
        k = load_rows(pointers, keys < work.kv.length, W.dim, W.width, F.fp8)
        s = scores_by_row(q, k, work, rows, block_range, tile, scale, args, True, MODS, F)[0]
        largest = tl.where((s > largest) | (s != s), s, largest)
    row_max = tl.where(tl.max((largest != largest).to(tl.int32), 1) != 0, float("nan"), tl.max(largest, 1))
    if not F.scaled:
        row_max *= scale
    if F.bias and not F.short_bias:
        live &= ~(row_max <= args.mods.bias.hiding)
    cells = MAX_SCORE + flat_row(batch, work, work.head, rows)
    tl.store(cells, tl.where(live, row_max, float("-inf")), rows < work.q.size)
