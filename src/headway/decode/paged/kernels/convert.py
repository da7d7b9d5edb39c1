"""The warps of the paged Hopper kernel that widen an fp8 cache's tiles, which rounds nothing.

They stand between the loader, which fills rings of bytes, and the rings that the groups read. K becomes what q is, and
so needs nothing under an fp8 q. V always becomes float16, which takes a quarter of the instructions of bfloat16. The
fp8 tensor cores would need it transposed, and their short sums leave no registers to overlap the exponentials.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, fence_async_shared, mbarrier
from headway.blocks.pipeline import release, slot, wait_for, wait_until_free
from headway.dense.hopper.row_tiles import STOP, receive_rows

# Counts of tiles are wrapped to this period, in which every ring comes back to its first slot and phase.
CYCLE = gl.constexpr(24)


class Bytes(NamedTuple):
    """Tiles as the cache has them, and the rings that serve them."""

    k: Any
    v: Any
    k_ring: Any
    v_ring: Any


@gluon.constexpr_function
def _widening(kind, dtype):
    """PTX from four codes, in $2, to two pairs. bfloat16 goes by way of float16 and float32, which keeps NaN."""
    text = "{ .reg .b16 a, b; .reg .b32 x, y; .reg .b16 l, h; mov.b32 {a, b}, $2;"
    for result, codes in enumerate("ab"):
        text += f"cvt.rn.f16x2.{kind}x2 ${result}, {codes};"
        if dtype == gl.bfloat16:
            text += (
                f"mov.b32 {{l, h}}, ${result}; cvt.f32.f16 x, l; cvt.f32.f16 y, h; prmt.b32 ${result}, x, y, 0x7632;"
            )
    return text + "}"


@gluon.constexpr_function
def _layout(columns, warps):
    """Each thread has 16 codes, and a quarter of a warp lies down eight rows, so that neither side has conflicts."""
    along = min(4, columns // 16)
    return gl.BlockedLayout([1, 16], [32 // along, along], [warps, 1], [0, 1])


@gluon.jit
def _widen(raw, raw_ring, tiles, ring, n, KIND: gl.constexpr):
    WIDENING: gl.constexpr = _widening(KIND, tiles.dtype)
    KEYS: gl.constexpr = min(raw.shape[1], 2048 * gl.num_warps() // raw.shape[2])  # at a time, as the registers allow
    wait_for(raw_ring.full, n)
    wait_until_free(ring, n)
    for first in gl.static_range(0, gl.constexpr(raw.shape[1]), KEYS):
        codes = slot(raw, n).slice(first, KEYS).load(_layout(raw.shape[2], gl.num_warps()))
        values = gl.inline_asm_elementwise(WIDENING, "=r,=r,r", [codes], tiles.dtype, True, 4)
        slot(tiles, n).slice(first, KEYS).store(values)
    fence_async_shared()
    barrier()
    mbarrier.arrive(slot(ring.full, n))
    release(raw_ring, n)


@gluon.jit
def convert_tiles(raw, shared, KIND: gl.constexpr):
    n, tiles = 0, gl.to_tensor(0)
    work_tile = receive_rows(shared, n)
    while work_tile.mode != STOP:
        barrier()
        release(shared.work_ring, n)
        for tile in range(tiles, tiles + work_tile.end - work_tile.start):
            if raw.k.dtype != shared.k[0].dtype:
                _widen(raw.k, raw.k_ring, shared.k[0], shared.k_ring, tile, KIND)
            _widen(raw.v, raw.v_ring, shared.v[0], shared.v_ring, tile, KIND)
        n, tiles = n + 1, (tiles + work_tile.end - work_tile.start) % CYCLE
        work_tile = receive_rows(shared, n)
