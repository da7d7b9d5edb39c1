"""Quantise and write one token of a format that holds its own scales, as `token_formats.encode` does."""

import triton
import triton.language as tl

from headway.blocks.fp8 import quantised
from headway.decode.latent.token_formats import LEAST_EXPONENT, MOST_EXPONENT, TOKENS

_LEAST, _MOST = tl.constexpr(127 + LEAST_EXPONENT), tl.constexpr(127 + MOST_EXPONENT)


@triton.constexpr_function
def block_of(format):
    """How many values share a scale, or 0 in another kind of format."""
    return TOKENS[format].block if format in TOKENS else 0


@triton.jit
def write_blocks(source, codes, cells, WIDTH: tl.constexpr, FORMAT: tl.constexpr):
    """The codes, and their scales in `cells`. A scale for no block is 0."""
    BLOCK: tl.constexpr = block_of(FORMAT)
    blocks = tl.arange(0, 512 // BLOCK)
    columns = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    x = tl.load(source + columns, columns < WIDTH, 0.0).to(tl.float32)
    amax = tl.max(tl.where(x != x, 0, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF), 1)
    exponents = tl.minimum(tl.maximum((amax + 0x1FFFFF >> 23) - 8, _LEAST), _MOST)
    scales = (exponents << 23).to(tl.float32, bitcast=True)
    tl.store(codes + columns, quantised(x, scales[:, None], "e4m3"), columns < WIDTH)
    if FORMAT == "fp8_blocks":
        tl.store(cells.to(tl.pointer_type(tl.float32)) + blocks, scales)
    else:
        tl.store(cells + blocks, tl.where(blocks < WIDTH // BLOCK, exponents, 0).to(tl.uint8))


@triton.jit
def write_tail(source, tail, WIDTH: tl.constexpr):
    """In bfloat16, with ties to even."""
    columns = tl.arange(0, WIDTH)
    x = tl.load(source + columns).to(tl.float32)
    bits = x.to(tl.int32, bitcast=True)
    bits = tl.where(x != x, 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16)
    tl.store(tail.to(tl.pointer_type(tl.int16)) + columns, bits.to(tl.int16))
