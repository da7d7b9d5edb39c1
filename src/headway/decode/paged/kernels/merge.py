"""Join sequences' splits."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from headway.blocks.overlap import follow
from headway.blocks.softmax import softmax_step
from headway.blocks.split_kv import ceil_div
from headway.decode.paged.kernels.pieces import MERGES, merge_list, read_piece
from headway.decode.paged.kernels.results import locate_split, split_rows, store_result
from headway.decode.paged.kernels.schedule import find_run, find_span, find_strip


@triton.jit
def _join(batch, results, kv_head, item, where, held, rows, FORM: tl.constexpr, DEPTH: tl.constexpr):
    """It reads `DEPTH` splits at once, and weighs them by their maxima as the softmax weighs keys.

    They hold so many rows. `where` has their count, the first's slot, and for the others an origin and a stride.
    """
    count, first_slot, origin, stride = where
    ROWS: tl.constexpr = rows.shape[0]
    V_WIDTH: tl.constexpr = FORM.v_width
    acc = tl.zeros([ROWS, V_WIDTH], tl.float32)
    row_max, row_sum = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(0, count, DEPTH):
        splits = first + tl.arange(0, DEPTH)[None, :]
        slots = tl.where(splits == 0, first_slot, origin + splits * stride)
        live = (splits < count) & (rows < held)[:, None]
        values, row_maxes = locate_split(results, slots, rows[:, None], FORM)
        sums = tl.load(values[:, :, None] + tl.arange(0, V_WIDTH)[None, None, :], live[:, :, None], 0.0)
        totals = tl.load(row_maxes + 1, live, 0.0)
        weights, row_max, rescale = softmax_step(tl.load(row_maxes, live, float("-inf")), row_max, 1.0, True, True)
        row_sum = row_sum * rescale + tl.sum(totals * weights, 1)
        acc = acc * rescale[:, None] + tl.sum(sums * weights[:, :, None], 1)
    rows = tl.where(rows < held, item.first_row + rows, item.room * batch.group)  # past the last
    store_result(results, batch, item, kv_head, rows, tl.arange(0, V_WIDTH), (acc, row_max, row_sum), FORM)


@triton.jit
def paged_merge(batch, results, FORM: tl.constexpr, CUT: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """The programs of a sequence's later runs divide its rows, `ROWS` at a time. A second axis adds more of them.

    With `overlap` a program finds its rows while the decoding kernel runs, and a first round, with every row masked,
    brings its code into cache.
    """
    strip = find_strip(batch, tl.arange(0, CUT.lanes), FORM, CUT)
    run = find_run(batch, strip, tl.arange(0, CUT.lanes), FORM, CUT)
    earlier = ceil_div(run.tile, run.quota)
    own = ((earlier - 1) * tl.num_programs(1) + tl.program_id(1)) * ROWS
    if (run.count > 0) & (run.tile > 0) & (own < results.split_rows):
        span = find_span(batch, strip, run.sequence, FORM, CUT)
        count, held = earlier + ceil_div(span.tiles - run.tile, run.quota), split_rows(results, batch, span.item, FORM)
        stride, first_program = (count - 1) * tl.num_programs(1) * ROWS, tl.program_id(0) - earlier * strip.count
        first = own - stride if CUT.overlap else own
        while first < held:  # in a `for` with this start and step, later Tritons lose the loads' alignment
            if CUT.overlap:
                if first >= 0:
                    gdc_wait()
            rows = tl.where(first >= 0, first, results.split_rows) + tl.arange(0, ROWS)
            where = count, 2 * first_program + 1, 2 * first_program, 2 * strip.count
            _join(batch, results, strip.kv_head, span.item, where, held, rows, FORM, DEPTH)
            first += stride
    elif CUT.overlap:
        if tl.program_id(0) == 0:  # some program must wait, or later work could overtake the decoding kernel
            gdc_wait()


@triton.jit
def merge_pieces(
    batch, queues, results, FORM: tl.constexpr, CUT: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr
):
    """After the Hopper kernel. Programs take in turn `ROWS` rows of a split item in one KV head."""
    follow(CUT.overlap)
    split = tl.load(queues.words + MERGES) * batch.kv_heads
    for task in range(tl.program_id(0), split * (CUT.rows // ROWS), tl.num_programs(0)):
        first, kv_head = task // split * ROWS, task % batch.kv_heads
        piece = read_piece(queues, tl.load(merge_list(queues) + task % split // batch.kv_heads), FORM)
        held, slot = piece.item.room * batch.group - piece.item.first_row, piece.slot * batch.kv_heads + kv_head
        if first < held:
            where = piece.count, slot, slot, batch.kv_heads
            _join(batch, results, kv_head, piece.item, where, held, first + tl.arange(0, ROWS), FORM, DEPTH)
