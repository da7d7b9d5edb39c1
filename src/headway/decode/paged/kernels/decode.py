"""Paged attention in plain Triton."""

import triton
import triton.language as tl

from headway.blocks.overlap import follow
from headway.blocks.products import add_product, add_terms, no_sums, product, times
from headway.blocks.score_mod import Place, modify
from headway.blocks.softmax import softmax_step
from headway.blocks.weights import lifted, lowered
from headway.decode.paged.kernels.drafts import hidden_drafts, hide_drafts
from headway.decode.paged.kernels.results import split_rows, store_result, store_split
from headway.decode.paged.kernels.schedule import (
    find_run,
    find_span,
    find_strip,
    in_span,
    keys_seen,
    pages_of,
    places_on,
    prefetch_tables,
    reach_of_drafts,
    read,
)
from headway.decode.paged.kernels.tiles import fit_queries, load_keys, load_rows, locate_rows, widen


@triton.jit
def _add_values(acc, rescale, p, v, FORMAT: tl.constexpr):
    v = widen(v, FORMAT).to(p.dtype)
    return add_product(times(acc, rescale[:, None]), p, v, False)


@triton.jit
def _settled(sums, unfinished):
    """Drop what float32 sums have lost, in the rows that have seen all their keys. A later tile would add it in."""
    return sums[0], tl.where(unfinished[:, None], sums[1], 0.0)


@triton.jit
def _products(q, k, QUARTERED: tl.constexpr):
    """Float32 is summed one term after another, which rounds too often for the LSE. Four sums err a quarter as much."""
    if QUARTERED:
        quarters = q.reshape(q.shape[0], 4, q.shape[1] // 4).permute(1, 0, 2)
        k = k.reshape(k.shape[0], 4, k.shape[1] // 4).permute(1, 2, 0)
        return tl.sum(product(quarters, k), 0)
    else:
        return product(q, k.T)


@triton.jit
def _attend(fixed, span, first, stop, FORM: tl.constexpr, CUT: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr):
    """An item's sums of values, maxima and sums of weights, over its tiles `first` to `stop`.

    If a key is missing from the cache, the sums of weights are NaN.
    """
    Q_FORMAT: tl.constexpr = FORM.q
    K_FORMAT: tl.constexpr = FORM.k
    V_FORMAT: tl.constexpr = FORM.v
    ROWS: tl.constexpr = CUT.rows
    STAGES: tl.constexpr = CUT.stages
    V_WIDTH: tl.constexpr = FORM.v_width // (2 if FORM.v.paired else 1)
    # With few rows the warps divide the keys, and summing a row's weights would cost barriers in every round.
    TOTALS: tl.constexpr = CUT.keys if CUT.rows == 16 else 1

    Q, K, V, batch, scoring, strip = fixed
    sequence, item = span.sequence, span.item
    rows, columns = item.first_row + tl.arange(0, CUT.rows), tl.arange(0, CUT.keys)
    queries, heads = rows // batch.group, strip.kv_head * batch.group + rows % batch.group
    live = queries < span.queries
    low, high = keys_seen(batch, span.offset + queries, span.length)
    if FORM.drafts:
        high = reach_of_drafts(batch, queries, span.offset, span.length, high)
        hidden = hidden_drafts(batch.drafts, sequence, queries)
    high = tl.where(live, high, 0)
    q = load_rows(Q, locate_rows(Q, item.entry, item.token + queries, heads), live, Q_FORMAT)
    q, unit = fit_queries(widen(q, Q_FORMAT), K, K_FORMAT)
    scale = tl.full([ROWS], 1.0, tl.float32) * scoring.mods.scale * unit
    if FORM.q.descale:
        scale *= read(scoring.q_descale, sequence, strip.kv_head)
    if FORM.k.descale:
        scale *= read(scoring.k_descale, sequence, strip.kv_head)

    # A paired V has its even columns summed in `acc`, and the others in `odd`.
    acc, odd = no_sums(ROWS, V_WIDTH), no_sums(ROWS, V_WIDTH)
    row_max, totals = tl.full([ROWS], float("-inf"), tl.float32), no_sums(ROWS, TOTALS)
    missing = tl.zeros(columns.shape, tl.int1)
    origin = span.origin + first * CUT.keys
    for tile in tl.range(stop - first, num_stages=STAGES):  # from 0, or later Tritons lose the loads' alignment
        base = origin + tile * CUT.keys
        keys = base + columns
        pages = pages_of(batch, span, keys, FORM, CUT)
        places, present = places_on(pages, batch, span, keys, FORM, CUT)
        if FORM.page_size > 0:
            missing |= in_span(span, keys, CUT) & ~present
        k = load_keys(K, pages, places, strip.kv_head, present, K_FORMAT)
        v = load_keys(V, pages, places, strip.kv_head, present, V_FORMAT)
        s = _products(q, widen(k, K_FORMAT).to(q.dtype), CUT.quartered) * scale[:, None]
        at = Place(span, heads[:, None], queries[:, None], base, columns[None, :], ())
        s = modify(s, at, scoring, True, MODS, F)[0]
        s = tl.where((keys[None, :] >= low[:, None]) & (keys[None, :] < high[:, None]), s, float("-inf"))
        if FORM.drafts:
            s = hide_drafts(s, hidden, base - span.offset)
        if CUT.aligned and q.dtype == tl.float32:
            acc, odd, totals = _settled(acc, base < high), _settled(odd, base < high), _settled(totals, base < high)
        p, row_max, rescale = softmax_step(s, row_max, 1.0, True, True)
        totals = times(totals, rescale[:, None])
        totals = add_terms(totals, p if TOTALS > 1 else tl.sum(p, 1)[:, None], q.dtype == tl.float32)
        p = lifted(p, q.dtype).to(q.dtype)
        if FORM.v.paired:
            odd = _add_values(odd, rescale, p, (v >> 8).to(tl.uint8), V_FORMAT)
            v = v.to(tl.uint8)
        acc = _add_values(acc, rescale, p, v, V_FORMAT)
    acc = tl.interleave(acc[0], odd[0]) if FORM.v.paired else acc[0]
    acc = lowered(acc, q.dtype)
    if FORM.v.descale:
        acc *= read(scoring.v_descale, sequence, strip.kv_head)
    spoilt = span.unsound
    if FORM.page_size > 0:
        spoilt |= tl.max(missing.to(tl.int32), 0) > 0
    return acc, row_max, tl.where(live & spoilt, float("nan"), tl.sum(totals[0], 1))


@triton.jit
def paged_decode(
    Q, K, V, batch, scoring, results, FORM: tl.constexpr, CUT: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr
):
    """A program owns one item's rows after another's, and streams a run of key tiles past them.

    The next tiles of K and V are in flight while it works on one, and the page ids of those after them.
    """
    if CUT.overlap:
        prefetch_tables(batch, tl.arange(0, 128), FORM, CUT)
    follow(CUT.overlap)
    strip = find_strip(batch, tl.arange(0, CUT.lanes), FORM, CUT)
    run = find_run(batch, strip, tl.arange(0, CUT.lanes), FORM, CUT)
    index, first, left = run.sequence, run.tile, run.count
    while left > 0:
        span = find_span(batch, strip, index, FORM, CUT)
        stop = tl.minimum(span.tiles, first + left)
        sums = _attend((Q, K, V, batch, scoring, strip), span, first, stop, FORM, CUT, MODS, F)
        lanes, columns = tl.arange(0, CUT.rows), tl.arange(0, FORM.v_width)
        if CUT.split and stop - first < span.tiles:
            slot = 2 * tl.program_id(0) + (first == 0).to(tl.int32)
            store_split(results, slot, split_rows(results, batch, span.item, FORM), lanes, columns, sums, FORM)
        else:
            store_result(results, batch, span.item, strip.kv_head, span.item.first_row + lanes, columns, sums, FORM)
        index += 1
        left -= stop - first
        first *= 0
