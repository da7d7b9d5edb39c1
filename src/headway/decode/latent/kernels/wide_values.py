"""What the two summing warpgroups of the wide kernel do."""

from typing import Any  # noqa: F401

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import (
    barrier,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from headway.blocks.pipeline import (
    accumulator_layout,
    opaque_zero,
    operand_layout,
    release,
    row_layout,
    slot,
    wait_for,
)
from headway.decode.latent.kernels.gather import (
    my_run,
)
from headway.decode.latent.kernels.schedule import (
    find_segment,
    store_output,
)
from headway.decode.latent.kernels.tokens import (
    store_rows,
    tokens_of,
)
from headway.decode.latent.kernels.unpack import fp8_place
from headway.decode.latent.kernels.wide_packed import unpack_piece
from headway.decode.latent.kernels.wide_stages import IN_EACH_WARP, PIECES, WIDTH, scores_go_first

_ONE = gl.constexpr(0x3F800000)  # a float's bits: a warp finds the least of 32 integers in one instruction


@gluon.constexpr_function
def _sector_layout():
    """An accumulator `[64, 128]` after neighbouring lanes trade values, so that four lanes store a whole sector."""
    registers = [[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64]]
    return gl.DistributedLinearLayout(
        registers, [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 128]
    )


@gluon.jit
def _rescaled(sums, stages, n, AXIS: gl.constexpr):
    """Rows run along the other axis of the sums."""
    if gl.min(slot(stages.rescales, n).load(IN_EACH_WARP).to(gl.int32, bitcast=True), 0) < _ONE:
        factors = slot(stages.rescales, n).load(gl.SliceLayout(AXIS, sums[0].type.layout)).expand_dims(AXIS)
        sums = [x * factors for x in sums]
    return sums


@gluon.jit
def _finish_piece(stages, n, count, PIECE: gl.constexpr, FORM: gl.constexpr):
    """Once its product is done: free its place, or fill that again. The run has `count` tiles."""
    barrier()
    if PIECE >= 2:
        mbarrier.arrive(slot(stages.summed, n))
    if FORM.format == "plain":
        release(stages.ring, PIECES * n + PIECE)
    elif n + 2 < count:
        unpack_piece(stages, n + 2, PIECE, FORM)


@gluon.jit
def _add_tile(sums, stages, n, count, HALF: gl.constexpr, FORM: gl.constexpr, CUT: gl.constexpr):
    """Unless its keys are in L2, the load that takes the first piece's place needs time. So that one goes early."""
    EARLY: gl.constexpr = scores_go_first(FORM, CUT) and CUT.boxes != "shared" and HALF == 0
    wait_for(stages.weighted, n)
    fence_async_shared()
    first, second = _rescaled(sums, stages, n, 1)
    piece, weights = PIECES * n + HALF, slot(stages.ropes, n)
    if scores_go_first(FORM, CUT) and not EARLY:
        wait_for(stages.scored, n)
    first_pending = warpgroup_mma(weights, slot(stages.latents, piece), first, is_async=True)
    if not EARLY:
        second_pending = warpgroup_mma(weights, slot(stages.latents, piece + 2), second, is_async=True)
    first = warpgroup_mma_wait(0 if EARLY else 1, deps=[first_pending])
    _finish_piece(stages, n, count, HALF, FORM)
    if EARLY:
        wait_for(stages.scored, n)
        second_pending = warpgroup_mma(weights, slot(stages.latents, piece + 2), second, is_async=True)
    second = warpgroup_mma_wait(0, deps=[second_pending])
    _finish_piece(stages, n, count, HALF + 2, FORM)
    return first, second


@gluon.jit
def _words(stages, n, HALF: gl.constexpr, STEP: gl.constexpr):
    """`[words, keys]`: half of the keys of a group's first piece, the other half, and then the same of its second."""
    piece = slot(stages.latents, n).slice(64 * (HALF + STEP // 2 * 2), 64, 1)
    return piece.slice(STEP % 2 * 32, 32).permute((1, 0)).load(operand_layout(64))


@gluon.jit
def _add_words(sums, stages, n, HALF: gl.constexpr):
    """These sums are transposed, so that values can be unpacked in registers. Each place in a word has its own, and
    is unpacked while the other's product runs."""
    wait_for(stages.ring.full, n)
    words = _words(stages, n, HALF, 0)
    wait_for(stages.weighted, n)
    fence_async_shared()
    sums, even, odd = _rescaled(sums, stages, n, 0), words, words
    pending = ()  # type: tuple[Any, ...]
    for step in gl.static_range(4):
        if step % 2 == 0:
            first, second = sums[step], sums[step + 1]
        weights = slot(stages.ropes, n + opaque_zero(n)).slice(step % 2 * 32, 32, 1).permute((1, 0))
        if step > 0:
            warpgroup_mma_wait(1, deps=[even])
        even = fp8_place(words, 0)
        first = warpgroup_mma(even, weights, first, is_async=True)
        if step > 0:
            warpgroup_mma_wait(1, deps=[odd])
        odd = fp8_place(words, 1)
        if step < 3:
            words = _words(stages, n, HALF, step + 1)
        second = warpgroup_mma(odd, weights, second, is_async=True)
        if step % 2 == 1:
            pending += (first, second)
    done = warpgroup_mma_wait(0, deps=pending + (even, odd))
    barrier()
    release(stages.ring, n)
    mbarrier.arrive(slot(stages.summed, n))
    return done[0], done[1], done[2], done[3]


@gluon.jit
def _output(sums, norms, PIECE: gl.constexpr, dtype: gl.constexpr, CUT: gl.constexpr):
    """`[rows, WIDTH]` of a group's first or second piece, in a layout that stores whole sectors."""
    if CUT.in_fp8:
        factors = norms.load(gl.SliceLayout(0, sums[0].type.layout))[None, :]
        out = gl.join(sums[2 * PIECE] * factors, sums[2 * PIECE + 1] * factors).to(dtype)
        halves = out.permute(1, 0, 2).reshape(2, 32, WIDTH).permute(1, 2, 0).split()  # shared memory has room for one
        upper, lower = [gl.convert_layout(x, row_layout(WIDTH, 4)) for x in halves]
        out = gl.join(upper, lower).permute(2, 0, 1).reshape(64, WIDTH)
        return gl.convert_layout(out, row_layout(WIDTH, 4), assert_trivial=True)
    else:
        factors = norms.load(gl.SliceLayout(1, sums[0].type.layout))[:, None]
        return gl.convert_layout((sums[PIECE] * factors).to(dtype), _sector_layout())


@gluon.jit
def accumulate(
    queries,
    batch,
    results,
    runs,
    stages,
    FORM: gl.constexpr,
    CUT: gl.constexpr,
    ENDING: gl.constexpr,
    HALF: gl.constexpr,
):
    """Sum pieces `HALF` and `HALF + 2`, so that the first two of a tile are the first to be free."""
    COLUMNS: gl.constexpr = 64 if CUT.in_fp8 else WIDTH
    run, first_row = my_run(queries, batch, runs, CUT)
    if FORM.format != "plain" and not CUT.in_fp8:
        for first in range(gl.minimum(run.count, 2)):
            for piece in gl.static_range(HALF, PIECES, 2):
                unpack_piece(stages, first, piece, FORM)
    sequence, n = run.sequence, 0
    while n < run.count:
        segment = find_segment(batch, results, run, sequence, n, CUT)
        zeros = gl.zeros([64, COLUMNS], gl.float32, accumulator_layout(COLUMNS))
        sums = (zeros, zeros, zeros, zeros)[: 2 * WIDTH // COLUMNS]
        for _ in range(segment.first, segment.stop):
            if CUT.in_fp8:
                sums = _add_words(sums, stages, n, HALF)
            else:
                sums = _add_tile(sums, stages, n, run.count, HALF, FORM, CUT)
            n += 1
        wait_for(stages.normed, sequence - run.sequence)
        for i in gl.static_range(2):
            out = _output(sums, slot(stages.norms, sequence - run.sequence), i, results.out.dtype.element_ty, CUT)
            rows = first_row + opaque_zero(n) + gl.arange(0, 64, gl.SliceLayout(1, out.type.layout))[:, None]
            columns = WIDTH * (HALF + 2 * i) + gl.arange(0, WIDTH, gl.SliceLayout(0, out.type.layout))[None, :]
            if ENDING.by_token:
                tokens = tokens_of(queries, batch, sequence, CUT)
                store_rows(queries, results, tokens, segment.slot, rows, columns, out, 512)
            else:
                store_output(queries, results, sequence, segment.slot, rows, columns, out, 512)
        sequence += 1
