"""The ring of K and V in a Hopper kernel that has no loader, and whose warps fetch their own tiles."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.bounded import load_rows
from headway.device.hopper import mbarrier
from headway.device.pipeline import allocate_barriers, allocate_tiles, slot


class KeyRing(NamedTuple):
    k: Any
    v: Any
    k_full: Any
    v_full: Any


@gluon.jit
def allocate_keys(K, V, STAGES: gl.constexpr):
    return KeyRing(
        allocate_tiles(K.dtype, STAGES, K.block_shape[2], K.block_shape[3]),
        allocate_tiles(V.dtype, STAGES, V.block_shape[2], V.block_shape[3]),
        allocate_barriers(STAGES, 1),
        allocate_barriers(STAGES, 1),
    )


@gluon.jit
def fetch(tensor, work, extent, head, row, tiles, full, n):
    """Start to fill the slot of tile `n`, with which every warp must have finished."""
    mbarrier.expect(slot(full, n), tensor.descriptor.block_type.nbytes)
    load_rows(tensor, work, extent, head, row, 0, slot(full, n), slot(tiles, n))


@gluon.jit
def fetch_keys(source, ring, tile, n):
    """The same for the keys and values of `tile`."""
    K, V, work, kv_head = source
    fetch(K, work, work.kv, kv_head, tile * ring.k.shape[1], ring.k, ring.k_full, n)
    fetch(V, work, work.kv, kv_head, tile * ring.k.shape[1], ring.v, ring.v_full, n)
