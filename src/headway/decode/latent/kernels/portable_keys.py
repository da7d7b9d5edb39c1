"""Load a tile of keys from a cache of any format, in plain Triton."""

import triton
import triton.language as tl

from headway.blocks.fp8 import from_e4m3
from headway.decode.latent.kernels.schedule import find_rows


@triton.jit
def _from_e2m1(codes):
    """Moved into a float16's fields, the bits read as the value over 2 ** 14."""
    codes = codes.to(tl.uint16)
    return ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def _nibbles(codes):
    """A join takes the fewest registers. But after one, Triton 3.6 and 3.7 get a product over under 32 keys wrong."""
    if codes.shape[0] >= 32:
        return tl.join(codes & 15, codes >> 4)
    else:
        return codes[:, :, None] >> 4 * tl.arange(0, 2).to(tl.uint8)[None, None, :] & 15


@triton.jit
def _from_e8m0(codes):
    """A float32's exponent field, but that 0 is the subnormal 2 ** -127 and 255 is NaN."""
    codes = codes.to(tl.int32)
    return (codes << 23 | tl.where((codes == 0) | (codes == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def _load_tail(cache, pages, keys, dtype: tl.constexpr, FORM: tl.constexpr):
    """The 64 values that a token keeps in bfloat16, which is the upper half of a float32."""
    rows, live = find_rows(cache, cache.rope, pages, keys, False, FORM)
    bits = tl.load(rows.to(tl.pointer_type(tl.uint16))[:, None] + tl.arange(0, 64)[None, :], live[:, None], 0)
    if dtype == tl.bfloat16:
        return bits.to(dtype, bitcast=True)
    else:
        return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True).to(dtype)


@triton.jit
def _load_blocks(cache, pages, keys, dtype: tl.constexpr, FORM: tl.constexpr):
    """The first 512 values of tokens that hold their own scales. In fp8_v4 the last block is the tail."""
    KEYS: tl.constexpr = keys.shape[0]
    COUNT: tl.constexpr = 512 // FORM.block
    blocks, columns = tl.arange(0, COUNT)[None, :], tl.arange(0, 512)[None, :]
    rows, live = find_rows(cache, cache.latent, pages, keys, False, FORM)
    cells, _ = find_rows(cache, cache.scales, pages, keys, False, FORM)
    codes = tl.load(rows[:, None] + columns, live[:, None], 0)
    if FORM.format == "fp8_blocks":
        scales = tl.load(cells.to(tl.pointer_type(tl.float32))[:, None] + blocks, live[:, None], 0.0)
    else:
        scales = _from_e8m0(tl.load(cells[:, None] + blocks, live[:, None], 0))
    scales = scales[:, :, None].broadcast_to(KEYS, COUNT, FORM.block).reshape(KEYS, 512)
    values = (from_e4m3(codes, FORM.native_fp8).to(tl.float32) * scales).to(dtype)
    if FORM.format == "fp8_v4":
        tail = _load_tail(cache, pages, keys, dtype, FORM)[:, None, :].broadcast_to(KEYS, COUNT, 64)
        values = tl.where(columns < 448, values, tail.reshape(KEYS, 512))
    return values


@triton.jit
def _load_part(cache, part, pages, keys, START: tl.constexpr, WIDTH: tl.constexpr, FORM: tl.constexpr):
    SPOILS: tl.constexpr = FORM.stand_in and START > 0
    PACKED: tl.constexpr = FORM.format == "mxfp4"
    columns = tl.arange(0, WIDTH // 2 if PACKED else WIDTH)[None, :]
    cells, live = find_rows(cache, part, pages[:, None], keys[:, None], SPOILS and not PACKED, FORM, columns)
    codes = tl.load(cells, live, 0)
    if PACKED:
        blocks = START // 32 + tl.arange(0, WIDTH // 32)[None, :]
        rows, wanted = find_rows(cache, cache.scales, pages, keys, SPOILS, FORM)
        scales = _from_e8m0(tl.load(rows[:, None] + blocks, wanted[:, None], 0))
        values = _from_e2m1(_nibbles(codes)).reshape(keys.shape[0], WIDTH // 32, 32)
        return (values * scales[:, :, None]).reshape(keys.shape[0], WIDTH)
    elif FORM.format == "fp8":
        return from_e4m3(codes, FORM.native_fp8)
    else:
        return codes


@triton.jit
def load_keys(cache, pages, keys, dtype: tl.constexpr, ROTARY: tl.constexpr, FORM: tl.constexpr):
    """Each key's latent or `ROTARY` values, or zeros if the cache lacks it. fp8 is left unscaled."""
    if FORM.block > 0 and FORM.format != "mxfp4":
        if ROTARY:
            return _load_tail(cache, pages, keys, dtype, FORM)
        else:
            return _load_blocks(cache, pages, keys, dtype, FORM)
    elif ROTARY:
        return _load_part(cache, cache.rope, pages, keys, FORM.latent, FORM.rope, FORM).to(dtype)
    else:
        return _load_part(cache, cache.latent, pages, keys, 0, FORM.latent, FORM).to(dtype)
