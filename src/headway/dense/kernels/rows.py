"""What the kernels do for each score and each row, besides products and the softmax."""

import triton
import triton.language as tl

from headway.device.softmax import log_sum_exp, top_of


@triton.jit
def scores(products, scale, F: tl.constexpr):
    """Products of queries and keys, as the softmax takes them."""
    if F.scaled:
        return products * scale
    else:
        return products


@triton.jit
def finish_rows(top, total, live, F: tl.constexpr):
    """The factor that turns each row's sum into its output, and its LSE: 0 and -inf for a row that saw nothing."""
    live &= total != 0
    total = tl.where(live, total, 1.0)
    return tl.where(live, 1 / total, 0.0), tl.where(live, log_sum_exp(top, total, F.scaled), float("-inf"))


@triton.jit
def clear_rows(tile, live):
    """A hidden row is exactly 0, even if it has met a NaN that only its neighbours see."""
    return tl.where(live[:, None], tile, 0.0)


@triton.jit
def load_row_statistics(LSE, DELTA, flat_rows, live):
    return tl.load(LSE + flat_rows, live, float("-inf")), tl.load(DELTA + flat_rows, live, 0.0)


@triton.jit
def backward_statistics(lse, delta, F: tl.constexpr):
    """The top and delta that give P and dS. Both of those are exactly 0 in rows that are hidden or saw nothing."""
    return top_of(lse, F.scaled), tl.where(lse == float("-inf"), 0.0, delta)
