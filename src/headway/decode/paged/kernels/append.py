"""Write new tokens' keys and values to their slots of a paged cache."""

import triton
import triton.language as tl

from headway.blocks.fp8 import quantised
from headway.decode.paged.kernels.schedule import read
from headway.decode.paged.kernels.tiles import load_rows, locate_rows, store_rows


@triton.jit
def _write(cache, new, descale, page, row, heads, live, FORMATS: tl.constexpr):
    CACHE: tl.constexpr = FORMATS.cache
    NEW: tl.constexpr = FORMATS.new
    KIND: tl.constexpr = CACHE.kind
    x = load_rows(new, locate_rows(new, 0, tl.program_id(0), heads), live, NEW)
    if KIND != "plain":
        factors = read(descale, 0, tl.where(live, heads, 0))[:, None] if CACHE.descale else 1.0
        x = quantised(x.to(tl.float32), factors, KIND)
    store_rows(cache, locate_rows(cache, page, row, heads), x, live, CACHE)


@triton.jit
def append_heads(k, v, slots, kv_heads, pages, page_size, K: tl.constexpr, V: tl.constexpr, HEADS: tl.constexpr):
    """A program owns some heads of one token. `k` is the cache, the new values and the descale, and `K` two formats.

    There is no output that could show a lost token, so a slot past the end stops the GPU, as in PyTorch's indexing.
    """
    slot = read(slots, tl.program_id(0), 0).to(tl.int64)
    page, row = slot // page_size, slot % page_size
    tl.device_assert((slot < 0) | (page < pages), "append_kv: one of slots lies past the end of k_cache")
    if (slot >= 0) & (page < pages):
        heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)
        _write(k[0], k[1], k[2], page, row, heads, heads < kv_heads, K)
        _write(v[0], v[1], v[2], page, row, heads, heads < kv_heads, V)
