"""How the wide kernel loads the tiles that its products read as they are: a plain cache's, and fp8 under an fp8 q.

A tile that lies within one page is a *box* for TMA. Any other is gathered. No fence stands between a gathered tile and
`wgmma`: its barrier flips only when the copies have landed, which NVIDIA's own kernels rely on too.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents

from headway.blocks.hopper import arrive_after_copies, barrier, mbarrier, tma_load
from headway.blocks.overlap import prefetch
from headway.blocks.pipeline import slot, wait_until_free
from headway.blocks.split_kv import ceil_div, in_cache
from headway.blocks.tma import ROWS
from headway.decode.latent.kernels.gather import (
    MISSING,
    copy_latents,
    copy_ropes,
    copy_rows,
    first_tile,
    my_run,
    take_tile,
)
from headway.decode.latent.kernels.schedule import locate
from headway.decode.latent.kernels.wide_stages import IN_EACH_WARP, PIECES, WIDTH, mark, wait_until_summed

# Each thread has one of the eight lines of a key's latent values.
_KEY_LINES = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _gather_tile(cache, tile, stages, n, FORM: gl.constexpr, CUT: gl.constexpr):
    if CUT.in_fp8:
        wait_until_free(stages.ring, n)
        copy_rows(cache, tile, slot(stages.latents, n), slot(stages.rope_words, n), FORM)
        arrive_after_copies(slot(stages.ring.full, n))
    else:
        for i in gl.static_range(PIECES):
            wait_until_free(stages.ring, PIECES * n + i)
            copy_latents(cache, tile, WIDTH * i, slot(stages.latents, PIECES * n + i), FORM)
            if i == 0:
                mark(cache, tile, stages, n, FORM)
            if i == PIECES - 1:
                wait_until_summed(stages, n)
                if FORM.rope > 0:
                    copy_ropes(cache, tile, slot(stages.ropes, n), FORM)
            arrive_after_copies(slot(stages.ring.full, PIECES * n + i))


@gluon.jit
def gather_tiles(queries, cache, batch, runs, stages, FORM: gl.constexpr, CUT: gl.constexpr):
    run, _ = my_run(queries, batch, runs, CUT)
    tile, at = take_tile(batch, first_tile(batch, run, FORM, CUT), FORM, CUT)
    gdc_launch_dependents()
    for n in range(run.count):
        later, at = take_tile(batch, at, FORM, CUT)
        _gather_tile(cache, tile, stages, n, FORM, CUT)
        tile = later


@gluon.jit
def _box_of(cache, batch, steps, tile, FORM: gl.constexpr, CUT: gl.constexpr):
    """Where the keys of a tile that the cache holds end, as `blocks.tma` counts, and how many they are."""
    capacity = (batch.sequences if CUT.unit == "item" else batch).capacity
    page, row, count = tile.pages.to(gl.int32), 0, gl.minimum(gl.minimum(tile.length, capacity) - tile.first, 64)
    if FORM.addressing == "packed":
        count = gl.minimum(count, cache.pages - page)
    elif FORM.addressing == "table":
        row = (tile.first.to(gl.uint32) % FORM.page_size).to(gl.int32)
    else:
        row = tile.first
    held = in_cache(cache, tile.pages)
    return gl.where(held, page * steps.entry + (row + count) * steps.row, 0), gl.where(held, count, 0)


@gluon.jit
def _send_box(latents, ropes, rope_column, end, count, stages, n, FORM: gl.constexpr, CUT: gl.constexpr):
    """One thread sends it, after a barrier: a warp that was late for a wait could miss its phase."""
    PARTS: gl.constexpr = 1 if CUT.in_fp8 else PIECES
    if CUT.boxes == "alone":  # memory is quicker when it is asked for whole rows at once
        wait_until_summed(stages, n)
    for i in gl.static_range(PARTS):
        wait_until_free(stages.ring, PARTS * n + i)
        if i == 0:
            slot(stages.marks, n).store(gl.where(gl.arange(0, 64, IN_EACH_WARP) < count, 0, MISSING).to(gl.uint8))
        if i == PARTS - 1 and FORM.rope == 0:  # the weights need that place all the same
            wait_until_summed(stages, n)
        barrier()
        full = slot(stages.ring.full, PARTS * n + i)
        mbarrier.expect(full, latents.block_type.nbytes + ropes.block_type.nbytes * (FORM.rope > 0 and i == PARTS - 1))
        tma_load(latents, (ROWS, end, ROWS - count, WIDTH * i), full, slot(stages.latents, PARTS * n + i))
    if CUT.in_fp8:
        tma_load(ropes, (ROWS, end, ROWS - count, rope_column), full, slot(stages.rope_words, n))
    elif FORM.rope > 0:
        wait_until_summed(stages, n)
        barrier()
        tma_load(ropes, (ROWS, end, ROWS - count, rope_column), full, slot(stages.ropes, n))


@gluon.jit
def _prefetch_keys(cache, tile, first, stop, FORM: gl.constexpr):
    """Not through TMA, where the boxes would queue behind them."""
    for key in range(first, stop, 16):
        keys = key + gl.arange(0, 16, gl.SliceLayout(1, _KEY_LINES))[:, None]
        lines = gl.arange(0, 8, gl.SliceLayout(0, _KEY_LINES))[None, :]
        pages = tile.pages + keys if FORM.addressing == "packed" else tile.pages
        prefetch(locate(cache.latent, pages, tile.first + keys, FORM) + 64 * lines, keys < stop)
        if FORM.rope > 0:
            prefetch(locate(cache.rope, pages, tile.first + keys, FORM), keys < stop)


@gluon.jit
def send_boxes(latents, ropes, steps, queries, cache, batch, runs, stages, FORM: gl.constexpr, CUT: gl.constexpr):
    """The ring is too short to hide the time that memory takes. So programs that share their keys each bring a part
    of the next tile into L2."""
    run, first_row = my_run(queries, batch, runs, CUT)
    tile, at = take_tile(batch, first_tile(batch, run, FORM, CUT), FORM, CUT, None)
    end, count = _box_of(cache, batch, steps, tile, FORM, CUT)
    tile, at = take_tile(batch, at, FORM, CUT, None)
    rope_column = cache.rope.offset.to(gl.int32) // (2 if CUT.in_fp8 else 1)
    share = ceil_div(64, ceil_div(queries.count * queries.heads, 64))
    first = first_row // 64 * share
    gdc_launch_dependents()
    for n in range(run.count):
        _send_box(latents, ropes, rope_column, end, count, stages, n, FORM, CUT)
        end, count = _box_of(cache, batch, steps, tile, FORM, CUT)
        if CUT.boxes == "shared":
            _prefetch_keys(cache, tile, first, gl.minimum(first + share, count), FORM)
        tile, at = take_tile(batch, at, FORM, CUT, None)
