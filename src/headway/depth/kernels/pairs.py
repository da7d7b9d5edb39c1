"""The backward pass's small matrices, laid out for the tensor cores.

A tile holds several tokens. Its rows are (token, source) pairs and its columns (token, query) pairs. Entries between
different tokens are zero, so each token's own tiny products become one product of tiles.
"""

import triton
import triton.language as tl

from headway.depth.kernels.planes import cell


@triton.jit
def pairs(TOKENS: tl.constexpr, EACH: tl.constexpr):
    """Each row's (or column's) token within the tile, and its source (or query)."""
    index = tl.arange(0, TOKENS * EACH)
    return index // EACH, index % EACH


@triton.jit
def own_cells(row_token, source, column_token, query, sizes):
    """Where each entry lies in the records, and whether it is one: a real source and query of one real token."""
    row_live, column_live = (row_token < sizes.tokens) & (source < sizes.sources), query < sizes.queries
    own = (row_token[:, None] == column_token[None, :]) & row_live[:, None] & column_live[None, :]
    return cell(row_token[:, None], source[:, None], query[None, :], sizes), own


@triton.jit
def load_softmax(records, row_token, source, column_token, query, sizes):
    """The weights and the logits."""
    cells, own = own_cells(row_token, source, column_token, query, sizes)
    z = tl.load(records + cells, own, 0)
    asked = (column_token < sizes.tokens) & (query < sizes.queries)
    lse = tl.load(records + cell(column_token, sizes.sources, query, sizes), asked, 0)
    return tl.where(own, tl.exp(z - lse[None, :]), 0), z


@triton.jit
def softmax_gradient(p, z, rstd, dp, dlse, D: tl.constexpr):
    """`slope` and `shrink`, such that `dv = p @ dout + slope @ w - shrink * v` and `dw = slope.T @ v`."""
    slope = p * (dp - tl.sum(p * dp, 0)[None, :] + dlse[None, :]) * rstd[:, None]
    return slope, tl.sum(slope * z, 1) * rstd / D
