"""From quantised words to 16-bit floats, in registers, on Hopper."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import by_row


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
def _e2m1_asm(byte, dtype):
    """From two words in $2 and their scales in $3, the two nibbles of one byte of both.

    Placed as a float's sign and lowest exponent and highest mantissa bits, a code reads as its value times a power of
    two, subnormals included. One product undoes that, and a second applies the scale: no one factor has the range.
    """
    text = f"{{ .reg .b32 x, y, codes, unit, scales; shr.b32 codes, $2, {8 * byte}; mov.b32 scales, $3;"
    text += f"mov.b32 unit, {0x7E807E80 if dtype == gl.bfloat16 else 0x74007400};"
    for nibble, shift in enumerate((0, 4)):
        text += f"and.b32 x, codes, {0x000F000F << shift};"
        if dtype == gl.bfloat16:  # one product makes both copies of the code, which here do not overlap
            text += f"mul.lo.u32 x, x, {0x1040 >> shift}; and.b32 x, x, 0x81C081C0;"
        else:
            text += f"shl.b32 y, x, {12 - shift}; shl.b32 x, x, {9 - shift};"
            text += "and.b32 x, x, 0x0E000E00; lop3.b32 x, x, y, 0x80008000, 0xF8;"
        product = "mul.rn.bf16x2" if dtype == gl.bfloat16 else "mul.rn.f16x2"
        text += f"{product} x, x, unit; {product} ${nibble}, x, scales;"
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
def _fp8_rows(words):
    """Each word's two values stay together."""
    pairs = gl.inline_asm_elementwise("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [words], gl.int32, True, 1)
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
    return halves.reshape(words.shape[0], 2 * words.shape[1]).to(gl.float16, bitcast=True)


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
def unpack_rows(read, dtype: gl.constexpr, FORM: gl.constexpr):
    """What `gather.read_values` gave, as `[keys, values]` in their own order."""
    words = read[0]
    if FORM.format == "fp8":
        return _fp8_rows(words)
    elif len(read) == 1:  # the rotary values of fp8_blocks
        return words.to(gl.bfloat16, bitcast=True).to(dtype)
    elif FORM.format == "fp8_blocks":
        values = _fp8_rows(words)
        return (values.to(gl.float32) * by_row(read[1], values)).to(dtype)
    else:
        scales = scale_values(read[1], dtype)
        scales = gl.convert_layout(gl.join(scales, scales).reshape(words.shape), words.type.layout, assert_trivial=True)
        values = gl.join(_mxfp4_pair(words, scales, 0), _mxfp4_pair(words, scales, 1))
        return values.permute(0, 1, 3, 2).reshape(words.shape[0], 4 * words.shape[1])
