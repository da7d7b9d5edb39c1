"""Lay V out for the fp8 tensor cores, which take a product's right operand only with its keys contiguous."""

import triton
import triton.language as tl

from headway.dense.kernels.tiles import locate
from headway.dense.kernels.views import load_rows, row_pointers
from headway.device.overlap import follow


@triton.jit
def as_turned(x):
    """`[rows, keys]`, with each 16 keys in the order in which a thread's scores are an fp8 operand as they stand."""
    return x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape[0], x.shape[1])


@triton.jit
def turned_tile(batch, work, kv_head, key, tiles, KEYS: tl.constexpr, F: tl.constexpr):
    """Which tile holds `key`. Each KV head of a batch entry has `tiles`, numbered as `locate` has them."""
    first = (work.entry * (batch.heads // batch.group) + kv_head) * tiles
    if F.packed:
        first += work.kv.start // KEYS + work.sequence + 1
    return first + key // KEYS


@triton.jit
def turn_values(V, TURNED, batch, order, KEYS: tl.constexpr, W: tl.constexpr, F: tl.constexpr):
    """A program copies `KEYS` rows of bytes to a tile `[v_width, KEYS]`, with zeros for the hidden ones."""
    follow(F.overlap)
    work = locate(tl.program_id(0), order, batch, KEYS, True, F)
    if work.first < work.kv.length:
        keys = work.first + tl.arange(0, KEYS)
        pointers = row_pointers(V, work.entry, work.head, work.kv.start + keys)
        v = load_rows(pointers, keys < work.kv.length, W.v_dim, W.v_width, 0)
        tile = turned_tile(batch, work, work.head, work.first, order.tiles, KEYS, F).to(tl.int64)
        cells = tl.arange(0, W.v_width)[:, None] * KEYS + tl.arange(0, KEYS)[None, :]
        tl.store(TURNED + tile * (W.v_width * KEYS) + cells, as_turned(v.T))
