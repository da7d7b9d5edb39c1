"""The backward pass for several queries, on the tensor cores."""

import triton
import triton.language as tl

from headway.depth.kernels.pairs import entries, exists, load_softmax, pairs, softmax_gradient, spread
from headway.depth.kernels.planes import cell, pick, present, product


@triton.jit
def _sloped(slope, x, total):
    """`slope @ x + total`. A small source's slopes pass fp16's range; TF32 has the range, and holds fp16 exactly."""
    if x.dtype == tl.float16:
        return tl.dot(slope, x.to(tl.float32), total, input_precision="tf32")
    else:
        return product(slope.to(x.dtype), x, total)


@triton.jit
def _rows(planes, token, d, D: tl.constexpr):
    return (planes + token * D)[:, None] + d


@triton.jit
def backward_tiles(
    sources,
    queries,
    records,
    slopes,
    douts,
    dlses,
    carried,
    dsources,
    partials,
    sizes,
    D: tl.constexpr,
    WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
    SOURCES: tl.constexpr,
    QUERIES: tl.constexpr,
    LONE: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A persistent program owns `WIDTH` columns, and keeps its share of their query gradients in registers.

    It takes `TOKENS` tokens at a time, with `STAGES - 1` tiles in flight. With whole rows, or a `LONE` source, it
    works out the slopes itself. Otherwise `backward_slopes` has left them in `slopes`.
    """
    # A product needs 16 along its inner axis, so eight queries or fewer are repeated: one copy for each token in turn.
    INNER: tl.constexpr = max(16, QUERIES)
    dtype: tl.constexpr = sources[0].dtype.element_ty
    d = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (d < D) | (D % WIDTH == 0)
    repeated = (tl.arange(0, INNER) % QUERIES)[:, None]
    w = tl.load(queries + repeated * D + d, (repeated < sizes.queries) & inside, 0).to(dtype)
    dw = tl.zeros([INNER, WIDTH], tl.float32)

    row, source = pairs(TOKENS, SOURCES)
    column, query = pairs(TOKENS, QUERIES)
    is_source, is_query = source < sizes.sources, query < sizes.queries
    diagonal = tl.arange(0, TOKENS * SOURCES)[:, None] == tl.arange(0, TOKENS * SOURCES)[None, :]
    last_row = cell(row, source, sizes.queries, sizes)
    dout, dlse = pick(douts, query, D), pick(dlses, query, 1)
    v_at, dv_at = _rows(pick(sources, source, D), row, d, D), _rows(pick(dsources, source, D), row, d, D)
    g_at = _rows(dout, column, d, D)
    if carried is not None:
        later = pick(carried, source, D)
        later_at = _rows(later, row, d, D)

    left = sizes.tokens
    live = exists(row, is_source, left)
    for tile in tl.range(tl.program_id(1), tl.cdiv(sizes.tokens, TOKENS), tl.num_programs(1), num_stages=STAGES):
        # A last tile that is short moves back over its neighbour, so that no load's mask changes from tile to tile.
        start = tl.minimum(tile * TOKENS, tl.maximum(left - TOKENS, 0))
        first, own = tl.cast(start, tl.int64), row >= tile * TOKENS - start
        v = tl.load(v_at + first * D, live[:, None] & inside, 0)
        g = tl.load(g_at + first * D, exists(column, is_query & present(dout), left)[:, None] & inside, 0)

        record = cell(first, 0, 0, sizes)
        p, z = load_softmax(records + record, left, sizes, TOKENS, SOURCES, QUERIES)
        if slopes is None:
            rstd = tl.load(records + record + last_row, live, 0)
            pull = tl.load(dlse + column + first, exists(column, is_query & present(dlse), left), 0)
            slope, shrink = softmax_gradient(p, z, None if LONE else product(v, g.T), rstd, pull, D)
        else:
            cells, real = entries(left, sizes, TOKENS, SOURCES, QUERIES)
            slope = tl.load(slopes + record + cells, real, 0).reshape(p.shape)
            shrink = tl.load(slopes + record + last_row, live, 0)
        slope = spread(slope, INNER // QUERIES)

        # Even the shrinking is a product: Triton swizzles a tile in shared memory only if nothing else reads it.
        dv = _sloped(tl.where(diagonal, -shrink[:, None], 0), v, product(spread(p, TOKENS).to(dtype), g))
        dv = _sloped(slope, w, dv)
        if carried is not None:
            dv += tl.load(later_at + first * D, exists(row, is_source & present(later), left)[:, None] & inside, 0)
        tl.store(dv_at + first * D, dv, (live & own)[:, None] & inside)
        dw = _sloped(tl.where(own[:, None], slope, 0).T, v, dw)

    query = tl.arange(0, QUERIES)[:, None]
    share = partials + (tl.program_id(1) * sizes.queries + query) * D + d
    tl.store(share, tl.sum(dw.reshape(INNER // QUERIES, QUERIES, WIDTH), 0), (query < sizes.queries) & inside)
