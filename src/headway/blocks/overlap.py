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
