"""Convert fp8 in portable kernels. They hold it as bytes, since Triton has no e4m3 type below sm_89."""

import triton
import triton.language as tl


@triton.jit
def from_e4m3(codes, NATIVE: tl.constexpr):
    """Exact float16. Moved into that type's fields, the bits read as the value over 256, subnormals included."""
    if NATIVE:
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        wide = codes.to(tl.uint16)
        halves = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).to(tl.uint16).to(tl.float16, bitcast=True)
        return tl.where(wide & 0x7F == 0x7F, float("nan"), halves * 256).to(tl.float16)


@triton.jit
def from_e5m2(codes):
    """Exact float16, of which this is the upper byte."""
    return (codes.to(tl.uint16) << 8).to(tl.uint16).to(tl.float16, bitcast=True)


@triton.jit
def magnitude_code(x, MANTISSA: tl.constexpr, LEAST_EXPONENT: tl.constexpr, LARGEST: tl.constexpr):
    """The code of the nearest magnitude in a small float format, with ties to even.

    Adding a power of two whose last place is the format's step makes the float32 adder do the rounding.
    """
    size = tl.minimum(tl.abs(x), LARGEST)
    exponent = tl.maximum(size.to(tl.int32, bitcast=True) >> 23, 127 + LEAST_EXPONENT)
    carrier = exponent + (23 - MANTISSA) << 23
    steps = (size + carrier.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - carrier
    return steps + (exponent - (127 + LEAST_EXPONENT) << MANTISSA)


@triton.jit
def sign_bit(x):
    return x.to(tl.int32, bitcast=True) >> 31 & 1


@triton.jit
def quantised(x, descale, KIND: tl.constexpr):
    """The "e4m3" or "e5m2" bytes of float32 values over their `descale`. They saturate, and 0 over 0 is 0."""
    x = tl.where(x == 0, x, tl.div_rn(x, descale))
    size = magnitude_code(x, 3, -6, 448.0) if KIND == "e4m3" else magnitude_code(x, 2, -14, 57344.0)
    return tl.where(x != x, 0x7F, size | sign_bit(x) << 7).to(tl.uint8)
