"""What a warpgroup of the Hopper forward does with an item of 16-bit inputs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.anchors import TOO_LARGE, dominant_weight, no_peaks, partial_sums, raise_peaks
from headway.dense.kernels.row_items import EXACT, Sums, by_row, finish_scores, read_bias
from headway.dense.kernels.rows import scores
from headway.dense.kernels.terms import drop
from headway.device.hopper import warpgroup_mma, warpgroup_mma_wait
from headway.device.pipeline import (
    accumulator_layout,
    finish_first,
    opaque_zero,
    operand_layout,
    release,
    slot,
    start_product,
    wait_for,
)
from headway.device.softmax import decay, level_of_top, softmax_step, weights


@gluon.jit
def start_scores(q, shared, n):
    """`q` is the group's rows, or their index in shared memory if they are too wide for registers."""
    if len(q.shape) == 0:
        q = shared.q.index(q + opaque_zero(n))
    wait_for(shared.k_ring.full, n)
    return start_product(q, slot(shared.k, n).permute((1, 0)))


@gluon.jit
def _values(shared, n, OWN: gl.constexpr):
    if OWN.width == shared.v.shape[2]:
        return slot(shared.v, n)
    else:
        return slot(shared.v, n).slice(OWN.column, OWN.width, 1)


@gluon.jit
def _pack(p, shared):
    """Round weights into pairs, a pair to an int32. Carried round a loop, 16-bit values are split and joined again."""
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32" if shared.v.dtype == gl.bfloat16 else "cvt.rn.f16x2.f32"
    return gl.inline_asm_elementwise(ROUND + " $0, $3, $2;", "=r,=r,f,f", [p], gl.int32, True, 2)


@gluon.jit
def _as_operand(pairs, shared, OWN: gl.constexpr):
    p = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], shared.v.dtype, True, 2)
    return gl.convert_layout(p, operand_layout(OWN.width))


@gluon.jit
def _visit(state, fixed, start, end, MASKED: gl.constexpr, ANCHORED: gl.constexpr, OWN: gl.constexpr, F: gl.constexpr):
    """Each step finds the weights of one tile while the tensor cores multiply those of the one before by V."""
    acc, pairs, top, total, peak = state
    q, shared, rows, origin, scale = fixed
    for n in range(origin + start, origin + end):
        previous = _as_operand(pairs, shared, OWN)
        s_pending = start_scores(q, shared, n)
        wait_for(shared.v_ring.full, n - 1)
        acc_pending = warpgroup_mma(previous, _values(shared, n - 1, OWN), acc, is_async=True)
        s = scores(warpgroup_mma_wait(1, deps=[s_pending]), scale, F)
        bias = read_bias(shared, s, n, OWN.strip, F)
        release(shared.k_ring, n)
        s, _, at = finish_scores(s, bias, rows, n - origin, MASKED, False, F)
        if ANCHORED:
            p = weights(s, level_of_top(top, scale, F.scaled)[:, None], scale, F.scaled)
        else:
            p, top, shrink = softmax_step(s, top, scale, F.scaled, MASKED or F.bias)
            total *= by_row(shrink, total)
        sums = partial_sums(p)
        if ANCHORED:
            peak = raise_peaks(peak, sums)
        total = finish_first(total + sums, shared.v_ring.full, n - 1)
        acc, previous = warpgroup_mma_wait(0, deps=[acc_pending, previous])
        release(shared.v_ring, n - 1)
        pairs = _pack(drop(p, at, rows.terms, F), shared)
        if not ANCHORED:
            acc *= by_row(shrink, acc)
    return acc, pairs, top, total, peak


@gluon.jit
def attend(shared, item, n, rows, origin, scale, OWN: gl.constexpr, P: gl.constexpr, F: gl.constexpr):
    """The sums of 64 rows, whose step `t` is tile `origin + t` in the rings.

    An `anchored` row keeps the maximum of its first tile as its top through all its unmasked tiles.
    """
    KEYS: gl.constexpr = shared.k.shape[1]
    WIDTH: gl.constexpr = OWN.width
    span = rows.walk.steps
    acc = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    top = gl.full([64], float("-inf"), gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS)))
    total = gl.zeros([64, 8], gl.float32, accumulator_layout(8))
    peak, anchor = no_peaks(), top
    wait_for(shared.q_ring.full, n)
    if span.start < span.end:
        q = shared.q.index(OWN.strip).load(operand_layout(KEYS)) if P.hold_q else gl.to_tensor(OWN.strip)
        s = scores(warpgroup_mma_wait(0, deps=[start_scores(q, shared, origin + span.start)]), scale, F)
        bias = read_bias(shared, s, origin + span.start, OWN.strip, F)
        release(shared.k_ring, origin + span.start)
        if P.hold_q:
            release(shared.q_ring, n)
        s, _, at = finish_scores(s, bias, rows, span.start, True, True, F)
        p, top, _shrink = softmax_step(s, top, scale, F.scaled, True)
        state = (acc, _pack(drop(p, at, rows.terms, F), shared), top, partial_sums(p), peak)
        fixed = (q, shared, rows, origin, scale)
        tile, exact = span.start + 1, item.mode == EXACT if P.anchored else False
        # The loop for masked tiles has the running maximum, and serves an `exact` item's full ones as well.
        if F.listed:
            state = _visit(state, fixed, tile, span.end, True, False, OWN, F)
        elif F.ranges or F.left:
            # Masked tiles lie on both sides, and one copy of their code serves both: two overflow the cache.
            # Those before go through the first full tile, so that every row has a top to anchor to.
            first_full = gl.minimum(span.full_start + 1, span.end)
            full_end = gl.where(exact, first_full, gl.maximum(span.full_end, first_full))
            for side in range(2):  # it carries no bound: Triton 3.6 drops a value that only bounds an inner loop
                stop = gl.where(side == 0, first_full, span.end)
                state = _visit(state, fixed, gl.where(side == 0, tile, full_end), stop, True, False, OWN, F)
                state = _visit(state, fixed, stop, full_end, False, P.anchored, OWN, F)
                anchor = gl.where(side == 0, state[2], anchor)
        else:
            full_end = gl.where(exact, tile, gl.maximum(span.full_end, tile))
            state = _visit(state, fixed, tile, full_end, False, P.anchored, OWN, F)
            anchor = state[2]
            state = _visit(state, fixed, full_end, span.end, True, False, OWN, F)
        acc, pairs, top, total, peak = state
        if not P.hold_q:
            release(shared.q_ring, n)
        last = origin + span.end - 1
        wait_for(shared.v_ring.full, last)
        acc = warpgroup_mma(_as_operand(pairs, shared, OWN), _values(shared, last, OWN), acc)
        release(shared.v_ring, last)
    else:
        release(shared.q_ring, n)
    total = gl.convert_layout(gl.sum(total, 1), top.type.layout)
    peak, rounding = dominant_weight(peak, top, shared.v.dtype)
    divisor = total + rounding * decay(anchor, top, scale, F.scaled) if P.anchored else total
    return Sums(acc, top, total, divisor, peak > TOO_LARGE)
