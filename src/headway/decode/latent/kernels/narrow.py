"""Latent decoding on Hopper for tiles of 16 or 32 rows: its shared memory, its loader and its entry point."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language.extra.cuda import gdc_launch_dependents

from headway.blocks.hopper import barrier, mbarrier
from headway.blocks.pipeline import (
    allocate_ring,
    allocate_tiles,
    allocate_words,
    keep_barriers,
    post,
    slot,
    wait_until_free,
)
from headway.decode.latent.kernels.gather import (
    copy_queries,
    copy_rows,
    first_tile,
    my_run,
    prefetch_batch,
    prepare_stand_in,
    read_codes,
    take_tile,
)
from headway.decode.latent.kernels.narrow_scores import score
from headway.decode.latent.kernels.narrow_values import weigh_values
from headway.decode.latent.kernels.schedule import segment_of
from headway.decode.latent.kernels.tokens import tokens_of
from headway.decode.latent.kernels.unpack import key_dtype, scale_values, values_per_word


class Segments(NamedTuple):
    """A ring of segments: their queries, and the words `(tiles, sequence, keys left, slot)`. No tiles means stop."""

    words: Any
    latents: Any
    ropes: Any
    ring: Any


class Stages(NamedTuple):
    """A ring of key tiles, with mxfp4's scales as `[blocks, keys]`."""

    latents: Any
    ropes: Any
    latent_scales: Any
    rope_scales: Any
    ring: Any


class Scored(NamedTuple):
    """A ring of two tiles' scores, a half from each scorer, and where they are unpacked only once, their `latents`."""

    halves: Any
    latents: Any
    ring: Any


@gluon.jit
def _finish_tile(stages, n, codes):
    """`codes` are mxfp4's scale bytes, or else `()`."""
    if len(codes) > 0:
        slot(stages.latent_scales, n).store(scale_values(codes[0], stages.latents.dtype).permute(1, 0))
        slot(stages.rope_scales, n).store(scale_values(codes[1], stages.latents.dtype).permute(1, 0))
    barrier()
    mbarrier.arrive(slot(stages.ring.full, n))


@gluon.jit
def _send_tiles(cache, batch, stages, tile, at, first, count, FORM: gl.constexpr, CUT: gl.constexpr):
    """Gives the next tile, and the cursor. mxfp4's scales pass through registers: a tile is finished only once the
    next is on its way, or the wait for them would leave nothing in flight."""
    SCALED: gl.constexpr = FORM.format == "mxfp4"
    if SCALED:
        codes = [gl.zeros_like(x) for x in read_codes(cache, tile, FORM)]
    for n in range(first, first + count):
        ahead, at = take_tile(batch, at, FORM, CUT)
        wait_until_free(stages.ring, n)
        copy_rows(cache, tile, slot(stages.latents, n), slot(stages.ropes, n), FORM)
        async_copy.mbarrier_arrive(slot(stages.ring.full, n))
        if SCALED:
            if n > first:
                _finish_tile(stages, n - 1, codes)
            codes = read_codes(cache, tile, FORM)
        else:
            _finish_tile(stages, n, ())
        tile = ahead
    if SCALED:
        _finish_tile(stages, first + count - 1, codes)
    return tile, at


@gluon.jit
def _load(queries, cache, batch, results, runs, segments, stages, FORM: gl.constexpr, CUT: gl.constexpr):
    run, first_row = my_run(queries, batch, runs, CUT)
    tile, at = take_tile(batch, first_tile(batch, run, FORM, CUT), FORM, CUT)
    prepare_stand_in(cache)
    gdc_launch_dependents()
    m, n = 0, 0
    while n < run.count:
        segment = segment_of(results, run, run.sequence + m, tile.length, n, CUT)
        tiles, left = segment.stop - segment.first, segment.length - tile.first
        wait_until_free(segments.ring, m)
        tokens = tokens_of(queries, batch, segment.sequence, CUT)
        copy_queries(queries, queries.latent, tokens, first_row, 0, slot(segments.latents, m), CUT)
        copy_queries(queries, queries.rope, tokens, first_row, 0, slot(segments.ropes, m), CUT)
        async_copy.mbarrier_arrive(slot(segments.ring.full, m))
        post(segments.ring, segments.words, m, (tiles, segment.sequence, left, segment.slot))
        tile, at = _send_tiles(cache, batch, stages, tile, at, n, tiles, FORM, CUT)
        m, n = m + 1, n + tiles
    post(segments.ring, segments.words, m, (0,))


@gluon.jit
def decode_narrow(queries, cache, batch, results, runs, FORM: gl.constexpr, CUT: gl.constexpr, P: gl.constexpr):
    """A program owns a tile of rows and a run of key tiles, and each tile passes through three kinds of warpgroup.

    The first loads it. Two more each score half its columns. The last two turn the scores into weights and sum the
    values, while the scorers are on the next tile and the rest of the ring is in flight.

    Both products are transposed: keys (then latent values) are their rows, and the few query rows their columns.
    Quantised words are unpacked in registers for each, or just `once`, by scorers that leave the values behind.
    """
    EACH: gl.constexpr = values_per_word(FORM.format)
    SCALES: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    SCORES: gl.constexpr = gl.SwizzledSharedLayout(8, 2, 4, [0, 1])
    dtype: gl.constexpr = key_dtype(FORM.format, results.out.dtype.element_ty)
    prefetch_batch(batch, FORM)
    segments = Segments(
        allocate_words(gl.int32, P.segments, 4),
        allocate_tiles(dtype, P.segments, CUT.rows, 512),
        allocate_tiles(dtype, P.segments, CUT.rows, 64),
        allocate_ring(P.segments, 1, 3),
    )
    stages = Stages(
        allocate_tiles(dtype, P.stages, 64, 512 // EACH),
        allocate_tiles(dtype, P.stages, 64, 64 // EACH),
        gl.allocate_shared_memory(dtype, [P.stages, 16, 64], SCALES),
        gl.allocate_shared_memory(dtype, [P.stages, 2, 64], SCALES),
        allocate_ring(P.stages, 1, 2 if P.once else 1),
    )
    scored = Scored(
        (
            gl.allocate_shared_memory(gl.float32, [2, 64, CUT.rows], SCORES),
            gl.allocate_shared_memory(gl.float32, [2, 64, CUT.rows], SCORES),
        ),
        allocate_tiles(dtype, 2, 64, 512) if P.once else stages.latents,
        allocate_ring(2, 2, 1),
    )
    rings = segments, stages, scored
    gl.warp_specialize(
        [
            (_load, (queries, cache, batch, results, runs, segments, stages, FORM, CUT)),
            (score, (queries, cache.scales.data, rings, gl.constexpr(0), FORM, P)),
            (score, (queries, cache.scales.data, rings, gl.constexpr(1), FORM, P)),
            (weigh_values, (queries, cache.scales.data, results, rings, FORM, CUT, P)),
        ],
        [4, 4, 8],
        [P.score_registers, P.score_registers, P.value_registers],
    )
    keep_barriers(rings)
