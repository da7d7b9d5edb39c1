"""What the kernels do for each score and each row, besides products and the softmax."""

import triton
import triton.language as tl

from headway.device.softmax import join_sink, level_of_lse, log_sum_exp


@triton.jit
def scores(products, scale, F: tl.constexpr):
    """Products of queries and keys, as the softmax takes them."""
    if F.scaled and not F.bias_scales:
        return products * scale
    else:
        return products


@triton.jit
def finish_rows(top, total, divisor, live, scale, head, terms, F: tl.constexpr):
    """The factor that turns each row's sum into its output, and its LSE: 0 and -inf for a row that saw nothing."""
    live &= total != 0
    if F.bias:  # beside any other key, one with a hiding bias has no weight
        live &= ~(top <= terms.hiding_bias) | F.short_bias
    lse = log_sum_exp(top, tl.where(live, total, 1.0), scale, F.scaled)
    factor, lse = tl.where(live, 1 / tl.where(live, divisor, 1.0), 0.0), tl.where(live, lse, float("-inf"))
    if F.sinks:
        sink = tl.load(terms.sinks + head).to(tl.float32)
        if F.bias:  # which may be so large that the LSE has lost the sum
            share, lse = join_sink(tl.where(live, top, float("-inf")), tl.where(live, total, 1.0), sink)
        else:
            share, lse = join_sink(lse, 1.0, sink)
        factor *= share
    if F.dropout:
        factor *= terms.boost
    return factor, lse


@triton.jit
def clear_rows(tile, live):
    """A hidden row is exactly 0, even if it has met a NaN that only its neighbours see."""
    return tl.where(live[:, None], tile, 0.0)


@triton.jit
def load_row_statistics(LSE, DELTA, flat_rows, live):
    return tl.load(LSE + flat_rows, live, float("-inf")), tl.load(DELTA + flat_rows, live, 0.0)


@triton.jit
def backward_statistics(lse, delta, F: tl.constexpr):
    """The level and delta that give P and dS. Both of those are exactly 0 in rows that are hidden or saw nothing."""
    return level_of_lse(lse, F.scaled), tl.where(lse == float("-inf"), 0.0, delta)
