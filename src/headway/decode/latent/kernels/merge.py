"""Join sequences' splits by their LSEs, on Hopper."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from headway.blocks.hopper import barrier
from headway.blocks.pipeline import any_reaches, opaque
from headway.decode.latent.kernels.instructions import exchange, log2
from headway.decode.latent.kernels.schedule import find_share, reciprocal, slot_of, split_lses, store_lse, store_output
from headway.decode.latent.kernels.tokens import store_rows, store_statistics, tokens_of

# The bits of 1024. Below that, a base-2 LSE is rounded too little to show in a 16-bit output.
_COARSE = gl.constexpr(127 + 10 << 23)


@gluon.jit
def _read_splits(results, share, count, rows, columns, first_split, DEPTH: gl.constexpr, ENDING: gl.constexpr):
    """The LSEs and values of `DEPTH` splits for each thread, all in flight together. By token, an LSE has two terms."""
    lses = ()  # type: tuple[gl.tensor, ...]
    log_sums = ()  # type: tuple[gl.tensor, ...]
    values = ()  # type: tuple[gl.tensor, ...]
    splits, origin = (
        gl.where(rows < count, share.splits - first_split, 0),
        (share.first_run + first_split) * count + rows,
    )
    for i in gl.static_range(DEPTH):
        place = slot_of(results, share, first_split) * count + rows if i == 0 else origin + i * count
        place, live = place.to(gl.uint32).to(gl.int64), i < splits
        lses += (gl.load(split_lses(results) + 2 * place, live, float("-inf")),)
        if ENDING.by_token:
            log_sums += (gl.load(split_lses(results) + 2 * place + 1, live, 0.0),)
        values += (gl.load(results.splits + place[:, None] * 512 + columns, live[:, None], 0.0),)
    barrier()  # or ptxas saves registers by reading the splits one after another
    return lses, log_sums, values


@gluon.jit
def _join_exactly(results, share, count, rows, columns, row_max, coarse, LAYOUT: gl.constexpr):
    """The sums again, with what rounding took from each LSE: beside a huge score, that is its whole sum of weights.

    This is rare, and there are no registers to spare, so it takes one split at a time.
    """
    row_sum, out = gl.zeros_like(row_max), gl.zeros(columns.shape, gl.float32, LAYOUT)
    for split in range(share.splits):
        place, live = (slot_of(results, share, split) * count + rows).to(gl.int64), rows < count
        cells = split_lses(results) + 2 * place
        weight = gl.exp2(gl.load(cells, live, float("-inf")) - row_max + gl.load(cells + 1, live & coarse, 0.0))
        values = gl.load(results.splits + place[:, None] * 512 + columns, live[:, None], 0.0)
        row_sum, out = row_sum + weight, out + values * weight[:, None]
    return row_sum, out


@gluon.jit
def _join(queries, results, share, tokens, DEPTH: gl.constexpr, ENDING: gl.constexpr, BESIDE: gl.constexpr):
    """A thread reads 16 bytes eight times: from `DEPTH` splits of one row. With more splits, `2 ** level` lanes do."""
    THREADS: gl.constexpr = 32 * gl.num_warps()
    OWNERS: gl.constexpr = 8 * DEPTH  # of a row
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [gl.num_warps(), 1], [1, 0])
    count, level = queries.count * queries.heads, 0
    if DEPTH == 8:
        for i in gl.static_range(5):
            level += (share.splits > DEPTH << i).to(gl.int32)
    width, stride = 32 >> level, share.workers * THREADS
    own = gl.arange(0, 512 // OWNERS, gl.SliceLayout(0, LAYOUT))
    # Beside the decoding kernel there is time to bring the code into cache, by a first round with every row masked.
    for first in range(share.worker * THREADS - (stride if BESIDE else 0), count * OWNERS << level, stride):
        # What follows from these would otherwise be kept through the loop, and spill.
        threads = opaque(gl.arange(0, THREADS, gl.SliceLayout(1, LAYOUT)))
        group = (threads & 31) >> 5 - level
        owner = (first + threads >> 5) * width + (threads & width - 1)
        rows = gl.where(first >= 0, owner // OWNERS, count)
        columns = (owner[:, None] & OWNERS - 1) * 8 + (own // 8 * (8 * OWNERS) + own % 8)[None, :]
        if first >= 0:
            gdc_wait()
        lses, log_sums, values = _read_splits(results, share, count, rows, columns, group * DEPTH, DEPTH, ENDING)
        row_max = lses[0]
        for i in gl.static_range(1, DEPTH):
            row_max = gl.maximum(row_max, lses[i])
        for step in range(level):
            row_max = gl.maximum(row_max, exchange(row_max, width << step))
        finite = gl.where(row_max == float("-inf"), 0.0, row_max)
        row_sum, out = gl.zeros_like(row_max), gl.zeros(columns.shape, gl.float32, LAYOUT)
        for i in gl.static_range(DEPTH):
            weight = gl.exp2(lses[i] - finite + log_sums[i] if ENDING.by_token else lses[i] - finite)
            row_sum, out = row_sum + weight, out + values[i] * weight[:, None]
        for step in range(level):
            row_sum, out = row_sum + exchange(row_sum, width << step), out + exchange(out, width << step)
        if not ENDING.by_token:
            size = gl.abs(finite).to(gl.int32, bitcast=True)
            if any_reaches(gl.join(size, size), _COARSE):
                row_sum, out = _join_exactly(results, share, count, rows, columns, finite, size >= _COARSE, LAYOUT)
        # All groups now hold the result. A row past the last is not stored, which leaves it to the first group.
        rows = gl.where(group == 0, rows, count)
        if ENDING.by_token:
            kept = store_statistics(queries, results, tokens, -1, rows, row_max, row_sum, ENDING)
            out *= (reciprocal(row_sum) * kept)[:, None]
            store_rows(queries, results, tokens, -1, rows[:, None], columns, out, 512)
        else:
            out *= reciprocal(row_sum)[:, None]
            store_output(queries, results, share.sequence, -1, rows[:, None], columns, out, 512)
            rows = gl.where(owner & OWNERS - 1 == 0, rows, count)
            store_lse(queries, results, share.sequence, -1, rows, row_max, log2(row_sum))


@gluon.jit
def merge_hopper(queries, batch, results, runs, CUT: gl.constexpr, ENDING: gl.constexpr, BESIDE: gl.constexpr):
    """The programs of a sequence's later runs merge its splits, 256 at most, in one round trip to memory.

    The launch overlaps the decoding kernel. A program that fits `BESIDE` one of that kernel's has found its share by
    the time that it ends. That kernel does not overlap the one before it, so the batch is already in memory.
    """
    lanes = gl.arange(0, CUT.lanes, gl.BlockedLayout([CUT.lanes // 32], [32], [gl.num_warps()], [0]))
    share = find_share(batch, runs, lanes, CUT)
    if share.workers == 0:
        if gl.program_id(0) == 0:  # some program must wait, or later work could overtake the decoding kernel
            gdc_wait()
    else:
        tokens = tokens_of(queries, batch, share.sequence, CUT)
        if share.splits == 2:
            _join(queries, results, share, tokens, 2, ENDING, BESIDE)
        elif share.splits <= 4:
            _join(queries, results, share, tokens, 4, ENDING, BESIDE)
        else:
            _join(queries, results, share, tokens, 8, ENDING, BESIDE)
