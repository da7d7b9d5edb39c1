"""Quantise new tokens and write them to their slots. It gives the same bits as `quantize_latents`."""

import triton
import triton.language as tl

from headway.blocks.fp8 import magnitude_code, quantised, sign_bit
from headway.decode.latent import token_formats

_LEAST, _MOST = tl.constexpr(127 + token_formats.LEAST_EXPONENT), tl.constexpr(127 + token_formats.MOST_EXPONENT)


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
def _append_blocks(cache, source, page, row, WIDTH: tl.constexpr, BLOCK: tl.constexpr, FORMAT: tl.constexpr):
    """The codes and scales of a token that holds both. A scale for no block is 0."""
    blocks = tl.arange(0, 512 // BLOCK)
    columns = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(_row(source, tl.program_id(0), 0) + columns, columns < WIDTH, 0.0).to(tl.float32)
    amax = tl.max(tl.where(x != x, 0, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF), 1)
    exponents = tl.minimum(tl.maximum((amax + 0x1FFFFF >> 23) - 8, _LEAST), _MOST)
    scales = (exponents << 23).to(tl.float32, bitcast=True)
    tl.store(_row(cache.latent, page, row) + columns, quantised(x, scales[:, None], "e4m3"), columns < WIDTH)
    if FORMAT == "fp8_blocks":
        tl.store(_row(cache.scales, page, row).to(tl.pointer_type(tl.float32)) + blocks, scales)
    else:
        tl.store(_row(cache.scales, page, row) + blocks, tl.where(blocks < WIDTH // BLOCK, exponents, 0).to(tl.uint8))


@triton.jit
def _append_tail(cache, source, page, row, WIDTH: tl.constexpr):
    """In bfloat16, with ties to even."""
    columns = tl.arange(0, WIDTH)
    x = tl.load(_row(source, tl.program_id(0), 0) + columns).to(tl.float32)
    bits = x.to(tl.int32, bitcast=True)
    bits = tl.where(x != x, 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16)
    tl.store(_row(cache.rope, page, row).to(tl.pointer_type(tl.int16)) + columns, bits.to(tl.int16))


@triton.jit
def append_tokens(
    cache,
    latent,
    rope,
    slots,
    page_size,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    FORMAT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program owns one token. `latent` and `rope` are the new values, as parts with one token to a page.

    If a token holds its own scales, each is for a `BLOCK` of values. Otherwise that is 0.
    There is no output that could show a lost token, so a slot past the end stops the GPU, as in PyTorch's indexing.
    """
    slot = tl.load(slots + tl.program_id(0)).to(tl.int64)
    page, row = slot // page_size, slot % page_size
    tl.device_assert((slot < 0) | (page < cache.pages), "append_latents: one of slots lies past the end of cache")
    if (slot >= 0) & (page < cache.pages):
        if BLOCK > 0:
            _append_blocks(cache, latent, page, row, LATENT, BLOCK, FORMAT)
            if ROPE > 0:
                _append_tail(cache, rope, page, row, ROPE)
        else:
            _append_part(cache, cache.latent, latent, page, row, 0, LATENT, FORMAT)
            if ROPE > 0:
                _append_part(cache, cache.rope, rope, page, row, LATENT, ROPE, FORMAT)
