"""From quantised words to 16-bit floats, in registers, on Hopper."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def values_per_word(format):
    return {"plain": 1, "fp8": 2, "mxfp4": 4}[format]


@gluon.constexpr_function
def key_dtype(format, query_dtype):
    """What both products run in. e4m3 widens to float16 in one instruction for two values, to bfloat16 in four."""
    return gl.float16 if format == "fp8" else query_dtype


@gluon.constexpr_function
def _e2m1_asm(dtype):
    """From two words in $4 and their scales in $5, nibble `j` of both into `$j`.

    Placed as a float's sign and lowest exponent and highest mantissa bits, a code reads as its value times a power of
    two, subnormals included. One product undoes that, and a second applies the scale: no one factor has the range.
    """
    text = "{ .reg .b32 x, y, upper, unit; shr.b32 upper, $4, 8;"
    text += f"mov.b32 unit, {0x7E807E80 if dtype == gl.bfloat16 else 0x74007400};"
    for j in range(4):
        source, shift = "$4" if j < 2 else "upper", 4 * (j % 2)
        text += f"and.b32 x, {source}, {0x000F000F << shift};"
        if dtype == gl.bfloat16:  # one product makes both copies of the code, which here do not overlap
            text += f"mul.lo.u32 x, x, {0x1040 >> shift}; and.b32 x, x, 0x81C081C0;"
        else:
            text += f"shl.b32 y, x, {12 - shift}; shl.b32 x, x, {9 - shift};"
            text += "and.b32 x, x, 0x0E000E00; lop3.b32 x, x, y, 0x80008000, 0xF8;"
        product = "mul.rn.bf16x2" if dtype == gl.bfloat16 else "mul.rn.f16x2"
        text += f"{product} x, x, unit; {product} ${j}, x, $5;"
    return text + "}"


@gluon.jit
def scale_values(codes, dtype: gl.constexpr):
    """E8M0 is a float32's exponent field, but that 0 is a subnormal. NaN, 255, reads as infinity: scores get NaN."""
    return gl.maximum(codes.to(gl.int32) << 23, 1 << 22).to(gl.float32, bitcast=True).to(dtype)


@gluon.jit
def unpack_fp8(words):
    """`[*words.shape, 2]`, in float16. A register pairs the same byte of two neighbouring words."""
    even, odd = gl.inline_asm_elementwise(
        "{ .reg .b32 x; .reg .b16 a, b; prmt.b32 x, $2, $2, 0x3120; mov.b32 {a, b}, x;"
        " cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
        "=r,=r,r",
        [words],
        (gl.float16, gl.float16),
        True,
        2,
    )
    return gl.join(even, odd)


@gluon.jit
def unpack_mxfp4(words, scales):
    """`[*words.shape, 4]`, from a scale for each word. A register pairs the same nibble of two neighbouring words."""
    a, b, c, d = gl.inline_asm_elementwise(
        _e2m1_asm(scales.dtype),
        "=r,=r,=r,=r,r,r",
        [words, scales],
        (scales.dtype, scales.dtype, scales.dtype, scales.dtype),
        True,
        2,
    )
    return gl.join(gl.join(a, c), gl.join(b, d)).reshape(words.shape[0], words.shape[1], 4)
