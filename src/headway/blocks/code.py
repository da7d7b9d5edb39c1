"""Bring a kernel's own code into L2, as it starts.

A launch seems to fetch only the first tens of kilobytes. Each warpgroup meets the rest one miss after another, behind
the loads in flight. Between two calls a model's weights pass through L2, so that happens at every call.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.runtime import relocation

_SIZE_AT, _SIZE_UNIT = gl.constexpr(relocation.SIZE_AT), gl.constexpr(relocation.SIZE_UNIT)
_PART = gl.constexpr(2048)


@gluon.jit
def own_code(KERNEL: gl.constexpr):
    """Where the code starts, and its bytes. `KERNEL` is the name of the kernel that calls this."""
    word = gl.inline_asm_elementwise("mov.u64 $0, " + KERNEL + ";", "=l", [], gl.uint64, True, 1)
    return word & (1 << _SIZE_AT) - 1, (word >> _SIZE_AT).to(gl.int32) * _SIZE_UNIT


@gluon.jit
def prefetch_code(KERNEL: gl.constexpr):
    """The programs share the work."""
    ASK: gl.constexpr = "{ .reg .pred p; elect.sync _|p, -1; @p cp.async.bulk.prefetch.L2.global [$1], $2;"
    start, size = own_code(KERNEL)
    for first in range(gl.program_id(0) * _PART, size, gl.num_programs(0) * _PART):
        part = [start + gl.cast(first, gl.uint32), gl.minimum(size - first, _PART)]
        gl.inline_asm_elementwise(ASK + " mov.b32 $0, 0; }", "=r,l,r", part, gl.int32, False, 1)
