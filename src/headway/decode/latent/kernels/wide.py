"""Latent decoding on Hopper, for tiles of 64 rows: its loader and its entry point."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents

from headway.blocks.hopper import (
    arrive_after_copies,
    barrier,
    mbarrier,
)
from headway.blocks.pipeline import (
    allocate_barriers,
    allocate_ring,
    allocate_tiles,
    allocate_words,
    keep_barriers,
    slot,
    wait_for,
    wait_until_free,
)
from headway.decode.latent.kernels.gather import (
    copy_latents,
    copy_ropes,
    first_tile,
    marks_of,
    my_run,
    prefetch_batch,
    prefetch_tile,
    prepare_stand_in,
    read_values,
    take_tile,
)
from headway.decode.latent.kernels.unpack import key_dtype, unpack_rows
from headway.decode.latent.kernels.wide_scores import weigh
from headway.decode.latent.kernels.wide_stages import PIECES, WIDTH, Stages, wait_until_summed
from headway.decode.latent.kernels.wide_values import accumulate


@gluon.jit
def _mark(cache, tile, stages, n, FORM: gl.constexpr):
    if not FORM.stand_in:
        slot(stages.marks, n).store(marks_of(cache, tile, FORM))
        barrier()


@gluon.jit
def _copy_tile(cache, tile, stages, n, paced, FORM: gl.constexpr):
    """If it is `paced`, no more than one tile is in flight."""
    for i in gl.static_range(PIECES):
        wait_until_free(stages.ring, PIECES * n + i)
        if paced:
            wait_for(stages.ring.full, PIECES * (n - 1) + i)
        copy_latents(cache, tile, WIDTH * i, slot(stages.latents, PIECES * n + i), FORM)
        if i == PIECES - 1:
            wait_until_summed(stages, n)
            _mark(cache, tile, stages, n, FORM)
            if FORM.rope > 0:
                copy_ropes(cache, tile, slot(stages.ropes, n), FORM)
        arrive_after_copies(slot(stages.ring.full, PIECES * n + i))


@gluon.jit
def _copy_words(cache, tile, stages, n, FORM: gl.constexpr):
    for i in gl.static_range(PIECES):
        wait_until_free(stages.ring, PIECES * n + i)
        copy_latents(cache, tile, WIDTH // 2 * i, slot(stages.latents, PIECES * n + i), FORM)
        if i == PIECES - 1:
            copy_ropes(cache, tile, slot(stages.rope_words, n), FORM)
        arrive_after_copies(slot(stages.ring.full, PIECES * n + i))


@gluon.jit
def _unpack_tile(cache, tile, stages, n, FORM: gl.constexpr):
    """Each piece is unpacked while the next is on its way from L2."""
    ahead = read_values(cache, tile, 0, WIDTH, FORM)
    for i in gl.static_range(PIECES):
        read = ahead
        if i < PIECES - 1 or FORM.rope > 0:
            ahead = read_values(cache, tile, WIDTH * (i + 1), WIDTH if i < PIECES - 1 else 64, FORM)
        wait_until_free(stages.ring, PIECES * n + i)
        slot(stages.latents, PIECES * n + i).store(unpack_rows(read, stages.latents.dtype, FORM))
        if i == PIECES - 1:
            wait_until_summed(stages, n)
            _mark(cache, tile, stages, n, FORM)
            if FORM.rope > 0:
                slot(stages.ropes, n).store(unpack_rows(ahead, stages.latents.dtype, FORM))
        barrier()
        mbarrier.arrive(slot(stages.ring.full, PIECES * n + i))


@gluon.jit
def _load(queries, cache, batch, runs, stages, FORM: gl.constexpr, CUT: gl.constexpr):
    run, _ = my_run(queries, batch, runs, CUT)
    tile, at = take_tile(batch, first_tile(batch, run, FORM, CUT), FORM, CUT)
    later, at = take_tile(batch, at, FORM, CUT)
    gdc_launch_dependents()
    for n in range(run.count):
        last, at = take_tile(batch, at, FORM, CUT)
        if CUT.in_fp8:
            _copy_words(cache, tile, stages, n, FORM)
        elif FORM.format == "plain":
            # With one tile of rows, memory is the limit, and it is quicker with fewer requests.
            _copy_tile(cache, tile, stages, n, (n > 0) & (queries.count * queries.heads <= CUT.rows), FORM)
        else:
            prefetch_tile(cache, later, FORM)
            _unpack_tile(cache, tile, stages, n, FORM)
        tile, later = later, last


@gluon.jit
def decode_wide(queries, cache, batch, results, runs, FORM: gl.constexpr, CUT: gl.constexpr, ENDING: gl.constexpr):
    """A program owns 64 rows and a run of key tiles, and each tile passes through three kinds of warpgroup.

    The first loads or unpacks it. The second scores it, and writes the weights over its rotary keys. Two more each add
    the weighted values to half of the output's columns, while the second is already on the next tile.

    `in_fp8`, q is fp8 too. The scores then come from the fp8 tensor cores, and the summing groups unpack for
    themselves.
    """
    dtype: gl.constexpr = key_dtype(FORM.format, results.out.dtype.element_ty)
    if CUT.unit == "sequence":
        prefetch_batch(batch, FORM)
    if FORM.stand_in:
        prepare_stand_in(cache)
    HELD: gl.constexpr = 2 if FORM.format == "plain" else 0  # pieces of q in registers, whose room goes to the ring
    COPIES: gl.constexpr = CUT.in_fp8 or FORM.format == "plain"
    EACH: gl.constexpr = 2 if CUT.in_fp8 else 1
    SLOTS: gl.constexpr = 2 * EACH * PIECES + HELD
    REGISTERS: gl.constexpr = 176 if CUT.in_fp8 else 160
    stages = Stages(
        allocate_tiles(dtype, SLOTS, 64, WIDTH // EACH),
        allocate_ring(SLOTS, 128 if COPIES else 1, 1),  # each thread's `cp.async` arrives
        allocate_tiles(dtype, 2, 64, 64),
        allocate_words(gl.float32, 2, 64),
        allocate_barriers(2, 1),
        allocate_barriers(2, 2),
        allocate_words(gl.float32, 4, 64),  # the scorer is at most three segments ahead
        allocate_barriers(4, 1),
        allocate_words(gl.int32, 2, 64),
        allocate_barriers(2, 1),
        allocate_tiles(dtype, SLOTS // PIECES, 64, 32) if CUT.in_fp8 else (),
    )
    q = allocate_tiles(dtype, PIECES - HELD, 64, WIDTH // EACH), allocate_tiles(dtype, 1, 64, 64 // EACH)
    gl.warp_specialize(
        [
            (weigh, (queries, cache.scales.data, batch, results, runs, stages, q, FORM, CUT, ENDING)),
            (_load, (queries, cache, batch, runs, stages, FORM, CUT)),
            (accumulate, (queries, batch, results, runs, stages, CUT, ENDING, gl.constexpr(0))),
            (accumulate, (queries, batch, results, runs, stages, CUT, ENDING, gl.constexpr(1))),
        ],
        [4, 4, 4],
        [56 if COPIES else 96, REGISTERS, REGISTERS],
    )
    keep_barriers(stages)
