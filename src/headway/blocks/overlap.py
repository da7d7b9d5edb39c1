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
def follow_unless(beside, OVERLAP: tl.constexpr):
    """`follow`, but a kernel that runs `beside` the one before does not wait for it. It must end with `outlast`.

    That one must have begun with `follow`, and neither may read what the other writes.
    """
    if OVERLAP:
        if beside == 0:
            gdc_wait()
        gdc_launch_dependents()


@triton.jit
def outlast(OVERLAP: tl.constexpr):
    """Keep this kernel from ending before the one before it, so that to wait for this one is to wait for both."""
    if OVERLAP:
        if tl.program_id(0) == tl.num_programs(0) - 1:  # the others make room for those that have yet to start
            gdc_wait()


@triton.jit
def prefetch(pointers, wanted):
    """Start bringing the wanted sectors into L2. That reads nothing, and so may come before `follow`."""
    ASK: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }"
    tl.inline_asm_elementwise(ASK, "=r,l,r", [pointers.to(tl.int64), wanted.to(tl.int32)], tl.int32, False, 1)
