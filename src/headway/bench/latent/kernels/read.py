"""The floor of decoding: a kernel that only reads."""

import triton
import triton.language as tl


@triton.jit
def read_once(words, sums, count, BLOCK: tl.constexpr):
    """A program owns one block, and stores its sum so that the loads are not dropped."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + at, at < count, 0)))
