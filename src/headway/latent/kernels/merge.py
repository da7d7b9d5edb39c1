"""Join the parts of split sequences by their LSEs, on Hopper."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from headway.device.hopper import barrier
from headway.latent.kernels.instructions import exchange, log2
from headway.latent.kernels.schedule import find_share, part_lses, reciprocal, slot_of, store_lse, store_output


@gluon.jit
def _read_parts(results, share, count, rows, columns, first_part, DEPTH: gl.constexpr):
    """The LSEs and values of `DEPTH` parts for each thread, all in flight together."""
    lses = ()  # type: tuple[gl.tensor, ...]
    values = ()  # type: tuple[gl.tensor, ...]
    parts, origin = gl.where(rows < count, share.parts - first_part, 0), (share.first_run + first_part) * count + rows
    for i in gl.static_range(DEPTH):
        place = slot_of(results, share, first_part) * count + rows if i == 0 else origin + i * count
        place, live = place.to(gl.uint32).to(gl.int64), i < parts
        lses += (gl.load(part_lses(results) + place, live, float("-inf")),)
        values += (gl.load(results.parts + place[:, None] * 512 + columns, live[:, None], 0.0),)
    barrier()  # or ptxas saves registers by reading the parts one after another
    return lses, values


@gluon.jit
def _join(queries, results, share, DEPTH: gl.constexpr):
    """A thread reads 16 bytes eight times: from `DEPTH` parts of one row. With more parts, `2 ** level` lanes do."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    OWNERS: gl.constexpr = 8 * DEPTH  # of a row
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [gl.num_warps(), 1], [1, 0])
    count, level = queries.count * queries.heads, 0
    if DEPTH == 8:
        for i in gl.static_range(5):
            level += (share.parts > DEPTH << i).to(gl.int32)
    width, stride = 32 >> level, share.workers * THREADS
    threads = gl.arange(0, THREADS, gl.SliceLayout(1, LAYOUT))
    own = gl.arange(0, 512 // OWNERS, gl.SliceLayout(0, LAYOUT))
    group = (threads & 31) >> 5 - level
    # A first round with every row masked brings the code into cache while the decoding kernel still runs.
    for first in range(share.worker * THREADS - stride, count * OWNERS << level, stride):
        owner = (first + threads >> 5) * width + (threads & width - 1)
        rows = gl.where(first >= 0, owner // OWNERS, count)
        columns = (owner[:, None] & OWNERS - 1) * 8 + (own // 8 * (8 * OWNERS) + own % 8)[None, :]
        if first >= 0:
            gdc_wait()
        lses, values = _read_parts(results, share, count, rows, columns, group * DEPTH, DEPTH)
        top = lses[0]
        for i in gl.static_range(1, DEPTH):
            top = gl.maximum(top, lses[i])
        for step in range(level):
            top = gl.maximum(top, exchange(top, width << step))
        finite = gl.where(top == float("-inf"), 0.0, top)
        total, out = gl.zeros_like(top), gl.zeros(columns.shape, gl.float32, LAYOUT)
        for i in gl.static_range(DEPTH):
            weight = gl.exp2(lses[i] - finite)
            total, out = total + weight, out + values[i] * weight[:, None]
        for step in range(level):
            total, out = total + exchange(total, width << step), out + exchange(out, width << step)
        # All groups now hold the result. A row past the last is not stored, which leaves it to the first group.
        rows = gl.where(group == 0, rows, count)
        store_output(
            queries, results, share.sequence, -1, rows[:, None], columns, out * reciprocal(total)[:, None], 512
        )
        rows = gl.where(owner & OWNERS - 1 == 0, rows, count)
        store_lse(queries, results, share.sequence, -1, rows, top + log2(total))


@gluon.jit
def merge_hopper(queries, batch, results, CUT: gl.constexpr):
    """The programs of a sequence's later runs merge its parts, 256 at most, in one round trip to memory.

    The launch overlaps the decoding kernel, and a program has found its share by the time that kernel ends.
    """
    lanes = gl.arange(0, CUT.lanes, gl.BlockedLayout([CUT.lanes // 32], [32], [gl.num_warps()], [0]))
    share = find_share(batch, lanes, CUT)
    if share.workers == 0:
        if gl.program_id(0) == 0:  # some program must wait, or later work could overtake the decoding kernel
            gdc_wait()
    elif share.parts == 2:
        _join(queries, results, share, 2)
    elif share.parts <= 4:
        _join(queries, results, share, 4)
    else:
        _join(queries, results, share, 8)
