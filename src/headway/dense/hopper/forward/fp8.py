"""What a warpgroup of the Hopper forward does with a work tile of fp8 inputs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import by_row, side_by_side
from headway.blocks.dropout import drop
from headway.blocks.hopper import warpgroup_mma, warpgroup_mma_wait
from headway.blocks.pipeline import accumulator_layout, finish_first, release, slot, wait_for
from headway.blocks.rows import scores
from headway.blocks.softmax import LOG2E
from headway.dense.hopper.forward.mainloop import start_scores
from headway.dense.hopper.forward.transpose_v import in_operand_order
from headway.dense.hopper.row_tiles import Sums, finish_scores

# The largest weight of a row in a tile is 2 ** _LIFT, which leaves the small ones more of fp8's short range.
_LIFT = gl.constexpr(8.0)
# A tile's level is at most this far under its row's maximum, in base 2, so that the sums stay in float32's range.
_DEEPEST = gl.constexpr(64.0)


@gluon.jit
def _to_ten_bits(x):
    return gl.where(x == x, (x.to(gl.int32, bitcast=True) + 0x2000 & -0x4000).to(gl.float32, bitcast=True), x)


@gluon.jit
def _weights(s, row_max, rate, F: gl.constexpr):
    """The largest must be a power of two. A raw product has 14 bits and its `rate` 10, so one FMA is exact for it."""
    if F.scaled:
        return gl.exp2((s - row_max[:, None]) * rate + _LIFT)
    else:  # rounded down, or a maximum too large for the lift to count could get more than it
        terms = [-row_max * rate, _LIFT + gl.zeros_like(row_max)]
        level = gl.inline_asm_elementwise("add.rm.f32 $0, $1, $2;", "=f,f,f", terms, gl.float32, True, 1)
        return gl.exp2(s * rate + level[:, None])


@gluon.jit
def _add_values(sums, p, rescale, shared, n, FIRST: gl.constexpr):
    """The fp8 tensor cores keep about 14 bits of a sum, which would stop growing. So each tile's begins at 0."""
    WIDTH: gl.constexpr = sums[0].shape[1]
    p = gl.convert_layout(
        in_operand_order(p), gl.DotOperandLayout(0, accumulator_layout(WIDTH, 8), 4), assert_trivial=True
    )
    p = p.to(shared.v[0].dtype)
    added = ()  # type: tuple[gl.tensor, ...]
    for i in gl.static_range(gl.constexpr(len(sums))):
        values = slot(shared.v[0], n).slice(FIRST + i * WIDTH, WIDTH).permute((1, 0))
        tile = warpgroup_mma(p, values, gl.zeros_like(sums[i]), use_acc=False)
        tile += sums[i] * by_row(rescale, tile)
        added += (finish_first(tile, shared.v_ring.full, n) if i < len(sums) - 1 else tile,)  # or both tiles are held
    return added


@gluon.jit
def attend_fp8(shared, work_tile, n, rows, origin, scale, OWN: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """The sums of 64 rows, whose step `t` is tile `origin + t` in the rings, and the scale of their maxima.

    Each tile's weights are measured from its own largest score, and the sums follow that `level`. Measured from the
    row's maximum, a long tail behind one high score would round to 0 in fp8, though together it may outweigh that
    score. A group has no registers to overlap its own products and exponentials, and leaves that to the others.
    """
    KEYS: gl.constexpr = shared.k[0].shape[1]
    WIDTH: gl.constexpr = min(OWN.width, 128)  # as the registers allow
    zeros = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH, 8))
    sums = (zeros, zeros, zeros, zeros)[: OWN.width // WIDTH]
    row_max = gl.full([64], float("-inf"), gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS, 8)))
    scale *= work_tile.more[0].to(gl.float32, bitcast=True)
    negative = scale < 0
    if not F.scaled:  # a descale may have any sign, and raw products need a positive scale
        scale = gl.where(gl.abs(scale) < 1e-30, 1e-30, gl.abs(scale))
    row_sum, rate = gl.zeros_like(row_max), LOG2E if F.scaled else _to_ten_bits(scale * LOG2E)
    level, deepest = row_max, _DEEPEST / rate
    wait_for(shared.q_ring.full, n)
    for tile in range(origin + rows.block_range.steps.start, origin + rows.block_range.steps.end):
        s = scores(warpgroup_mma_wait(0, deps=[start_scores(gl.to_tensor(OWN.strip), shared, tile, F)]), scale, F)
        release(shared.k_ring, tile)
        wait_for(shared.v_ring.full, tile)
        if not F.scaled:
            if negative:
                s = -s
        s, _gain, at = finish_scores(s, (), rows, tile - origin, True, True, MODS, F)
        before, level = level, gl.maximum(gl.max(s, 1), row_max - deepest)
        finite = gl.where(level == float("-inf"), 0.0, level)
        p, rescale = _weights(s, finite, rate, F), gl.exp2((before - finite) * rate)
        row_max, row_sum = gl.maximum(row_max, level), row_sum * rescale + gl.sum(p, 1)
        sums = _add_values(sums, drop(p, at, rows.score_args, F), rescale, shared, tile, OWN.column)
        release(shared.v_ring, tile)
    release(shared.q_ring, n)
    acc = gl.convert_layout(side_by_side(sums), accumulator_layout(OWN.width), assert_trivial=True)
    divisor = row_sum / work_tile.more[1].to(gl.float32, bitcast=True)
    row_sum *= gl.exp2(gl.where(level == row_max, 0.0, level - row_max) * rate - _LIFT)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(KEYS))
    row_max, row_sum, divisor = [gl.convert_layout(x, BY_ROW) for x in (row_max, row_sum, divisor)]
    return Sums((acc,), row_max, row_sum, divisor, False), scale
