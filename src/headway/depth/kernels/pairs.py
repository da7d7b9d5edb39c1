"""The backward pass's small matrices, laid out for the tensor cores.

A tile holds several tokens. Its rows are (token, source) pairs and its columns (token, query) pairs. Entries between
different tokens are zero, so each token's own tiny products become one product of tiles. Between the products, a
matrix is compact: `[tokens, sources, queries]`.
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
def exists(token, real, left):
    """`real & (token < left)`, as one comparison with a value that a loop over tiles computes just once."""
    return tl.where(real, token, 2**31 - 1) < left


@triton.jit
def entries(left, sizes, TOKENS: tl.constexpr, SOURCES: tl.constexpr, QUERIES: tl.constexpr):
    """Where a compact matrix lies in a tile's records, and which entries exist when `left` tokens are left.

    Both are flat: Triton stages a load of more axes through shared memory with bank conflicts.
    """
    index = tl.arange(0, TOKENS * SOURCES * QUERIES)
    token, source, query = index // (SOURCES * QUERIES), index // QUERIES % SOURCES, index % QUERIES
    return cell(token, source, query, sizes), exists(token, (source < sizes.sources) & (query < sizes.queries), left)


@triton.jit
def load_softmax(records, left, sizes, TOKENS: tl.constexpr, SOURCES: tl.constexpr, QUERIES: tl.constexpr):
    """The weights and the logits, compact, from the records of a tile."""
    cells, real = entries(left, sizes, TOKENS, SOURCES, QUERIES)
    z = tl.load(records + cells, real, 0).reshape(TOKENS, SOURCES, QUERIES)
    token, query = pairs(TOKENS, QUERIES)
    lse = tl.load(records + cell(token, sizes.sources, query, sizes), exists(token, query < sizes.queries, left), 0)
    return tl.where(real.reshape(z.shape), tl.exp(z - lse.reshape(TOKENS, 1, QUERIES)), 0), z


@triton.jit
def spread(compact, COPIES: tl.constexpr):
    """Rows by `COPIES` groups of queries. The tokens take the groups in turn, and have zeros in the others."""
    token, group = tl.arange(0, compact.shape[0])[:, None, None, None], tl.arange(0, COPIES)[None, None, :, None]
    blocks = tl.where(token % COPIES == group, compact[:, :, None, :], 0)
    return blocks.reshape(compact.shape[0] * compact.shape[1], COPIES * compact.shape[2])


@triton.jit
def own_blocks(tile, TOKENS: tl.constexpr):
    """The compact form of a matrix of rows by columns."""
    token = tl.arange(0, TOKENS)
    blocks = tile.reshape(TOKENS, tile.shape[0] // TOKENS, TOKENS, tile.shape[1] // TOKENS)
    return tl.sum(tl.where(token[:, None, None, None] == token[None, None, :, None], blocks, 0), 2)


@triton.jit
def softmax_gradient(p, z, dp, rstd, dlse, D: tl.constexpr):
    """`slope` (compact) and `shrink` (by row): `dv = p @ dout + slope @ w - shrink * v` and `dw = slope.T @ v`.

    `dp` is `v @ dout.T`, or None for a lone source, whose weight is 1 whatever its logit.
    """
    pull = dlse.reshape(p.shape[0], 1, p.shape[2])
    if dp is not None:
        dp = own_blocks(dp, p.shape[0])
        pull += dp - tl.sum(p * dp, 1, keep_dims=True)
    slope = p * pull * rstd.reshape(p.shape[0], p.shape[1], 1)
    return slope, tl.sum(slope * z, 2).reshape(rstd.shape) * rstd / D
