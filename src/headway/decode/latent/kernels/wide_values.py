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
from headway.decode.latent.kernels.wide_stages import IN_EACH_WARP, PIECES, WIDTH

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
def _add_tile(sums, stages, n, count, HALF: gl.constexpr, FORM: gl.constexpr):
    """The products wait for the next tile's scores, so as to run during its softmax, and not hold those up.

    Only the first piece of a plain tile goes at once, since the load that takes its place needs the time.
    """
    AT_ONCE: gl.constexpr = FORM.format == "plain" and HALF == 0
    wait_for(stages.weighted, n)
    first, second = _rescaled(sums, stages, n, 1)
    piece, weights = PIECES * n + HALF, slot(stages.ropes, n)
    if not AT_ONCE:
        wait_for(stages.scored, n)
    first_pending = warpgroup_mma(weights, slot(stages.latents, piece), first, is_async=True)
    if not AT_ONCE:
        second_pending = warpgroup_mma(weights, slot(stages.latents, piece + 2), second, is_async=True)
    first = warpgroup_mma_wait(0 if AT_ONCE else 1, deps=[first_pending])
    _finish_piece(stages, n, count, HALF, FORM)
    if AT_ONCE:
        wait_for(stages.scored, n)
        second_pending = warpgroup_mma(weights, slot(stages.latents, piece + 2), second, is_async=True)
    second = warpgroup_mma_wait(0, deps=[second_pending])
    _finish_piece(stages, n, count, HALF + 2, FORM)
    return first, second


@gluon.jit
def _add_words(sums, stages, n, HALF: gl.constexpr):
    """These sums are transposed, so that values can be unpacked in registers. Each place in a word has its own."""
    wait_for(stages.weighted, n)
    fence_async_shared()
    sums, weights = _rescaled(sums, stages, n, 0), slot(stages.ropes, n).permute((1, 0))
    added = ()  # type: tuple[Any, ...]
    for i in gl.static_range(2):
        words = slot(stages.latents, PIECES * n + HALF + 2 * i).permute((1, 0)).load(operand_layout(64))
        for place in gl.static_range(2):
            values = fp8_place(words, place)
            pending = warpgroup_mma(values, weights, sums[2 * i + place], is_async=True)
            added += (warpgroup_mma_wait(0, deps=[pending, values])[0],)
        barrier()
        release(stages.ring, PIECES * n + HALF + 2 * i)
    mbarrier.arrive(slot(stages.summed, n))
    return added


@gluon.jit
def _output(sums, norms, PIECE: gl.constexpr, dtype: gl.constexpr, CUT: gl.constexpr):
    """`[rows, WIDTH]` of a group's first or second piece, in a layout that stores whole sectors."""
    if CUT.in_fp8:
        factors = norms.load(gl.SliceLayout(0, sums[0].type.layout))[None, :]
        out = gl.join(sums[2 * PIECE] * factors, sums[2 * PIECE + 1] * factors).to(dtype)
        return out.permute(1, 0, 2).reshape(64, WIDTH)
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
    COLUMNS: gl.constexpr = stages.latents.shape[2]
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
                sums = _add_tile(sums, stages, n, run.count, HALF, FORM)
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
