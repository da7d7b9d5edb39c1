"""How the wide kernel takes a quantised cache under 16-bit queries.

The loader copies a tile's words to shared memory as they are. A summing group that is done with a piece then unpacks
the same piece of the tile after next into its place.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents

from headway.blocks.hopper import arrive_after_copies, barrier, fence_async_shared, mbarrier
from headway.blocks.pipeline import (
    allocate_ring,
    allocate_tiles,
    allocate_words,
    release,
    slot,
    wait_for,
    wait_until_free,
)
from headway.decode.latent.kernels.gather import (
    FOR_SCALES,
    copy_latents,
    copy_ropes,
    copy_scales,
    first_tile,
    my_run,
    read_codes,
    take_tile,
)
from headway.decode.latent.kernels.unpack import fp8_rows, mxfp4_rows, scale_values, values_per_word, widened
from headway.decode.latent.kernels.wide_stages import PIECES, WIDTH, mark, wait_until_summed

_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class Packed(NamedTuple):
    """A ring of one tile's pieces, as the cache has them. Its rotary values go with the last.

    Those of fp8_blocks have 16 bits, and go straight to their stage. Its scales are `[piece, key]`. mxfp4's are
    `[tile, key, block]`, for the latent values and for the rotary ones.
    """

    pieces: Any
    ring: Any
    ropes: Any
    scales: Any


@gluon.jit
def allocate_packed(dtype: gl.constexpr, FORM: gl.constexpr):
    EACH: gl.constexpr = values_per_word(FORM.format)
    pieces, ring = allocate_tiles(dtype, PIECES, 64, WIDTH // EACH), allocate_ring(PIECES, 128, 1)
    if FORM.format == "fp8_blocks":
        return Packed(pieces, ring, (), allocate_words(gl.float32, PIECES, 64))
    elif FORM.format == "mxfp4":
        scales = [gl.allocate_shared_memory(dtype, [2, 64, blocks], _UNSWIZZLED) for blocks in (16, 2)]
        return Packed(pieces, ring, allocate_tiles(dtype, 1, 64, 64 // EACH), scales)
    else:
        return Packed(pieces, ring, allocate_tiles(dtype, 1, 64, 64 // EACH), ())


@gluon.jit
def _copy_tile(cache, tile, for_scales, stages, n, FORM: gl.constexpr):
    packed = stages.packed
    if FORM.format == "mxfp4":
        codes = read_codes(cache, for_scales, FORM)
        for i in gl.static_range(gl.constexpr(len(codes))):
            slot(packed.scales[i], n).store(scale_values(codes[i], stages.latents.dtype))
        barrier()
    for i in gl.static_range(PIECES):
        wait_until_free(packed.ring, PIECES * n + i)
        copy_latents(cache, tile, packed.pieces.shape[2] * i, packed.pieces.index(i), FORM)
        if FORM.format == "fp8_blocks":
            copy_scales(cache, for_scales, i, packed.scales.index(i), FORM)
        if i == 0:
            mark(cache, tile, stages, n, FORM)
        if i == PIECES - 1:
            if FORM.format == "fp8_blocks":
                wait_until_summed(stages, n)
                copy_ropes(cache, tile, slot(stages.ropes, n), FORM)
            elif FORM.rope > 0:
                copy_ropes(cache, tile, packed.ropes.index(0), FORM)
        arrive_after_copies(packed.ring.full.index(i))


@gluon.jit
def _take(batch, at, FORM: gl.constexpr, CUT: gl.constexpr):
    """A tile's pages are looked up once for each layout."""
    for_scales = take_tile(batch, at, FORM, CUT, FOR_SCALES)[0]
    tile, at = take_tile(batch, at, FORM, CUT)
    return tile, for_scales, at


@gluon.jit
def load_packed(queries, cache, batch, runs, stages, FORM: gl.constexpr, CUT: gl.constexpr):
    run, _ = my_run(queries, batch, runs, CUT)
    tile, for_scales, at = _take(batch, first_tile(batch, run, FORM, CUT), FORM, CUT)
    gdc_launch_dependents()
    for n in range(run.count):
        later, later_for_scales, at = _take(batch, at, FORM, CUT)
        _copy_tile(cache, tile, for_scales, stages, n, FORM)
        tile, for_scales = later, later_for_scales


@gluon.constexpr_function
def _down_rows(columns):
    """Neighbouring lanes have different rows, which the swizzle puts in different banks, however wide a row is."""
    across = min(4, columns // 8)
    return gl.BlockedLayout([1, 8], [32 // across, across], [4, 1], [0, 1])


@gluon.jit
def _words(tile):
    return tile.load(_down_rows(tile.shape[1]))


@gluon.jit
def _unpack_ropes(stages, n, FORM: gl.constexpr):
    packed, ropes = stages.packed, slot(stages.ropes, n)
    if FORM.format != "fp8_blocks":
        words = _words(packed.ropes.index(0))
        wait_until_summed(stages, n)
        ropes.store(fp8_rows(words) if FORM.format == "fp8" else mxfp4_rows(words, slot(packed.scales[1], n)))
    elif ropes.dtype != gl.bfloat16:
        ropes.store(widened(_words(ropes)).to(ropes.dtype))


@gluon.jit
def unpack_piece(stages, n, PIECE: gl.constexpr, FORM: gl.constexpr):
    """This group must be done with the same piece of tile `n - 2`."""
    packed, piece = stages.packed, PIECES * n + PIECE
    words, place = packed.pieces.index(PIECE), slot(stages.latents, piece)
    wait_for(packed.ring.full, piece)
    if FORM.format == "mxfp4":
        place.store(mxfp4_rows(_words(words), slot(packed.scales[0], n).slice(4 * PIECE, 4, 1)))
    else:
        for first in gl.static_range(0, 64, 32):  # a summing thread has too few registers for all rows at once
            values = fp8_rows(_words(words.slice(first, 32)))
            if FORM.format == "fp8_blocks":
                scales = packed.scales.index(PIECE).slice(first, 32).load(gl.SliceLayout(1, values.type.layout))
                values = (values.to(gl.float32) * scales[:, None]).to(place.dtype)
            place.slice(first, 32).store(values)
    if PIECE == PIECES - 1 and FORM.rope > 0:
        _unpack_ropes(stages, n, FORM)
    fence_async_shared()
    barrier()
    mbarrier.arrive(slot(stages.ring.full, piece))
    release(packed.ring, piece)
