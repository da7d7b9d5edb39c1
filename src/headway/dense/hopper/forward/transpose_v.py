"""Lay V out for the fp8 tensor cores, which take a product's right operand only with its keys contiguous."""

import triton
import triton.language as tl

from headway.blocks.overlap import follow
from headway.blocks.tiles import locate
from headway.blocks.views import load_rows, row_pointers


@triton.jit
def in_operand_order(x):
    """`[rows, keys]`, with each 16 keys in the order in which a thread's scores are an fp8 operand as they stand."""
    return x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape[0], x.shape[1])


@triton.jit
def transposed_tile(batch, work, kv_head, key, tiles, KEYS: tl.constexpr, F: tl.constexpr):
    """Which tile holds `key`. Each KV head of a batch entry has `tiles`, numbered as `locate` has them."""
    first = (work.entry * (batch.heads // batch.group) + kv_head) * tiles
    if F.packed:
        first += work.kv.start // KEYS + work.sequence + 1
    return first + key // KEYS


@triton.jit
def transpose_v(V, V_TRANSPOSED, batch, order, KEYS: tl.constexpr, W: tl.constexpr, F: tl.constexpr):
    """A program copies `KEYS` rows of bytes to a tile `[v_width, KEYS]`, with zeros for the hidden ones."""
    follow(F.overlap)
    work = locate(tl.program_id(0), order, batch, KEYS, True, F)
    if work.first < work.kv.length:
        keys = work.first + tl.arange(0, KEYS)
        pointers = row_pointers(V, work.entry, work.head, work.kv.start + keys)
        v = load_rows(pointers, keys < work.kv.length, W.v_dim, W.v_width, 0)
        tile = transposed_tile(batch, work, work.head, work.first, order.tiles, KEYS, F).to(tl.int64)
        cells = tl.arange(0, W.v_width)[:, None] * KEYS + tl.arange(0, KEYS)[None, :]
        tl.store(V_TRANSPOSED + tile * (W.v_width * KEYS) + cells, in_operand_order(v.T))
