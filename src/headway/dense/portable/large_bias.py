"""The first kernel of a backward with a bias or in float32, for rows with huge scores, as from a bias of -1e9.

Float32 cannot add the logarithm of such a row's sum to its largest score, so weights found from its LSE do not sum to
1. Every gradient is linear in the row's dout and dlse. This finds the maximum and the sum again, and gives the other
kernels the maximum for an LSE, with dout and dlse divided by the sum. All other rows are copied as they are.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.masking import key_range, tile_at
from headway.blocks.overlap import follow
from headway.blocks.softmax import log_sum_exp, softmax_step
from headway.blocks.tiles import flat_row, locate
from headway.blocks.views import load_rows, row_pointers, store_rows
from headway.call.arguments import HUGE_LSE
from headway.dense.portable.scores import scores_by_row

_HUGE = tl.constexpr(HUGE_LSE)


class Upstream(NamedTuple):
    dout: Any
    lse: Any
    dlse: Any


@triton.jit
def _sums(Q, K, batch, work, rows, scale, KEYS: tl.constexpr, W: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr):
    """Each row's largest score, and the sum of its weights measured from that."""
    ROWS: tl.constexpr = rows.shape[0]
    q = load_rows(row_pointers(Q, work.entry, work.head, work.q.start + rows), rows < work.q.length, W.dim, W.width, 0)
    row_max, row_sum = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    if F.sinks:
        row_max, row_sum = tl.maximum(row_max, tl.load(batch.score_args.sinks + work.head).to(tl.float32)), row_sum + 1
    block_range = key_range(work, work.first, batch.score_args, ROWS, KEYS, F)
    for i in range(block_range.steps.end - block_range.steps.start):
        tile = tile_at(block_range, block_range.steps.start + i, KEYS, F)
        keys = tile * KEYS + tl.arange(0, KEYS)
        pointers = row_pointers(K, work.entry, work.head // batch.group, work.kv.start + keys)
        k = load_rows(pointers, keys < work.kv.length, W.dim, W.width, 0)
        s = scores_by_row(q, k, work, rows, block_range, tile, scale, batch.score_args, True, MODS, F)[0]
        p, row_max, rescale = softmax_step(s, row_max, scale, True, True)
        row_sum = row_sum * rescale + tl.sum(p, 1)
    return row_max, row_sum


@triton.jit
def level_rows(
    Q,
    K,
    given,
    levelled,
    has_dlse,
    batch,
    order,
    scale,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    W: tl.constexpr,
    MODS: tl.constexpr,
    F: tl.constexpr,
):
    """A program owns `ROWS` rows of one head. It reads no key unless one of them has a huge LSE."""
    follow(F.overlap)
    work = locate(tl.program_id(0), order, batch, ROWS, False, F)
    rows = work.first + tl.arange(0, ROWS)
    stored, flat, at = rows < work.q.size, flat_row(batch, work, work.head, rows), work.q.start + rows
    lse, divisor = tl.load(given.lse + flat, stored, 0.0), tl.full([ROWS], 1.0, tl.float32)
    dout = load_rows(row_pointers(given.dout, work.entry, work.head, at), stored, W.v_dim, W.v_width, 0)
    huge = (rows < work.q.length) & (tl.abs(lse) >= _HUGE) & (lse != float("-inf"))
    if tl.max(huge.to(tl.int32), 0) != 0:
        row_max, row_sum = _sums(Q, K, batch, work, rows, scale, KEYS, W, MODS, F)
        own = log_sum_exp(row_max, tl.where(row_sum > 0, row_sum, 1.0), scale, True)
        # An LSE that was merged over more keys than these must stay.
        huge &= tl.abs(own - tl.where(huge, lse, 0.0)) <= tl.abs(lse) * 2.0**-23
        lse, divisor = tl.where(huge, row_max, lse), tl.where(huge, row_sum, 1.0)
        dout = (dout.to(tl.float32) / divisor[:, None]).to(dout.dtype)
    store_rows(row_pointers(levelled.dout, work.entry, work.head, at), dout, stored, W.v_dim)
    tl.store(levelled.lse + flat, lse, stored)
    if has_dlse != 0:
        tl.store(levelled.dlse + flat, tl.load(given.dlse + flat, stored, 0.0) / divisor, stored)
