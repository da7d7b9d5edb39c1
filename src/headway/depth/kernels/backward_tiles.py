"""The backward pass for several queries, on the tensor cores."""

import triton
import triton.language as tl

from headway.depth.kernels.pairs import load_softmax, own_cells, pairs, softmax_gradient
from headway.depth.kernels.planes import cell, pick, present, product


@triton.jit
def _sloped(slope, x, total):
    """`slope @ x + total`. A small source's slopes pass fp16's range; TF32 has the range, and holds fp16 exactly."""
    if x.dtype == tl.float16:
        return tl.dot(slope, x.to(tl.float32), total, input_precision="tf32")
    else:
        return product(slope.to(x.dtype), x, total)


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
    repeated = (tl.arange(0, INNER) % QUERIES)[:, None]
    w = tl.load(queries + repeated * D + d, (repeated < sizes.queries) & (d < D), 0).to(dtype)
    dw = tl.zeros([INNER, WIDTH], tl.float32)

    row, source = pairs(TOKENS, SOURCES)
    column, query = pairs(TOKENS, QUERIES)
    v_planes, dv_planes = pick(sources, source), pick(dsources, source)
    g_planes, dlse_planes = pick(douts, query), pick(dlses, query)
    if carried is not None:
        carried_planes = pick(carried, source)

    for tile in tl.range(tl.program_id(1), tl.cdiv(sizes.tokens, TOKENS), tl.num_programs(1), num_stages=STAGES):
        first = tl.cast(tile, tl.int64) * TOKENS
        row_token, column_token = first + row, first + column
        live = (row_token < sizes.tokens) & (source < sizes.sources)
        asked = (column_token < sizes.tokens) & (query < sizes.queries)
        at, inside = row_token[:, None] * D + d, live[:, None] & (d < D)
        v = tl.load(v_planes[:, None] + at, inside, 0)
        g = tl.load((g_planes + column_token * D)[:, None] + d, (asked & present(g_planes))[:, None] & (d < D), 0)

        p, z = load_softmax(records, row_token, source, column_token, query, sizes)
        last_column = cell(row_token, source, sizes.queries, sizes)
        if slopes is None:
            rstd = tl.load(records + last_column, live, 0)
            dlse = tl.load(dlse_planes + column_token, asked & present(dlse_planes), 0)
            if LONE:
                slope = p * dlse[None, :] * rstd[:, None]
                shrink = tl.sum(slope * z, 1) * rstd / D
            else:
                slope, shrink = softmax_gradient(p, z, rstd, product(v, g.T), dlse, D)
        else:
            cells, own = own_cells(row_token, source, column_token, query, sizes)
            slope, shrink = tl.load(slopes + cells, own, 0), tl.load(slopes + last_column, live, 0)
        slope = tl.sum(slope.reshape(TOKENS * SOURCES, TOKENS * QUERIES // INNER, INNER), 1)

        dv = _sloped(slope, w, product(p.to(dtype), g)) - shrink[:, None] * v.to(tl.float32)
        if carried is not None:
            dv += tl.load(carried_planes[:, None] + at, inside & present(carried_planes)[:, None], 0).to(tl.float32)
        tl.store(dv_planes[:, None] + at, dv, inside)
        dw = _sloped(slope.T, v, dw)

    query = tl.arange(0, QUERIES)[:, None]
    share = partials + (tl.program_id(1) * sizes.queries + query) * D + d
    tl.store(share, tl.sum(dw.reshape(INNER // QUERIES, QUERIES, WIDTH), 0), (query < sizes.queries) & (d < D))
