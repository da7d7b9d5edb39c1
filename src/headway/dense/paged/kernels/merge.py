"""Join the parts of split sequences."""

import triton
import triton.language as tl

from headway.dense.paged.kernels.results import locate_note, locate_part, store_result
from headway.dense.paged.kernels.schedule import find_strip
from headway.device.softmax import softmax_step


@triton.jit
def paged_merge(batch, results, FORM: tl.constexpr, CUT: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    """Program `(i, j)` owns the `j`th `ROWS` rows of the sequence that decoding program `i` began and did not finish.

    It reads `DEPTH` parts at once, and weighs them by their top scores as the softmax weighs keys.
    """
    V_WIDTH: tl.constexpr = FORM.v_width
    note = locate_note(results, FORM)
    sequence, count = tl.load(note), tl.load(note + 1)
    if count > 0:
        strip, rows = find_strip(batch, CUT), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
        acc = tl.zeros([ROWS, V_WIDTH], tl.float32)
        top, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        for first in range(0, count, DEPTH):
            parts = first + tl.arange(0, DEPTH)[None, :]
            slots = 2 * (tl.program_id(0) + parts * strip.count) + (parts == 0).to(tl.int32)
            live = (parts < count) & (rows < results.part_rows)[:, None]
            values, tops = locate_part(results, slots, rows[:, None], FORM)
            sums = tl.load(values[:, :, None] + tl.arange(0, V_WIDTH)[None, None, :], live[:, :, None], 0.0)
            totals = tl.load(tops + 1, live, 0.0)
            weights, top, shrink = softmax_step(tl.load(tops, live, float("-inf")), top, 1.0, True, True)
            total = total * shrink + tl.sum(totals * weights, 1)
            acc = acc * shrink[:, None] + tl.sum(sums * weights[:, :, None], 1)
        store_result(results, batch, sequence, strip.kv_head, strip.first_row + rows, (acc, top, total), FORM)
