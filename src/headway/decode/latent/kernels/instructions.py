"""Single PTX instructions that Gluon does not offer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def log2(x):
    """Good to 2 ** -22, where `gl.log2` takes thirty instructions."""
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.constexpr_function
def _rounding_asm(dtype):
    if dtype == gl.bfloat16:
        return "cvt.rn.bf16x2.f32 $0, $4, $3; shl.b32 $1, $0, 16; and.b32 $2, $0, 0xFFFF0000;"
    return "{ .reg .b16 a, b; cvt.rn.f16x2.f32 $0, $4, $3; mov.b32 {a, b}, $0; cvt.f32.f16 $1, a; cvt.f32.f16 $2, b; }"


@gluon.jit
def round_pairs(x, like):
    """float32 values in the 16-bit dtype of `like`, and widened again. Triton would round singly, in a slower unit."""
    return gl.inline_asm_elementwise(_rounding_asm(like.dtype), "=r,=r,=r,r,r", [x], (like.dtype, gl.float32), True, 2)


@gluon.jit
def exchange(x, distance):
    """The float32 values of the lane whose number differs from this one's in the bits of `distance`."""
    return gl.inline_asm_elementwise(
        "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=f,f,r", [x, distance], gl.float32, False, 1
    )
