"""How much scratch a Hopper kernel's splits may take.

Training should need no more memory here than with FlashAttention-3. That holds the output, the gradients, and float32
sums of dQ, and of dK and dV where heads are grouped. Splits may take what a plan spares of that, and a tenth more.
"""

from headway.call.problem import Problem
from headway.dense.kernels import KERNELS
from headway.dense.tilings import GRADIENTS, OUT, Tiling

_MORE = 0.1
# The least that PyTorch's allocator reserves at a time.
_FREE_BYTES = 2 << 20


def splits_fit(problem: Problem, tiling: Tiling, width: int, v_width: int) -> bool:
    """A forward's scratch is freed before there are gradients. A backward of two kernels gives half to each."""
    if tiling.splits == 1 or not tiling.on_hopper:
        return True
    kernel, itemsize = KERNELS[tiling.kernel], max(2, problem.dtype.itemsize)
    rows, keys = problem.entries * problem.heads * problem.q_size, problem.entries * problem.kv_heads * problem.kv_size
    out, dq, dkdv = rows * problem.v_dim, rows * problem.dim, keys * (problem.dim + problem.v_dim)
    sums = 4 * dq + 4 * dkdv * (problem.heads > problem.kv_heads or problem.period > 0)
    spare = _MORE * (itemsize * (out + dq + dkdv) + sums) + sums
    if kernel.gives == OUT:
        spare, values = spare + itemsize * (dq + dkdv), rows * v_width
    else:
        spare = spare - 4 * dq * kernel.sums_dq if kernel.gives == GRADIENTS else spare / 2
        values = keys * (width + v_width) if tiling.by_keys else rows * width
    return 4 * values * tiling.splits * tiling.share_split <= spare + _FREE_BYTES
