"""Join the parts of split sequences."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from headway.dense.paged.kernels.results import locate_part, store_result
from headway.dense.paged.kernels.schedule import ceil_div, find_run, find_span, find_strip
from headway.device.softmax import softmax_step


@triton.jit
def _join(batch, results, strip, sequence, first_program, count, rows, FORM: tl.constexpr, DEPTH: tl.constexpr):
    """It reads `DEPTH` parts at once, and weighs them by their top scores as the softmax weighs keys."""
    ROWS: tl.constexpr = rows.shape[0]
    V_WIDTH: tl.constexpr = FORM.v_width
    acc = tl.zeros([ROWS, V_WIDTH], tl.float32)
    top, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(0, count, DEPTH):
        parts = first + tl.arange(0, DEPTH)[None, :]
        slots = 2 * (first_program + parts * strip.count) + (parts == 0).to(tl.int32)
        live = (parts < count) & (rows < results.part_rows)[:, None]
        values, tops = locate_part(results, slots, rows[:, None], FORM)
        sums = tl.load(values[:, :, None] + tl.arange(0, V_WIDTH)[None, None, :], live[:, :, None], 0.0)
        totals = tl.load(tops + 1, live, 0.0)
        weights, top, shrink = softmax_step(tl.load(tops, live, float("-inf")), top, 1.0, True, True)
        total = total * shrink + tl.sum(totals * weights, 1)
        acc = acc * shrink[:, None] + tl.sum(sums * weights[:, :, None], 1)
    rows = tl.where(rows < results.part_rows, strip.first_row + rows, batch.queries * batch.group)  # past the last
    store_result(results, batch, sequence, strip.kv_head, rows, (acc, top, total), FORM)


@triton.jit
def paged_merge(batch, results, FORM: tl.constexpr, CUT: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """The programs of a sequence's later runs divide its rows, `ROWS` at a time. A second axis adds more of them.

    With `overlap` a program finds its rows while the decoding kernel runs, and a first round, with every row masked,
    brings its code into cache.
    """
    strip = find_strip(batch, CUT)
    run = find_run(batch, strip, FORM, CUT)
    earlier = ceil_div(run.tile, run.quota)
    own = ((earlier - 1) * tl.num_programs(1) + tl.program_id(1)) * ROWS
    if (run.count > 0) & (run.tile > 0) & (own < results.part_rows):
        count = earlier + ceil_div(find_span(batch, strip, run.sequence, FORM, CUT).tiles - run.tile, run.quota)
        stride, first_program = (count - 1) * tl.num_programs(1) * ROWS, tl.program_id(0) - earlier * strip.count
        for first in range(own - stride if CUT.overlap else own, results.part_rows, stride):
            if CUT.overlap:
                if first >= 0:
                    gdc_wait()
            rows = tl.where(first >= 0, first, results.part_rows) + tl.arange(0, ROWS)
            _join(batch, results, strip, run.sequence, first_program, count, rows, FORM, DEPTH)
    elif CUT.overlap:
        if tl.program_id(0) == 0:  # some program must wait, or later work could overtake the decoding kernel
            gdc_wait()
