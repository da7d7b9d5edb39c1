"""From quantised words to 16-bit floats, in registers, on Hopper."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def values_per_word(format):
    return {"plain": 1, "fp8": 2, "fp8_blocks": 2, "mxfp4": 4}[format]


@gluon.constexpr_function
def key_dtype(format, query_dtype):
    """What both products run in. e4m3 widens to float16 in one instruction for two values, to bfloat16 in four."""
    return gl.float16 if format == "fp8" else query_dtype


# From two words in $2, the low byte of both and the high byte of both.
_E4M3 = gl.constexpr("""{
    .reg .b32 x; .reg .b16 low, high;
    prmt.b32 x, $2, $2, 0x3120; mov.b32 {low, high}, x;
    cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high;
}""")


@gluon.constexpr_function
def _e2m1_values(shift, dtype, result, scales):
    """From x, each half of which has only one code, `shift` bits up.

    Placed as a float's sign and lowest exponent and highest mantissa bits, a code reads as its value times a power of
    two, subnormals included. One product undoes that, and a second applies the scale: no one factor has the range.
    """
    if dtype == gl.bfloat16:  # one product makes both copies of the code, which here do not overlap
        text = f"mul.lo.u32 x, x, {0x1040 >> shift}; and.b32 x, x, 0x81C081C0; mov.b32 y, 0x7E807E80;"
    else:
        text = f"shl.b32 y, x, {12 - shift}; shl.b32 x, x, {9 - shift};"
        text += "and.b32 x, x, 0x0E000E00; lop3.b32 x, x, y, 0x80008000, 0xF8; mov.b32 y, 0x74007400;"
    product = "mul.rn.bf16x2" if dtype == gl.bfloat16 else "mul.rn.f16x2"
    return text + f"{product} x, x, y; {product} ${result}, x, {scales};"


@gluon.constexpr_function
def _e2m1_asm(byte, dtype):
    """From two words in $2 and their scales in $3, the two nibbles of one byte of both."""
    text = f"{{ .reg .b32 x, y, codes, scales; shr.b32 codes, $2, {8 * byte}; mov.b32 scales, $3;"
    for nibble, shift in enumerate((0, 4)):
        text += f"and.b32 x, codes, {0x000F000F << shift};" + _e2m1_values(shift, dtype, nibble, "scales")
    return text + "}"


@gluon.constexpr_function
def _e2m1_rows_asm(dtype):
    """From two words in $4 and their scale in $5, the two nibbles of each byte. A selector of 8 gives zeros."""
    text = "{ .reg .b32 x, y, even, odd, scales; mov.b32 scales, $5;"
    text += "and.b32 even, $4, 0x0F0F0F0F; shr.b32 odd, $4, 4; and.b32 odd, odd, 0x0F0F0F0F;"
    for byte in range(4):
        text += f"prmt.b32 x, even, odd, {0x8480 + 0x101 * byte};" + _e2m1_values(0, dtype, byte, "scales")
    return text + "}"


@gluon.jit
def scale_values(codes, dtype: gl.constexpr):
    """E8M0 is a float32's exponent field, but that 0 is a subnormal. NaN, 255, reads as infinity: scores get NaN."""
    return gl.maximum(codes.to(gl.int32) << 23, 1 << 22).to(gl.float32, bitcast=True).to(dtype)


@gluon.jit
def _spread(scales, words, AXIS: gl.constexpr):
    """Each word's scale, from a shared tile of its block's."""
    if AXIS == 0:
        blocks = words.reshape(words.shape[0] // 8, 8, words.shape[1])
    else:
        blocks = words.reshape(words.shape[0], words.shape[1] // 8, 8)
    by_block = scales.load(gl.SliceLayout(AXIS + 1, blocks.type.layout))
    spread, _ = gl.broadcast(by_block.expand_dims(AXIS + 1), blocks)
    return gl.convert_layout(spread.reshape(words.shape), words.type.layout, assert_trivial=True)


@gluon.jit
def _fp8_pair(words):
    even, odd = gl.inline_asm_elementwise(_E4M3, "=r,=r,r", [words], (gl.float16, gl.float16), True, 2)
    return gl.join(even, odd)


@gluon.jit
def fp8_place(words, PLACE: gl.constexpr):
    """The first value of each word, or the second."""
    PICK: gl.constexpr = "prmt.b32 x, $1, 0, 0x4431;" if PLACE else "prmt.b32 x, $1, 0, 0x4420;"
    CODE: gl.constexpr = "{ .reg .b32 x; .reg .b16 a, b; " + PICK + " mov.b32 {a, b}, x; cvt.rn.f16x2.e4m3x2 $0, a; }"
    return gl.inline_asm_elementwise(CODE, "=r,r", [words], gl.float16, True, 2)


@gluon.jit
def _mxfp4_pair(words, scales, PAIR: gl.constexpr):
    even, odd = gl.inline_asm_elementwise(
        _e2m1_asm(PAIR, scales.dtype), "=r,=r,r,r", [words, scales], (scales.dtype, scales.dtype), True, 2
    )
    return gl.join(even, odd)


@gluon.jit
def unpack_pair(shared, scales, PAIR: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr, FORM: gl.constexpr):
    """`[*shared.shape, 2]`: values `2 * PAIR` and `2 * PAIR + 1` of each word. `AXIS` runs along a token.

    mxfp4's words are read again for their second pair, or ptxas would unpack all four values at once, and spill.
    """
    words = shared.load(LAYOUT)
    if FORM.format == "fp8":
        return _fp8_pair(words)
    else:
        return _mxfp4_pair(words, _spread(scales, words, AXIS), PAIR)


@gluon.jit
def _in_order(pairs, EACH: gl.constexpr):
    """`[keys, values]`, from `[keys, words, ...]` where each two words gave `EACH` pairs of neighbouring values."""
    KEYS: gl.constexpr = pairs.shape[0]
    WORDS: gl.constexpr = pairs.shape[1]
    return pairs.reshape(KEYS, WORDS // 2, 2, EACH).permute(0, 1, 3, 2).reshape(KEYS, WORDS * EACH)


@gluon.jit
def fp8_rows(words):
    """As float16 `[keys, values]`, in their own order."""
    CODE: gl.constexpr = """{
        .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.rn.f16x2.e4m3x2 $0, low; cvt.rn.f16x2.e4m3x2 $1, high;
    }"""
    first, second = gl.inline_asm_elementwise(CODE, "=r,=r,r", [words], (gl.float16, gl.float16), True, 2)
    return _in_order(gl.join(first, second), 2)


@gluon.jit
def mxfp4_rows(words, scales):
    """`[keys, values]` in their own order. `scales` is a shared tile `[keys, blocks]`."""
    a, b, c, d = gl.inline_asm_elementwise(
        _e2m1_rows_asm(scales.dtype),
        "=r,=r,=r,=r,r,r",
        [words, _spread(scales, words, 1)],
        (scales.dtype, scales.dtype, scales.dtype, scales.dtype),
        True,
        2,
    )
    return _in_order(gl.join(gl.join(a, c), gl.join(b, d)), 4)


@gluon.jit
def widened(bits):
    """From bfloat16, whatever type those bits have."""
    return bits.to(gl.bfloat16, bitcast=True).to(gl.float32)


@gluon.jit
def fit_to_float16(largest):
    """The power of two that brings a row's `largest` value just under 2 ** 15, which loses nothing, and its inverse."""
    exponent = gl.maximum((largest.to(gl.int32, bitcast=True) >> 23) - 14, 1)
    return (254 - exponent << 23).to(gl.float32, bitcast=True), (exponent << 23).to(gl.float32, bitcast=True)
