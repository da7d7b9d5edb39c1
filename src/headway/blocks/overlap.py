"""Let a kernel begin while the one before it ends, which cards from sm_90 on can. That saves a microsecond or two."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def follow(OVERLAP: tl.constexpr):
    """Wait for the kernel before, and let the next begin. Under `launch_pdl`, touch no buffer until then."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers, wanted):
    """Start bringing the wanted sectors into L2. That reads nothing, and so may come before `follow`."""
    ASK: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    tl.inline_asm_elementwise(ASK, "=r,l,r", [pointers.to(tl.int64), wanted.to(tl.int32)], tl.int32, False, 1)
