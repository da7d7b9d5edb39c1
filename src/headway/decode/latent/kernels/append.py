"""Quantise new tokens and write them to their slots. It gives the same bits as `quantize_latents`."""

import triton
import triton.language as tl

from headway.blocks.fp8 import magnitude_code, quantised, sign_bit
from headway.decode.latent.kernels.append_blocks import block_of, write_blocks, write_tail


@triton.jit
def _row(part, page, row):
    return part.data + part.offset + page * part.page_stride + row * part.row_stride


@triton.jit
def _append_part(cache, part, source, page, row, START: tl.constexpr, WIDTH: tl.constexpr, FORMAT: tl.constexpr):
    """The `WIDTH` values of a token that begin at value `START`."""
    PADDED: tl.constexpr = triton.next_power_of_2(WIDTH)
    columns = tl.arange(0, PADDED)
    x = tl.load(_row(source, tl.program_id(0), 0) + columns, columns < WIDTH, 0.0).to(tl.float32)
    if FORMAT == "plain":
        tl.store(_row(part, page, row) + columns, x.to(part.data.dtype.element_ty), columns < WIDTH)
    elif FORMAT == "fp8":
        tl.store(_row(part, page, row) + columns, quantised(x, tl.load(cache.scales.data), "e4m3"), columns < WIDTH)
    else:
        x = x.reshape(PADDED // 32, 32)
        # As integers, magnitudes keep their order, and NaN is the largest.
        amax = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
        spoilt = amax > 0x7F800000
        scales = tl.maximum(tl.minimum(amax >> 23, 254) - 2, 0)
        x *= (254 - scales << 23).to(tl.float32, bitcast=True)[:, None]
        codes = tl.where(spoilt[:, None], 0, magnitude_code(x, 1, 0, 6.0) | sign_bit(x) << 3)
        even, odd = codes.reshape(PADDED // 2, 2).split()
        pairs, blocks = tl.arange(0, PADDED // 2), tl.arange(0, PADDED // 32)
        tl.store(_row(part, page, row) + pairs, (even | odd << 4).to(tl.uint8), pairs < WIDTH // 2)
        cells = _row(cache.scales, page, row) + START // 32 + blocks
        tl.store(cells, tl.where(spoilt, 255, scales).to(tl.uint8), blocks < WIDTH // 32)


@triton.jit
def append_tokens(
    cache, latent, rope, slots, page_size, LATENT: tl.constexpr, ROPE: tl.constexpr, FORMAT: tl.constexpr
):
    """A program owns one token. `latent` and `rope` are the new values, as parts with one token to a page."""
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    page, row = slot // page_size, slot % page_size
    # There is no output that could show a lost token.
    # So a slot past the end stops the GPU, as in PyTorch's indexing.
    tl.device_assert((slot < 0) | (page < cache.pages), "append_latents: one of slots lies past the end of cache")
    if (slot >= 0) & (page < cache.pages):
        if block_of(FORMAT) > 0:
            codes, scales = _row(cache.latent, page, row), _row(cache.scales, page, row)
            write_blocks(_row(latent, tl.program_id(0), 0), codes, scales, LATENT, FORMAT)
            if ROPE > 0:
                write_tail(_row(rope, tl.program_id(0), 0), _row(cache.rope, page, row), ROPE)
        else:
            _append_part(cache, cache.latent, latent, page, row, 0, LATENT, FORMAT)
            if ROPE > 0:
                _append_part(cache, cache.rope, rope, page, row, LATENT, ROPE, FORMAT)
