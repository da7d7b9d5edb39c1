"""Latent decoding on Hopper, for tiles of 64 rows: its loader and its entry point."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents

from headway.blocks.hopper import arrive_after_copies
from headway.blocks.pipeline import (
    Ring,
    allocate_barriers,
    allocate_ring,
    allocate_tiles,
    allocate_words,
    keep_barriers,
    slot,
    wait_until_free,
)
from headway.decode.latent.kernels.gather import (
    copy_latents,
    copy_ropes,
    first_tile,
    my_run,
    prefetch_batch,
    prepare_stand_in,
    take_tile,
)
from headway.decode.latent.kernels.unpack import key_dtype
from headway.decode.latent.kernels.wide_packed import allocate_packed, load_packed
from headway.decode.latent.kernels.wide_scores import weigh
from headway.decode.latent.kernels.wide_stages import PIECES, WIDTH, Stages, mark, wait_until_summed
from headway.decode.latent.kernels.wide_values import accumulate


@gluon.jit
def _copy_tile(cache, tile, stages, n, FORM: gl.constexpr):
    for i in gl.static_range(PIECES):
        wait_until_free(stages.ring, PIECES * n + i)
        copy_latents(cache, tile, WIDTH * i, slot(stages.latents, PIECES * n + i), FORM)
        if i == PIECES - 1:
            wait_until_summed(stages, n)
            mark(cache, tile, stages, n, FORM)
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
def _load(queries, cache, batch, runs, stages, FORM: gl.constexpr, CUT: gl.constexpr):
    run, _ = my_run(queries, batch, runs, CUT)
    tile, at = take_tile(batch, first_tile(batch, run, FORM, CUT), FORM, CUT)
    later, at = take_tile(batch, at, FORM, CUT)
    gdc_launch_dependents()
    for n in range(run.count):
        last, at = take_tile(batch, at, FORM, CUT)
        if CUT.in_fp8:
            _copy_words(cache, tile, stages, n, FORM)
        else:
            _copy_tile(cache, tile, stages, n, FORM)
        tile, later = later, last


@gluon.jit
def decode_wide(queries, cache, batch, results, runs, FORM: gl.constexpr, CUT: gl.constexpr, ENDING: gl.constexpr):
    """A program owns 64 rows and a run of key tiles, and each tile passes through three kinds of warpgroup.

    The first loads it. The second scores it, and writes the weights over its rotary keys. Two more each add the
    weighted values to half of the output's columns, while the second is already on the next tile. Over a quantised
    cache, those two also unpack the tile after that.

    `in_fp8`, q is fp8 too. The scores then come from the fp8 tensor cores, and the summing groups unpack only
    for themselves, in registers.
    """
    dtype: gl.constexpr = key_dtype(FORM.format, results.out.dtype.element_ty)
    if CUT.unit == "sequence":
        prefetch_batch(batch, FORM)
    if FORM.stand_in:
        prepare_stand_in(cache)
    UNPACKS: gl.constexpr = FORM.format != "plain" and not CUT.in_fp8
    HELD: gl.constexpr = 0 if CUT.in_fp8 else 2  # pieces of q in registers, whose room goes to the ring or to `packed`
    EACH: gl.constexpr = 2 if CUT.in_fp8 else 1
    SLOTS: gl.constexpr = 2 * EACH * PIECES + (0 if UNPACKS else HELD)
    ROPES: gl.constexpr = 3 if FORM.format == "fp8_blocks" else 2  # whose rotary values are copied a tile earlier
    REGISTERS: gl.constexpr = 176 if CUT.in_fp8 else 168 if UNPACKS else 160
    stages = Stages(
        allocate_tiles(dtype, SLOTS, 64, WIDTH // EACH),
        # A group that unpacks a piece is the one that freed it. Where pieces are copied, each thread arrives.
        Ring(allocate_barriers(SLOTS, 1), ()) if UNPACKS else allocate_ring(SLOTS, 128, 1),
        allocate_tiles(dtype, ROPES, 64, 64),
        allocate_words(gl.float32, 2, 64),
        allocate_barriers(2, 1),
        allocate_barriers(ROPES, 2),
        allocate_words(gl.float32, 2, 64),
        allocate_barriers(2, 1),
        allocate_words(gl.uint8, 3 if UNPACKS else 2, 64),
        allocate_barriers(2, 1),
        allocate_tiles(dtype, SLOTS // PIECES, 64, 32) if CUT.in_fp8 else (),
        allocate_packed(dtype, FORM) if UNPACKS else (),
    )
    q = allocate_tiles(dtype, PIECES - HELD, 64, WIDTH // EACH), allocate_tiles(dtype, 1, 64, 64 // EACH)
    gl.warp_specialize(
        [
            (weigh, (queries, cache.scales.data, batch, results, runs, stages, q, FORM, CUT, ENDING)),
            (load_packed if UNPACKS else _load, (queries, cache, batch, runs, stages, FORM, CUT)),
            (accumulate, (queries, batch, results, runs, stages, FORM, CUT, ENDING, gl.constexpr(0))),
            (accumulate, (queries, batch, results, runs, stages, FORM, CUT, ENDING, gl.constexpr(1))),
        ],
        [4, 4, 4],
        [40 if UNPACKS else 56, REGISTERS, REGISTERS],
    )
    keep_barriers(stages)
