"""Join the parts of split sequences by their LSEs, on Hopper."""

from typing import Any  # noqa: F401 (Triton compiles no annotated assignment, so the types are in comments)

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from headway.latent.kernels.instructions import exchange, log2
from headway.latent.kernels.schedule import find_share, part_lses, reciprocal, slot_of, store_lse, store_output

DEPTH = gl.constexpr(4)
"""How many parts a thread reads at once."""


@gluon.jit
def _finite(top):
    return gl.where(top == float("-inf"), 0.0, top)


@gluon.jit
def _sum_parts(queries, results, share, rows, columns, group, groups, real):
    """Each thread's online softmax over the parts `group`, `group + groups` and so on.

    A `real` round waits for the decoding kernel, but only once its addresses are ready.
    """
    top = gl.full(rows.shape, float("-inf"), gl.float32, rows.type.layout)
    total, out = gl.zeros_like(top), gl.full(columns.shape, 0.0, gl.float32, columns.type.layout)
    for first in range(0, share.parts, DEPTH * groups):
        places = ()  # type: tuple[Any, ...]
        for i in gl.static_range(DEPTH):
            parts = first + i * groups + group
            live = (parts < share.parts) & (rows < queries.count * queries.heads)
            places += ((slot_of(results, share, parts) * (queries.count * queries.heads) + rows, live),)
        if real:
            gdc_wait()
        lses = ()  # type: tuple[Any, ...]
        values = ()  # type: tuple[Any, ...]
        for i in gl.static_range(DEPTH):
            place, live = places[i][0].to(gl.uint32).to(gl.int64), places[i][1]
            lses += (gl.load(part_lses(results) + place, live, float("-inf")),)
            values += (gl.load(results.parts + place[:, None] * 512 + columns, live[:, None], 0.0),)
        new_top = top
        for i in gl.static_range(DEPTH):
            new_top = gl.maximum(new_top, lses[i])
        shrink = gl.exp2(top - _finite(new_top))
        top, total, out = new_top, total * shrink, out * shrink[:, None]
        for i in gl.static_range(DEPTH):
            weight = gl.exp2(lses[i] - _finite(top))
            total, out = total + weight, out + values[i] * weight[:, None]
    return top, total, out


@gluon.jit
def merge_hopper(queries, batch, results, CUT: gl.constexpr):
    """A thread owns eight columns of a row. A warp's lanes form groups, which share out a sequence's parts.

    More parts make more and smaller groups, so that nearly every merge takes one round trip to memory. The launch
    overlaps the decoding kernel, and a program has found its share by the time that kernel ends.
    """
    THREADS: gl.constexpr = 32 * gl.num_warps()
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [gl.num_warps(), 1], [1, 0])
    lanes = gl.arange(0, CUT.lanes, gl.BlockedLayout([CUT.lanes // 32], [32], [gl.num_warps()], [0]))
    share = find_share(batch, lanes, CUT)
    if share.workers > 0:
        level = 0
        for i in gl.static_range(4):
            level += (share.parts > DEPTH << i).to(gl.int32)
        width = 32 >> level
        threads, eight = gl.arange(0, THREADS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, 8, gl.SliceLayout(0, LAYOUT))
        group = (threads & 31) >> 5 - level
        stride = share.workers * THREADS
        # A first round with every row masked brings the code into cache while the decoding kernel still runs.
        for first in range(share.worker * THREADS - stride, queries.count * queries.heads * 64 << level, stride):
            owned, real = (first + threads >> 5) * width + (threads & width - 1), first >= 0
            rows = gl.where(real, owned >> 6, queries.count * queries.heads)
            columns = (owned[:, None] & 63) * 8 + eight[None, :]
            top, total, out = _sum_parts(queries, results, share, rows, columns, group, 1 << level, real)
            own_top = top
            for step in range(level):
                top = gl.maximum(top, exchange(top, width << step))
            weight = gl.exp2(own_top - _finite(top))
            total, out = total * weight, out * weight[:, None]
            for step in range(level):
                total, out = total + exchange(total, width << step), out + exchange(out, width << step)
            # All groups now hold the result. A row past the last is not stored, which leaves it to the first group.
            rows = gl.where(group == 0, rows, queries.count * queries.heads)
            out *= reciprocal(total)[:, None]
            store_output(queries, results, share.sequence, -1, rows[:, None], columns, out, 512)
            rows = gl.where(owned & 63 == 0, rows, queries.count * queries.heads)
            store_lse(queries, results, share.sequence, -1, rows, top + log2(total))
    elif gl.program_id(0) == 0:
        # Some program must wait, or later work on the stream could overtake the decoding kernel.
        gdc_wait()
