"""Bring a tile of query rows into shared memory, for both Hopper kernels."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from headway.device.hopper import barrier, fence_async_shared
from headway.device.pipeline import allocate_tiles, allocate_words
from headway.latent.kernels.schedule import locate_queries


class QueryTile(NamedTuple):
    """`latent` and `rope` hold one tile each. `factors` undo the scaling of rows that were fitted to float16."""

    latent: Any
    rope: Any
    factors: Any


@gluon.constexpr_function
def _layout(warps):
    """Sixteen rows at a time, each within one warp."""
    return gl.BlockedLayout([1, 8], [16 // warps, 2 * warps], [warps, 1], [1, 0])


@gluon.jit
def allocate_queries(dtype: gl.constexpr, ROWS: gl.constexpr):
    latent, rope = allocate_tiles(dtype, 1, ROWS, 512), allocate_tiles(dtype, 1, ROWS, 64)
    return QueryTile(latent, rope, allocate_words(gl.float32, 1, ROWS).index(0))


@gluon.jit
def _copy(queries, part, sequence, rows, destination):
    starts = locate_queries(part, sequence, rows).to(gl.pointer_type(destination.dtype))
    columns = gl.arange(0, destination.shape[1], gl.SliceLayout(0, _layout(gl.num_warps())))
    live = rows < queries.count * queries.heads
    async_copy.async_copy_global_to_shared(
        destination, gl.multiple_of(starts, 16)[:, None] + columns[None, :], live[:, None]
    )


@gluon.jit
def fetch_queries(queries, tile, sequence, first_row):
    """Start copying the rows' bits into the tile, as one group of `cp.async`."""
    rows = first_row + gl.arange(0, tile.latent.shape[1], gl.SliceLayout(1, _layout(gl.num_warps())))
    _copy(queries, queries.latent, sequence, rows, tile.latent.index(0))
    _copy(queries, queries.rope, sequence, rows, tile.rope.index(0))
    async_copy.commit_group()


@gluon.jit
def _dealt(x, HANDS: gl.constexpr):
    """Each `8 * HANDS` columns, dealt in turn into groups of 8."""
    return x.reshape(16, x.shape[1] // (8 * HANDS), 8, HANDS).permute(0, 1, 3, 2).reshape(16, x.shape[1])


@gluon.jit
def settle_queries(queries, tile, rows, HANDS: gl.constexpr):
    """Make the rows that have arrived ready for `wgmma`. Returns what to multiply the scores of `rows` by.

    Their columns are dealt into the order in which words of `HANDS` values unpack. For a tile of float16, each row of
    bfloat16 is scaled by the power of two that brings its largest value just under 2 ** 15, which loses nothing.
    """
    FIT: gl.constexpr = queries.latent.data.dtype.element_ty != tile.latent.dtype
    LAYOUT: gl.constexpr = _layout(gl.num_warps())
    barrier()
    if FIT or HANDS > 1:
        for first in gl.static_range(0, gl.constexpr(tile.latent.shape[1]), 16):
            latents, ropes = tile.latent.index(0).slice(first, 16), tile.rope.index(0).slice(first, 16)
            latent, rope = latents.load(LAYOUT), ropes.load(LAYOUT)
            if FIT:
                latent, rope = latent.to(gl.bfloat16, bitcast=True), rope.to(gl.bfloat16, bitcast=True)
                latent, rope = latent.to(gl.float32), rope.to(gl.float32)
                largest = gl.maximum(gl.max(gl.abs(latent), 1), gl.max(gl.abs(rope), 1))
                exponent = gl.maximum((largest.to(gl.int32, bitcast=True) >> 23) - 14, 1)
                growth = (254 - exponent << 23).to(gl.float32, bitcast=True)[:, None]
                latent, rope = (latent * growth).to(gl.float16), (rope * growth).to(gl.float16)
                tile.factors.slice(first, 16).store((exponent << 23).to(gl.float32, bitcast=True))
            barrier()
            latents.store(_dealt(latent, HANDS))
            ropes.store(_dealt(rope, HANDS))
    fence_async_shared()
    barrier()
    if FIT:
        return tile.factors.load(rows.type.layout) * queries.scale
    else:
        return gl.full(rows.shape, 1.0, gl.float32, rows.type.layout) * queries.scale
