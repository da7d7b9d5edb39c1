"""What a warpgroup of the Hopper forward does with an item of fp8 inputs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.hopper_attend import start_scores
from headway.dense.kernels.row_items import Sums, by_row, finish_scores
from headway.dense.kernels.rows import scores
from headway.dense.kernels.terms import drop
from headway.dense.kernels.turn_values import as_turned
from headway.device.hopper import warpgroup_mma, warpgroup_mma_wait
from headway.device.pipeline import accumulator_layout, finish_first, release, slot, wait_for
from headway.device.softmax import LOG2E

# A row's largest weight is 2 ** _LIFT, which leaves the small ones more of fp8's short range.
_LIFT = gl.constexpr(8.0)


@gluon.jit
def _to_ten_bits(x):
    return (x.to(gl.int32, bitcast=True) + 0x2000 & -0x4000).to(gl.float32, bitcast=True)


@gluon.jit
def _weights(s, top, rate, F: gl.constexpr):
    """The top's must be a power of two. A raw product has 14 bits and its `rate` 10, so one FMA is exact for it."""
    if F.scaled:
        return gl.exp2((s - top[:, None]) * rate + _LIFT)
    else:  # rounded down, or a top too large for the lift to count could get more than it
        terms = [-top * rate, _LIFT + gl.zeros_like(top)]
        level = gl.inline_asm_elementwise("add.rm.f32 $0, $1, $2;", "=f,f,f", terms, gl.float32, True, 1)
        return gl.exp2(s * rate + level[:, None])


@gluon.jit
def _add_values(sums, p, shrink, shared, n, FIRST: gl.constexpr):
    """The fp8 tensor cores keep about 14 bits of a sum, which would stop growing. So each tile's begins at 0."""
    WIDTH: gl.constexpr = sums[0].shape[1]
    p = gl.convert_layout(as_turned(p), gl.DotOperandLayout(0, accumulator_layout(WIDTH, 8), 4), assert_trivial=True)
    p = p.to(shared.v.dtype)
    added = ()  # type: tuple[gl.tensor, ...]
    for i in gl.static_range(gl.constexpr(len(sums))):
        values = slot(shared.v, n).slice(FIRST + i * WIDTH, WIDTH).permute((1, 0))
        tile = warpgroup_mma(p, values, gl.zeros_like(sums[i]), use_acc=False)
        tile += sums[i] * by_row(shrink, tile)
        added += (finish_first(tile, shared.v_ring.full, n) if i < len(sums) - 1 else tile,)  # or both tiles are held
    return added


@gluon.jit
def attend_fp8(shared, item, n, rows, origin, scale, OWN: gl.constexpr, F: gl.constexpr):
    """The sums of 64 rows, whose step `t` is tile `origin + t` in the rings, and the scale of their tops.

    A group has no registers to overlap its own products and exponentials, and leaves that to the others.
    """
    KEYS: gl.constexpr = shared.k.shape[1]
    WIDTH: gl.constexpr = min(OWN.width, 128)
    zeros = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH, 8))
    sums = (zeros,) if OWN.width == WIDTH else (zeros, zeros)
    top = gl.full([64], float("-inf"), gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS, 8)))
    scale *= item.more[0].to(gl.float32, bitcast=True)
    negative = scale < 0
    if not F.scaled:  # a descale may have any sign, and raw products need a positive scale
        scale = gl.where(gl.abs(scale) < 1e-30, 1e-30, gl.abs(scale))
    total, rate = gl.zeros_like(top), LOG2E if F.scaled else _to_ten_bits(scale * LOG2E)
    wait_for(shared.q_ring.full, n)
    for tile in range(origin + rows.walk.steps.start, origin + rows.walk.steps.end):
        s = scores(warpgroup_mma_wait(0, deps=[start_scores(gl.to_tensor(OWN.strip), shared, tile)]), scale, F)
        release(shared.k_ring, tile)
        wait_for(shared.v_ring.full, tile)
        if not F.scaled:
            if negative:
                s = -s
        s, _gain, at = finish_scores(s, (), rows, tile - origin, True, True, F)
        new_top = gl.maximum(top, gl.max(s, 1))
        finite = gl.where(new_top == float("-inf"), 0.0, new_top)
        p, shrink = _weights(s, finite, rate, F), gl.exp2((top - finite) * rate)
        top, total = new_top, total * shrink + gl.sum(p, 1)
        sums = _add_values(sums, drop(p, at, rows.terms, F), shrink, shared, tile, OWN.column)
        release(shared.v_ring, tile)
    release(shared.q_ring, n)
    acc = sums[0]
    if len(sums) == 2:
        acc = gl.join(sums[0], sums[1]).permute(0, 2, 1).reshape(64, OWN.width)
    acc = gl.convert_layout(acc, accumulator_layout(OWN.width), assert_trivial=True)
    top, total = [gl.convert_layout(x, gl.SliceLayout(1, accumulator_layout(KEYS))) for x in (top, total)]
    return Sums(acc, top, total * 0.5**_LIFT, total / item.more[1].to(gl.float32, bitcast=True), False), scale
