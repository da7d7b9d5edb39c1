"""What the kernels do for each score and each row, besides products and the softmax."""

import triton
import triton.language as tl

from headway.blocks.softmax import join_sink, level_of_lse, log_sum_exp, reciprocal
from headway.blocks.views import entry_of


@triton.jit
def scores(products, scale, F: tl.constexpr):
    """Products of queries and keys, as the softmax takes them."""
    if F.scaled and not F.bias_scales:
        return products * scale
    else:
        return products


@triton.jit
def descale(score_args, work, kv_head, WHICH: tl.constexpr):
    table, given = score_args.descales[WHICH]
    return tl.load(entry_of(table, work.sequence, kv_head, 0), (given != 0) & (work.q.length > 0), 1.0)


@triton.jit
def finish_rows(row_max, row_sum, divisor, live, scale, head, score_args, F: tl.constexpr):
    """The factor that turns each row's sum into its output, and its LSE: 0 and -inf for a row that saw nothing.

    With `F.max_score` the LSE is paired with the row's largest score.
    """
    live &= row_sum != 0
    # Beside any other key, one with a hiding bias has no weight. A maximum skips NaN, which only the sum shows.
    if F.bias and not F.short_bias:
        live &= ~(row_max <= score_args.mods.bias.hiding) | (row_sum != row_sum)
    lse = log_sum_exp(row_max, tl.where(live, row_sum, 1.0), scale, F.scaled, F.native_math)
    factor = tl.where(live, reciprocal(tl.where(live, divisor, 1.0), F.native_math), 0.0)
    lse = tl.where(live, lse, float("-inf"))
    if F.sinks:
        sink = tl.load(score_args.sinks + head).to(tl.float32)
        # A score may be so large that the LSE has lost the sum.
        level = tl.where(live, row_max if F.scaled else row_max * scale, float("-inf"))
        share, lse = join_sink(level, tl.where(live, row_sum, 1.0), sink)
        factor *= share
    if F.dropout:
        factor *= score_args.boost
    if F.max_score:
        largest = tl.where((row_sum == row_sum) | (row_max == float("inf")), row_max, float("nan"))
        return factor, (lse, tl.where(live, largest if F.scaled else largest * scale, float("-inf")))
    else:
        return factor, lse


@triton.jit
def finish_tangents(mean, factor, row_sum, score_args, F: tl.constexpr):
    """The LSE's tangent, from the `mean` of the scores'. A sink's is 0 here, so only the keys' share counts."""
    if F.sinks:
        mean *= factor * row_sum
        if F.dropout:
            mean /= score_args.boost
    return mean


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
