"""What the scoring warpgroup of the wide kernel does."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.anchors import join_threads
from headway.blocks.hopper import (
    barrier,
    fence_async_shared,
    mbarrier,
    wait_for_copies,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from headway.blocks.pipeline import (
    accumulator_layout,
    as_e4m3,
    as_operand,
    finish_first,
    opaque,
    opaque_zero,
    round_in_pairs,
    slot,
    wait_for,
)
from headway.decode.latent.kernels.gather import GAP, my_run
from headway.decode.latent.kernels.instructions import log2
from headway.decode.latent.kernels.schedule import find_segment, flag_overflow, reciprocal, scale_of, store_lse
from headway.decode.latent.kernels.tokens import keys_hidden_from, store_statistics, tokens_of
from headway.decode.latent.kernels.wide_queries import fit_queries, hold_queries, prefetch_queries, request_queries
from headway.decode.latent.kernels.wide_softmax import Softmax, no_weights, sums_as_rounded, weigh_scores
from headway.decode.latent.kernels.wide_stages import IN_EACH_WARP, PIECES, WIDTH, scores_go_first, wait_until_summed

_SCORES = gl.constexpr(accumulator_layout(64))
_LEAST_FLOAT = gl.constexpr(1)  # its bits


@gluon.jit
def _hide(s, rate, stages, n, marked, left, hidden, queries, FORM: gl.constexpr):
    """So many keys are `left` from the tile's first on, of which each row has its last `hidden`."""
    nothing = gl.where(rate < 0, float("inf"), float("-inf"))[:, None]
    if not FORM.stand_in:
        if marked:
            marks = slot(stages.marks, n).load(gl.SliceLayout(0, s.type.layout))[None, :]
            s = gl.where(marks == 0, s, gl.where(marks == GAP, nothing, float("nan")))
    if FORM.addressing != "list" and left < 63 + queries.count:  # a list ends in gaps
        keys = gl.arange(0, 64, gl.SliceLayout(0, s.type.layout)) + opaque_zero(n)  # or they are kept, and spill
        s = gl.where(keys[None, :] < (left - hidden)[:, None], s, nothing)
    return s


@gluon.jit
def _add_scores(s, q, keys, ADDS: gl.constexpr):
    return warpgroup_mma(q, keys.permute((1, 0)), s, use_acc=ADDS, is_async=True)


@gluon.jit
def _start_scores(stages, held, q, n, FORM: gl.constexpr, CUT: gl.constexpr):
    """Each piece is multiplied as it lands, which takes most of a tile's load off its time in the ring.

    Also gives the tile's marks, if it has any. Read any later, they would wait behind the products.
    """
    s = gl.zeros([64, 64], gl.float32, accumulator_layout(64, 8 if CUT.in_fp8 else 16))
    for i in gl.static_range(PIECES):
        if CUT.in_fp8:
            if i == 0:
                wait_for(stages.ring.full, n)
            keys = as_e4m3(slot(stages.latents, n)).slice(WIDTH * i, WIDTH, 1)
            s = _add_scores(s, as_e4m3(q[0].index(i + opaque_zero(n))), keys, i > 0)
        else:
            wait_for(stages.ring.full, PIECES * n + i)
            if i < len(held):
                piece = held[i]
            else:
                piece = q[0].index(i - len(held) + opaque_zero(n))
            s = _add_scores(s, piece, slot(stages.latents, PIECES * n + i), i > 0)
        if i == 0:
            marks = () if FORM.stand_in else slot(stages.marks, n).load(IN_EACH_WARP)
    if CUT.in_fp8:
        s = _add_scores(s, as_e4m3(q[1].index(opaque_zero(n))), as_e4m3(slot(stages.rope_words, n)), True)
    elif FORM.rope > 0:
        s = _add_scores(s, q[1].index(opaque_zero(n)), slot(stages.ropes, n), True)
    return s, marks


@gluon.jit
def _hand_over(pairs, rescale, stages, n, CUT: gl.constexpr):
    """The summing groups fence the weights, since they have more time."""
    if CUT.in_fp8:  # otherwise the keys could not have arrived before it
        wait_until_summed(stages, n)
    else:  # every warp must be done with the rotary keys before the weights take their place
        barrier()
    slot(stages.rescales, n).store(rescale)
    slot(stages.ropes, n).store(as_operand(pairs, slot(stages.ropes, n)))
    barrier()
    mbarrier.arrive(slot(stages.weighted, n))


@gluon.jit
def _weigh_tiles(
    queries, stages, held, q, rate, hidden, segment, n, ROUNDED: gl.constexpr, FORM: gl.constexpr, CUT: gl.constexpr
):
    """Gives the segment's softmax, and the next tile's number. If the weights are to be summed as they were `ROUNDED`,
    that is done while the next tile's products run."""
    dtype: gl.constexpr = stages.ropes.dtype
    state, pairs = no_weights(), round_in_pairs(gl.zeros([64, 64], gl.float32, _SCORES), dtype)
    for tile in range(segment.first, segment.stop):
        pending, marks = _start_scores(stages, held, q, n, FORM, CUT)
        if scores_go_first(FORM, CUT):
            mbarrier.arrive(slot(stages.scored, n - 1), pred=tile > segment.first)
        marked = False if FORM.stand_in else gl.max(marks.to(gl.int32), 0) > 0
        if ROUNDED:
            rounded = state.rounded + sums_as_rounded(opaque(pairs), dtype)
            rounded = finish_first(rounded, stages.ring.full, PIECES * n + PIECES - 1)
            state = Softmax(state.level, state.quick, state.top, state.total, rounded)
        s = gl.convert_layout(warpgroup_mma_wait(0, deps=[pending]), _SCORES, assert_trivial=True)
        s = _hide(
            flag_overflow(s, queries, FORM), rate, stages, n, marked, segment.length - tile * 64, hidden, queries, FORM
        )
        state, pairs, rescale = weigh_scores(state, s, rate, dtype)
        _hand_over(pairs, rescale, stages, n, CUT)
        n += 1
    if scores_go_first(FORM, CUT):
        mbarrier.arrive(slot(stages.scored, n - 1))
    return state, state.rounded + sums_as_rounded(pairs, dtype) if ROUNDED else state.total, n


@gluon.jit
def weigh(
    queries, CACHE_SCALE, batch, results, runs, stages, q, FORM: gl.constexpr, CUT: gl.constexpr, ENDING: gl.constexpr
):
    # float16 weights are eight times as fine as a bfloat16 output, and their rounding does not show in it.
    ROUNDED: gl.constexpr = stages.ropes.dtype == results.out.dtype.element_ty
    cache_scale = gl.load(CACHE_SCALE) if FORM.format == "fp8" else 1.0
    scale = scale_of(queries) * cache_scale
    run, first_row = my_run(queries, batch, runs, CUT)
    sequence, n = run.sequence, 0
    if run.count > 0:
        request_queries(queries, tokens_of(queries, batch, sequence, CUT), first_row, q, FORM, CUT)
    while n < run.count:
        late = first_row + opaque_zero(n)  # or the rows' addresses are found early, and spill
        tokens = tokens_of(queries, batch, sequence, CUT)
        segment = find_segment(batch, results, run, sequence, n, CUT)
        held = hold_queries(queries, tokens, late, q, n, CUT)
        hidden = keys_hidden_from(queries, tokens, late + gl.arange(0, 64, gl.SliceLayout(1, _SCORES)), CUT)
        if n + segment.stop - segment.first < run.count:
            prefetch_queries(queries, tokens_of(queries, batch, sequence + 1, CUT), late, FORM, CUT)
        wait_for_copies(0)
        rate = gl.zeros([64], gl.float32, gl.SliceLayout(1, _SCORES)) + scale
        if queries.latent.data.dtype.element_ty != stages.ropes.dtype and not CUT.in_fp8:
            barrier()
            held, inverse = fit_queries(held, q, n, FORM)
            rate *= inverse
        # Times 0, the infinity that hides a key would be NaN.
        rate = gl.where(rate == 0, _LEAST_FLOAT, rate.to(gl.int32, bitcast=True)).to(gl.float32, bitcast=True)
        fence_async_shared()
        barrier()
        state, divisors, n = _weigh_tiles(queries, stages, held, q, rate, hidden, segment, n, ROUNDED, FORM, CUT)
        late = first_row + opaque_zero(n)
        if n < run.count:
            request_queries(queries, tokens_of(queries, batch, sequence + 1, CUT), late, q, FORM, CUT)
        rows, level = late + gl.arange(0, 64, gl.SliceLayout(1, _SCORES)), state.level
        row_sum, norms = join_threads(state.total, level), reciprocal(join_threads(divisors, level)) * cache_scale
        if ENDING.keys_only:  # which returns the largest score itself
            top = gl.convert_layout(gl.max(state.top, 1), level.type.layout, assert_trivial=True)
            level, row_sum = level + log2(top), row_sum * reciprocal(top)
        if ENDING.by_token:
            tokens = tokens_of(queries, batch, sequence + opaque_zero(n), CUT)
            norms *= store_statistics(queries, results, tokens, segment.slot, rows, level, row_sum, ENDING)
        # Once the tile before the last is summed, the factors of the segment before last have been used.
        wait_for(stages.summed, n - 2 + 2 * stages.summed.shape[0])
        slot(stages.norms, sequence - run.sequence).store(norms)
        barrier()
        mbarrier.arrive(slot(stages.normed, sequence - run.sequence))
        if not ENDING.by_token:
            store_lse(queries, results, sequence, segment.slot, rows, level, log2(row_sum))
        sequence += 1
