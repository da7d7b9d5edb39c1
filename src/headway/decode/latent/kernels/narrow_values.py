"""What the two summing warpgroups of the narrow kernel do."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from headway.blocks.hopper import barrier
from headway.blocks.pipeline import allocate_tiles, allocate_words, opaque_zero, read_words, release, slot, wait_for
from headway.blocks.weights import lifted, lowered
from headway.decode.latent.kernels.gather import my_place
from headway.decode.latent.kernels.instructions import log2
from headway.decode.latent.kernels.schedule import keys_hidden, reciprocal, store_lse, store_output
from headway.decode.latent.kernels.unpack import unpack_pair, values_per_word

# `[keys, rows]` with each row inside one warp, so that its maximum needs no barrier.
_SOFTMAX = gl.constexpr(gl.BlockedLayout([4, 1], [16, 2], [1, 8], [0, 1]))
# With so few columns `mma.sync` is quicker than `wgmma`, and runs among the instructions that unpack its operands.
_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [8, 1], [16, 8]))


@gluon.constexpr_function
def _sector_layout(rows, each):
    """An output `[rows, 512]` in which eight lanes hold whole sectors. If words have one value, lanes must trade."""
    by_row = [[1, 0], [8, 0], [16, 0]][: rows.bit_length() - 3]
    registers, lanes, warps = {
        1: ((1, 128, 256), (8, 2, 4), (16, 32, 64)),
        2: ((1, 16, 256), (2, 4, 8), (32, 64, 128)),
        4: ((1, 2, 32), (4, 8, 16), (64, 128, 256)),
    }[each]
    return gl.DistributedLinearLayout(
        [[0, column] for column in registers] + by_row,
        [[2, 0], [4, 0]] + [[0, column] for column in lanes],
        [[0, column] for column in warps],
        [],
        [rows, 512],
    )


@gluon.jit
def _add_values(sums, stages, scored, weights, n, HALF: gl.constexpr, FORM: gl.constexpr, P: gl.constexpr):
    """Half the sums, `[256, rows]`: of 256 plain values, or of one place and then another in 128 words."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, _PRODUCT, 2)
    if FORM.format == "plain" or P.once:
        values = slot(scored.latents, n).slice(256 * HALF, 256, 1).permute((1, 0)).load(OPERAND)
    else:
        PAIRS: gl.constexpr = values_per_word(FORM.format) // 2
        words = slot(stages.latents, n).slice(HALF // PAIRS * 128, 128, 1).permute((1, 0))
        values = unpack_pair(words, slot(stages.latent_scales, n), HALF % PAIRS, 0, OPERAND, FORM)
        values = gl.convert_layout(values.permute(2, 0, 1).reshape(256, 64), OPERAND, assert_trivial=True)
    return mma_v2(values, weights, sums)


@gluon.jit
def _store(queries, results, sequence, split_slot, first_row, sums, EACH: gl.constexpr):
    """In whole sectors: L2 takes as long over half a sector as over one."""
    ROWS: gl.constexpr = sums[0].shape[1]
    SECTORS: gl.constexpr = _sector_layout(ROWS, EACH)
    out = gl.join(sums[0], sums[1]).to(results.out.dtype.element_ty).permute(2, 0, 1)
    if EACH == 2:
        out = out.reshape(2, 2, 128, ROWS).permute(0, 2, 1, 3)
    elif EACH == 4:
        out = out.reshape(4, 128, ROWS).permute(1, 0, 2)
    out = gl.convert_layout(out.reshape(512, ROWS).permute(1, 0), SECTORS, assert_trivial=EACH > 1)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SECTORS))
    columns = gl.arange(0, 512, gl.SliceLayout(0, SECTORS))
    store_output(queries, results, sequence, split_slot, rows[:, None], columns[None, :], out, 512)


@gluon.jit
def _receive_segment(segments, m):
    wait_for(segments.ring.full, m)
    words = read_words(slot(segments.words, m))
    barrier()
    release(segments.ring, m)
    return words


@gluon.jit
def weigh_values(queries, CACHE_SCALE, results, rings, FORM: gl.constexpr, CUT: gl.constexpr, P: gl.constexpr):
    """The online softmax over each tile's scores, and the sum of its values."""
    segments, stages, scored = rings
    ROWS: gl.constexpr = CUT.rows
    weights = allocate_tiles(stages.latents.dtype, 1, ROWS, 64).index(0).permute((1, 0))
    factors = allocate_words(gl.float32, 1, ROWS).index(0)
    cache_scale = gl.load(CACHE_SCALE) if FORM.format == "fp8" else 1.0
    first_row = my_place(queries, CUT)[1]
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(0, _SOFTMAX))
    keys, hidden = gl.arange(0, 64, gl.SliceLayout(1, _SOFTMAX)), keys_hidden(queries, rows)
    m, n = 0, 0
    tiles, sequence, left, split_slot = _receive_segment(segments, m)
    while tiles > 0:
        row_max = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(0, _SOFTMAX))
        row_sum, zeros = gl.zeros_like(row_max), gl.zeros([256, ROWS], gl.float32, _PRODUCT)
        sums, seen = (zeros, zeros), left - hidden
        for _ in range(tiles):
            wait_for(scored.ring.full, n)
            s = slot(scored.halves[0], n).load(_SOFTMAX) + slot(scored.halves[1], n).load(_SOFTMAX)
            s = gl.where(keys[:, None] < seen[None, :], s, float("-inf"))
            new_max = gl.maximum(row_max, gl.max(s, 0))
            finite = gl.where(new_max == float("-inf"), 0.0, new_max)
            p, rescale = gl.exp2(s - finite[None, :]), gl.exp2(row_max - finite)
            factors.store(rescale)
            weights.store(lifted(p, weights.dtype).to(weights.dtype))
            barrier()
            row_max, row_sum, seen = new_max, row_sum * rescale + gl.sum(p, 0), seen - 64
            rescales = factors.load(gl.SliceLayout(0, _PRODUCT))[None, :]
            by_key = weights.load(gl.DotOperandLayout(1, _PRODUCT, 2))
            first = _add_values(sums[0] * rescales, stages, scored, by_key, n, 0, FORM, P)
            sums = first, _add_values(sums[1] * rescales, stages, scored, by_key, n, 1, FORM, P)
            barrier()
            if not P.once:
                release(stages.ring, n)
            release(scored.ring, n)
            n += 1
        factors.store(lowered(reciprocal(row_sum), weights.dtype) * cache_scale)
        barrier()
        norms = factors.load(gl.SliceLayout(0, _PRODUCT))[None, :]
        sums, late = (sums[0] * norms, sums[1] * norms), opaque_zero(n)  # or the addresses are found early, and spill
        _store(queries, results, sequence, split_slot, first_row + late, sums, values_per_word(FORM.format))
        store_lse(queries, results, sequence, split_slot, rows + late, row_max, log2(row_sum))
        m += 1
        tiles, sequence, left, split_slot = _receive_segment(segments, m)
