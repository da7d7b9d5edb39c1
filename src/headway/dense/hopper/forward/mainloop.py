"""What a warpgroup of the Hopper forward does with a work tile of 16-bit inputs."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.dropout import drop
from headway.blocks.hopper import warpgroup_mma, warpgroup_mma_wait
from headway.blocks.pipeline import (
    accumulator_layout,
    finish_first,
    opaque,
    opaque_zero,
    operand_layout,
    release,
    slot,
    start_product,
    wait_for,
)
from headway.blocks.rows import scores
from headway.blocks.softmax import decay, level_of_max, softmax_step, weights
from headway.dense.hopper.forward.anchors import (
    TOO_LARGE,
    add_weights,
    join_threads,
    no_peaks,
    no_sums,
    rounding_of,
    thread_sums,
)
from headway.dense.hopper.row_tiles import EXACT, Sums, by_row, finish_scores, read_bias

# The first tile's weights are measured from its maximum, and the anchored ones from the level of that, which is
# rounded. Beyond this level, the two would differ by an eighth of a weight's own rounding.
_TOO_HIGH = gl.constexpr(2.0**14)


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
def _visit(
    state,
    fixed,
    start,
    end,
    MASKED: gl.constexpr,
    ANCHORED: gl.constexpr,
    OWN: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    """Each step finds the weights of one tile while the tensor cores multiply those of the one before by V."""
    acc, pairs, row_max, row_sum, peaks = state
    q, shared, rows, origin, scale = fixed
    for n in range(origin + start, origin + end):
        previous = _as_operand(pairs, shared, OWN)
        s_pending = start_scores(q, shared, n)
        wait_for(shared.v_ring.full, n - 1)
        acc_pending = warpgroup_mma(previous, _values(shared, n - 1, OWN), acc, is_async=True)
        s = scores(warpgroup_mma_wait(1, deps=[s_pending]), scale, F)
        bias = read_bias(shared, s, n, OWN.strip, F)
        release(shared.k_ring, n)
        s, _, at = finish_scores(s, bias, rows, n - origin, MASKED, False, MODS, F)
        if ANCHORED:
            p = weights(s, level_of_max(row_max, scale, F.scaled)[:, None], scale, F.scaled)
        else:
            p, row_max, rescale = softmax_step(s, row_max, scale, F.scaled, MASKED or MODS.may_hide)
            row_sum *= by_row(rescale, row_sum)
        if ANCHORED:
            row_sum, peaks = add_weights(row_sum, peaks, p)
            peaks = opaque(peaks[0]), peaks[1]
        else:
            row_sum += thread_sums(p)
        row_sum = finish_first(row_sum, shared.v_ring.full, n - 1)
        acc, previous = warpgroup_mma_wait(0, deps=[acc_pending, previous])
        release(shared.v_ring, n - 1)
        pairs = _pack(drop(p, at, rows.score_args, F), shared)
        if not ANCHORED:
            acc *= by_row(rescale, acc)
    return acc, pairs, row_max, row_sum, peaks


@gluon.jit
def _visit_full(state, fixed, start, end, OWN: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """Also gives what rounding has added to the anchored weights. It is NaN where they have overflowed."""
    if P.anchored:
        acc, pairs, row_max, before, _ = state
        state = (acc, pairs, row_max, no_sums(), no_peaks())
        acc, pairs, row_max, row_sum, peaks = _visit(state, fixed, start, end, False, True, OWN, MODS, F)
        rounding = gl.where(row_sum < TOO_LARGE, rounding_of(row_sum, peaks, False, fixed[1].v.dtype), float("nan"))
        return (acc, pairs, row_max, before + row_sum, ()), rounding
    else:
        return _visit(state, fixed, start, end, False, False, OWN, MODS, F), no_sums()


@gluon.jit
def attend(
    shared, work_tile, n, rows, origin, scale, OWN: gl.constexpr, P: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr
):
    """The sums of 64 rows, whose step `t` is tile `origin + t` in the rings.

    An `anchored` row keeps its first tile's maximum as `row_max` through all its unmasked tiles.
    """
    KEYS: gl.constexpr = shared.k.shape[1]
    WIDTH: gl.constexpr = OWN.width
    span = rows.block_range.steps
    acc = gl.zeros([64, WIDTH], gl.float32, accumulator_layout(WIDTH))
    row_max = gl.full([64], float("-inf"), gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS)))
    row_sum, rounding, anchor = no_sums(), no_sums(), row_max
    wait_for(shared.q_ring.full, n)
    if span.start < span.end:
        q = shared.q.index(OWN.strip).load(operand_layout(KEYS)) if P.hold_q else gl.to_tensor(OWN.strip)
        s = scores(warpgroup_mma_wait(0, deps=[start_scores(q, shared, origin + span.start)]), scale, F)
        bias = read_bias(shared, s, origin + span.start, OWN.strip, F)
        release(shared.k_ring, origin + span.start)
        if P.hold_q:
            release(shared.q_ring, n)
        s, _, at = finish_scores(s, bias, rows, span.start, True, True, MODS, F)
        p, row_max, _rescale = softmax_step(s, row_max, scale, F.scaled, True)
        state = (acc, _pack(drop(p, at, rows.score_args, F), shared), row_max, thread_sums(p), ())
        fixed = (q, shared, rows, origin, scale)
        tile, exact = span.start + 1, work_tile.mode == EXACT if P.anchored else False
        # The loop for masked tiles has the running maximum, and serves an `exact` work tile's full ones as well.
        if F.listed:
            state = _visit(state, fixed, tile, span.end, True, False, OWN, MODS, F)
        elif F.ranges or F.left:
            # Masked tiles lie on both sides, and one copy of their code serves both: two overflow the cache.
            # Those before go through the first full tile, so that every row has a score to anchor to.
            first_full = gl.minimum(span.full_start + 1, span.end)
            full_end = gl.where(exact, first_full, gl.maximum(span.full_end, first_full))
            for side in range(2):  # it carries no bound: Triton 3.6 drops a value that only bounds an inner loop
                stop = gl.where(side == 0, first_full, span.end)
                state = _visit(state, fixed, gl.where(side == 0, tile, full_end), stop, True, False, OWN, MODS, F)
                state, added = _visit_full(state, fixed, stop, full_end, OWN, P, MODS, F)
                rounding, anchor = rounding + added, gl.where(side == 0, state[2], anchor)
        else:
            full_end = gl.where(exact, tile, gl.maximum(span.full_end, tile))
            state, rounding = _visit_full(state, fixed, tile, full_end, OWN, P, MODS, F)
            anchor = state[2]
            state = _visit(state, fixed, full_end, span.end, True, False, OWN, MODS, F)
        acc, pairs, row_max, row_sum, _peaks = state
        if not P.hold_q:
            release(shared.q_ring, n)
        last = origin + span.end - 1
        wait_for(shared.v_ring.full, last)
        acc = warpgroup_mma(_as_operand(pairs, shared, OWN), _values(shared, last, OWN), acc)
        release(shared.v_ring, last)
    else:
        release(shared.q_ring, n)
    row_sum = join_threads(row_sum, row_max)
    if P.anchored:
        rounding = join_threads(rounding, row_max)
        too_high = (gl.abs(level_of_max(row_max, scale, F.scaled)) > _TOO_HIGH) & (row_sum != 0)
        divisor = row_sum + rounding * decay(anchor, row_max, scale, F.scaled)
        return Sums(acc, row_max, row_sum, divisor, (rounding != rounding) | too_high)
    else:
        return Sums(acc, row_max, row_sum, row_sum, False)
