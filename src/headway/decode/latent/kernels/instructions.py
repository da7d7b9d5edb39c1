"""Single PTX instructions that Gluon does not offer."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def log2(x):
    """Good to 2 ** -22, where `gl.log2` takes thirty instructions."""
    return gl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def exchange(x, distance):
    """The float32 values of the lane whose number differs from this one's in the bits of `distance`."""
    return gl.inline_asm_elementwise(
        "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=f,f,r", [x, distance], gl.float32, False, 1
    )
