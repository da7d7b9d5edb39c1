"""Bring a tile of query rows into shared memory, for both Hopper kernels."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from headway.device.hopper import barrier, fence_async_shared
from headway.device.pipeline import allocate_tiles, allocate_words
from headway.latent.kernels.loader import prefetch
from headway.latent.kernels.schedule import locate_queries

ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class QueryTile(NamedTuple):
    """`factors` undo each row's scaling, where bfloat16 queries were fitted to float16."""

    latent: Any
    rope: Any
    factors: Any


@gluon.jit
def allocate_queries(dtype: gl.constexpr, COUNT: gl.constexpr):
    latent, rope = allocate_tiles(dtype, 1, COUNT, 512), allocate_tiles(dtype, 1, COUNT, 64)
    return QueryTile(latent.index(0), rope.index(0), allocate_words(gl.float32, COUNT // 16, 16))


@gluon.jit
def _cells(queries, sequence, first_row, COUNT: gl.constexpr):
    rows = first_row + gl.arange(0, COUNT, gl.SliceLayout(1, ROWS))
    latent = locate_queries(queries, queries.latent, sequence, rows)[:, None]
    rope = locate_queries(queries, queries.rope, sequence, rows)[:, None]
    return (
        latent + gl.arange(0, 512, gl.SliceLayout(0, ROWS))[None, :],
        rope + gl.arange(0, 64, gl.SliceLayout(0, ROWS))[None, :],
        (rows < queries.count * queries.heads)[:, None],
    )


@gluon.jit
def _fit_to_float16(queries, tile, sequence, first_row):
    """Scale each row by the power of two that brings its largest value just under 2 ** 15, which is exact."""
    for i in gl.static_range(gl.constexpr(tile.factors.shape[0])):
        latent_cells, rope_cells, live = _cells(queries, sequence, first_row + 16 * i, 16)
        latent, rope = gl.load(latent_cells, live, 0.0).to(gl.float32), gl.load(rope_cells, live, 0.0).to(gl.float32)
        largest = gl.maximum(gl.max(gl.abs(latent), 1), gl.max(gl.abs(rope), 1))
        exponent = gl.maximum((largest.to(gl.int32, bitcast=True) >> 23) - 14, 1)
        growth = (254 - exponent << 23).to(gl.float32, bitcast=True)[:, None]
        tile.latent.slice(16 * i, 16).store((latent * growth).to(gl.float16))
        tile.rope.slice(16 * i, 16).store((rope * growth).to(gl.float16))
        tile.factors.index(i).store((exponent << 23).to(gl.float32, bitcast=True))


@gluon.jit
def load_queries(queries, tile, sequence, first_row, rows):
    """Fill the tile, once no product reads it. Returns what to multiply the scores of `rows` by."""
    COUNT: gl.constexpr = tile.latent.shape[0]
    factors = gl.full([COUNT], 1.0, gl.float32, rows.type.layout)
    if queries.latent.data.dtype.element_ty == tile.latent.dtype:
        latent_cells, rope_cells, live = _cells(queries, sequence, first_row, COUNT)
        async_copy.async_copy_global_to_shared(tile.latent, latent_cells, live)
        async_copy.async_copy_global_to_shared(tile.rope, rope_cells, live)
        async_copy.commit_group()
        async_copy.wait_group(0)
        fence_async_shared()
        barrier()
    else:
        _fit_to_float16(queries, tile, sequence, first_row)
        fence_async_shared()
        barrier()
        factors = tile.factors._reinterpret(gl.float32, [COUNT], tile.factors.layout).load(rows.type.layout)
    return factors * queries.scale


@gluon.jit
def prefetch_queries(queries, sequence, first_row, wanted, COUNT: gl.constexpr):
    """Start bringing a later sequence's rows into L2."""
    LINES: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    rows = first_row + gl.arange(0, COUNT, gl.SliceLayout(1, LINES))
    lines = gl.arange(0, 8, gl.SliceLayout(0, LINES))[None, :]
    live = (wanted & (rows < queries.count * queries.heads))[:, None]
    prefetch(locate_queries(queries, queries.latent, sequence, rows)[:, None] + lines * 64, live & (lines < 8))
    prefetch(locate_queries(queries, queries.rope, sequence, rows)[:, None] + lines * 0, live & (lines == 0))
