"""Latent decoding on Hopper, for tiles of 64 rows: its entry point."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.code import prefetch_code
from headway.blocks.pipeline import (
    Ring,
    allocate_barriers,
    allocate_ring,
    allocate_tiles,
    allocate_words,
    keep_barriers,
)
from headway.decode.latent.kernels.gather import prefetch_batch, prepare_stand_in
from headway.decode.latent.kernels.unpack import key_dtype
from headway.decode.latent.kernels.wide_loader import gather_tiles, send_boxes
from headway.decode.latent.kernels.wide_packed import allocate_packed, load_packed
from headway.decode.latent.kernels.wide_queries import guess_queries
from headway.decode.latent.kernels.wide_scores import weigh
from headway.decode.latent.kernels.wide_stages import PIECES, WIDTH, Stages, scores_go_first
from headway.decode.latent.kernels.wide_values import accumulate


@gluon.jit
def decode_wide(
    queries,
    cache,
    batch,
    results,
    runs,
    FORM: gl.constexpr,
    CUT: gl.constexpr,
    ENDING: gl.constexpr,
    latents,
    ropes,
    steps,
):
    """A program owns 64 rows and a run of key tiles, and each tile passes through three kinds of warpgroup.

    The first loads it. The second scores it, and writes the weights over its rotary keys. Two more each add the
    weighted values to half of the output's columns, while the second is already on the next tile. Over a quantised
    cache, those two also unpack the tile after that.

    `in_fp8`, q is fp8 too. The scores then come from the fp8 tensor cores, and the summing groups unpack only
    for themselves, in registers. The last three arguments describe the cache to TMA, if the tiles are `boxes`.
    """
    dtype: gl.constexpr = key_dtype(FORM.format, results.out.dtype.element_ty)
    prefetch_code("decode_wide")
    if CUT.unit == "sequence":
        prefetch_batch(batch, FORM)
    if CUT.unit != "item":
        guess_queries(queries, batch, runs, FORM, CUT)
    if FORM.stand_in:
        prepare_stand_in(cache)
    UNPACKS: gl.constexpr = FORM.format != "plain" and not CUT.in_fp8
    BOXES: gl.constexpr = CUT.boxes is not None
    HELD: gl.constexpr = 0 if CUT.in_fp8 else 2  # pieces of q in registers, whose room goes to the ring or to `packed`
    EACH: gl.constexpr = 2 if CUT.in_fp8 else 1
    SLOTS: gl.constexpr = 4 if CUT.in_fp8 else 2 * PIECES + (0 if UNPACKS else HELD)
    ROPES: gl.constexpr = 3 if FORM.format == "fp8_blocks" else 2  # whose rotary values are copied a tile earlier
    # Registers for a thread. The loader has what is left, from 32 to 56.
    SCORING: gl.constexpr = (120 if BOXES else 104) if CUT.in_fp8 else 160 if BOXES else 152
    SUMMING: gl.constexpr = 176 if CUT.in_fp8 else 160
    stages = Stages(
        allocate_tiles(dtype, SLOTS, 64, 256 if CUT.in_fp8 else WIDTH),
        # A group that unpacks a piece is the one that freed it. Where pieces are gathered, each thread arrives.
        Ring(allocate_barriers(SLOTS, 1), ()) if UNPACKS else allocate_ring(SLOTS, 1 if BOXES else 128, EACH),
        allocate_tiles(dtype, ROPES, 64, 64),
        allocate_words(gl.float32, 2, 64),
        allocate_barriers(2, 1),
        allocate_barriers(ROPES, 2),
        allocate_words(gl.float32, 2, 64),
        allocate_barriers(2, 1),
        allocate_words(gl.uint8, 4, 64),
        allocate_barriers(2, 1) if scores_go_first(FORM, CUT) else (),
        allocate_tiles(dtype, SLOTS, 64, 32) if CUT.in_fp8 else (),
        allocate_packed(dtype, FORM) if UNPACKS else (),
    )
    q = allocate_tiles(dtype, PIECES - HELD, 64, WIDTH // EACH), allocate_tiles(dtype, 1, 64, 64 // EACH)
    gl.warp_specialize(
        [
            (send_boxes, (latents, ropes, steps, queries, cache, batch, runs, stages, FORM, CUT))
            if BOXES
            else (load_packed if UNPACKS else gather_tiles, (queries, cache, batch, runs, stages, FORM, CUT)),
            (weigh, (queries, cache.scales.data, batch, results, runs, stages, q, FORM, CUT, ENDING)),
            (accumulate, (queries, batch, results, runs, stages, FORM, CUT, ENDING, gl.constexpr(0))),
            (accumulate, (queries, batch, results, runs, stages, FORM, CUT, ENDING, gl.constexpr(1))),
        ],
        [4, 4, 4],
        [SCORING, SUMMING, SUMMING],
    )
    keep_barriers(stages)
