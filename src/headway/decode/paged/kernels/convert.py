"""The warpgroup of the paged Hopper kernel that makes an fp8 cache's tiles fit for the tensor cores.

It stands between the loader, which fills rings of bytes, and the rings that the groups read. Under 16-bit queries it
widens K and V to their dtype, which rounds nothing. Under fp8 queries K needs nothing, and V is transposed.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, fence_async_shared, mbarrier
from headway.blocks.pipeline import as_pairs, release, slot, wait_for, wait_until_free
from headway.dense.hopper.forward.transpose_v import in_operand_order
from headway.dense.hopper.row_tiles import STOP, receive_rows

# Counts of tiles are wrapped to this period, in which every ring comes back to its first slot and phase.
CYCLE = gl.constexpr(24)
# From four pairs of bytes, the first of each and the second of each.
_APART = gl.constexpr("prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;")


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
def _layout(columns):
    """Each thread has 16 codes, and a quarter of a warp lies down eight rows, so that neither side has conflicts."""
    along = min(4, columns // 16)
    return gl.BlockedLayout([1, 16], [32 // along, along], [4, 1], [0, 1])


@gluon.jit
def _widen(raw, shared, n, flip, KIND: gl.constexpr):
    """Raw products need a positive scale. So where the descale makes it negative, K changes its sign instead."""
    WIDENING: gl.constexpr = _widening(KIND, shared.k[0].dtype)
    wait_for(raw.k_ring.full, n)
    k = slot(raw.k, n).load(_layout(raw.k.shape[2]))
    wait_for(raw.v_ring.full, n)
    v = slot(raw.v, n).load(_layout(raw.v.shape[2]))
    if flip:
        k ^= 0x80
    wait_until_free(shared.k_ring, n)
    wait_until_free(shared.v_ring, n)
    slot(shared.k[0], n).store(gl.inline_asm_elementwise(WIDENING, "=r,=r,r", [k], shared.k[0].dtype, True, 4))
    slot(shared.v[0], n).store(gl.inline_asm_elementwise(WIDENING, "=r,=r,r", [v], shared.v[0].dtype, True, 4))
    fence_async_shared()
    barrier()
    mbarrier.arrive(slot(shared.k_ring.full, n))
    release(raw.k_ring, n)


@gluon.constexpr_function
def _transposed_layout(pairs, keys):
    """As `ldmatrix` transposes. A thread's first four values are keys that lie together in `in_operand_order`."""
    registers = [[0, 1]] + [[0, key] for key in (8, 16, 32, 64) if key < keys] + [[x, 0] for x in (32, 64) if x < pairs]
    lanes, warps = [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]], [[8, 0], [16, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [pairs, keys])


@gluon.jit
def _transpose(raw, shared, n):
    """Its bytes come in pairs, since nothing transposes less than 16 bits at a time."""
    KEYS: gl.constexpr = raw.v.shape[1]
    PAIRS: gl.constexpr = raw.v.shape[2] // 2
    wait_for(raw.v_ring.full, n)
    pairs = as_pairs(slot(raw.v, n)).permute((1, 0)).load(_transposed_layout(PAIRS, KEYS))
    even, odd = gl.inline_asm_elementwise(_APART, "=r,=r,r,r", [pairs], (gl.uint8, gl.uint8), True, 4)
    columns = gl.join(even, odd).permute(0, 2, 1).reshape(2 * PAIRS, KEYS)
    wait_until_free(shared.v_ring, n)
    slot(shared.v[0], n).store(in_operand_order(columns).to(shared.v[0].dtype, bitcast=True))
    fence_async_shared()
    barrier()


@gluon.jit
def convert_tiles(raw, shared, KIND: gl.constexpr, F: gl.constexpr):
    n, tiles = 0, gl.to_tensor(0)
    work_tile = receive_rows(shared, n)
    while work_tile.mode != STOP:
        barrier()
        release(shared.work_ring, n)
        for tile in range(tiles, tiles + work_tile.end - work_tile.start):
            if F.fp8:
                _transpose(raw, shared, tile)
            else:
                _widen(raw, shared, tile, work_tile.more[0] < 0, KIND)
            mbarrier.arrive(slot(shared.v_ring.full, tile))
            release(raw.v_ring, tile)
        n, tiles = n + 1, (tiles + work_tile.end - work_tile.start) % CYCLE
        work_tile = receive_rows(shared, n)
