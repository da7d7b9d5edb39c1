"""Widen fp8 in portable kernels. They load it as bytes, since Triton has no e4m3 type below sm_89."""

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
