"""Latent decoding in plain Triton: over sequences, the items of a packed call, or each token's lists of slots."""

import triton
import triton.language as tl

from headway.blocks.split_kv import ceil_div, in_cache
from headway.blocks.weights import lifted, lowered
from headway.decode.latent.kernels.portable_keys import load_keys
from headway.decode.latent.kernels.schedule import (
    count_of,
    fill_stand_in,
    find_run,
    find_segment,
    flag_overflow,
    look_up,
    reciprocal,
    scale_of,
    store_lse,
    store_output,
)
from headway.decode.latent.kernels.tokens import (
    keys_hidden_from,
    locate_tokens,
    store_rows,
    store_statistics,
    tokens_of,
)


@triton.jit
def _load_queries(queries, part, tokens, rows, WIDTH: tl.constexpr, CUT: tl.constexpr):
    lines, live = locate_tokens(queries, part, tokens, rows, CUT)
    return tl.load(lines[:, None] + tl.arange(0, WIDTH)[None, :], live[:, None], 0.0)


@triton.jit
def _visit(sums, scorers, cache, cache_scale, walk, FORM: tl.constexpr, CUT: tl.constexpr):
    """Add tiles `first` to `stop` of one cache to the sums. `places` says where the `length` keys of `owner` lie."""
    row_max, row_sum, acc = sums
    queries, q, q_rope, limits = scorers
    places, owner, length, first, stop = walk
    rate = scale_of(queries) * cache_scale
    for tile in range(first, stop):
        keys = tile * CUT.keys + tl.arange(0, CUT.keys)
        if FORM.addressing == "list":
            keys = tl.load(places.indices + owner * places.stride + keys, keys < length, -1)
            pages = tl.where(keys < 0, -1, keys // FORM.page_size)
        else:
            pages = look_up(places, owner, keys, length, FORM)
        latent = load_keys(cache, pages, keys, q.dtype, False, FORM)
        if FORM.rope > 0:
            rope = load_keys(cache, pages, keys, q.dtype, True, FORM)
            s = tl.dot(q, latent.T, tl.dot(q_rope, rope.T))
        else:
            s = tl.dot(q, latent.T)
        s *= rate
        if not FORM.stand_in:
            s = tl.where(in_cache(cache, pages)[None, :], s, float("nan"))
        seen = keys[None, :] >= 0 if FORM.addressing == "list" else keys[None, :] < limits[:, None]
        s = tl.where(seen, flag_overflow(s, queries, FORM), float("-inf"))
        new_max = tl.maximum(row_max, tl.max(s, 1))
        finite = tl.where(new_max == float("-inf"), 0.0, new_max)
        p, rescale = tl.exp2(s - finite[:, None]), tl.exp2(row_max - finite)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
        acc = tl.dot(lifted(p, q.dtype).to(q.dtype), latent, acc * rescale[:, None])
    return row_max, row_sum, acc


@triton.jit
def _scale_of(cache, FORM: tl.constexpr):
    return tl.load(cache.scales.data) if FORM.format == "fp8" else 1.0


@triton.jit
def decode_portable(
    queries,
    cache,
    batch,
    results,
    runs,
    FORM: tl.constexpr,
    CUT: tl.constexpr,
    ENDING: tl.constexpr,
    EXTRA: tl.constexpr,
):
    """A program owns a tile of rows and a run of key tiles. Each latent is loaded once, as both key and value.

    `EXTRA` is the form of a sparse call's second cache, whose tiles follow the first's.
    """
    ROWS: tl.constexpr = CUT.rows
    LATENT: tl.constexpr = FORM.latent
    row_tiles = ceil_div(queries.count * queries.heads, CUT.rows)
    rows = tl.program_id(0) % row_tiles * CUT.rows + tl.arange(0, CUT.rows)
    run = find_run(batch, tl.program_id(0) // row_tiles, runs, tl.arange(0, CUT.lanes), CUT)
    cache_scale = _scale_of(cache, FORM)
    if FORM.stand_in:
        fill_stand_in(cache, tl.arange(0, FORM.rope))
        tl.debug_barrier()
    sequence, done = run.sequence, 0
    while done < run.count:
        segment = find_segment(batch, results, run, sequence, done, CUT)
        tokens = tokens_of(queries, batch, sequence, CUT)
        q = _load_queries(queries, queries.latent, tokens, rows, FORM.latent, CUT)
        q_rope = _load_queries(queries, queries.rope, tokens, rows, FORM.rope, CUT) if FORM.rope > 0 else q
        limits = segment.length - keys_hidden_from(queries, tokens, rows, CUT)
        if CUT.unit == "item":
            length = tl.where(tokens.owner < 0, 0, segment.length)
            walk = batch.sequences, tl.maximum(tokens.owner, 0), length, segment.first, segment.stop
        elif CUT.unit == "lists":
            length = count_of(batch.lists[0], sequence, batch.size)
            edge = ceil_div(length, CUT.keys)
            walk = batch.lists[0], sequence, length, segment.first, tl.minimum(segment.stop, edge)
        else:
            walk = batch, sequence, segment.length, segment.first, segment.stop
        row_max = tl.full([ROWS], float("-inf"), tl.float32)
        row_sum = tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, LATENT], tl.float32)
        scorers, unit = (queries, q, q_rope, limits), cache_scale
        row_max, row_sum, acc = _visit((row_max, row_sum, acc), scorers, cache, cache_scale, walk, FORM, CUT)
        if EXTRA is not None:
            # Sums are kept in units of their cache's scale. One of 0 stands for values of 0, but cannot divide.
            unit = _scale_of(batch.extra, EXTRA)
            unit = tl.where(unit == 0, 2.0**-60, unit)
            first, length = tl.maximum(segment.first - edge, 0), segment.length - edge * CUT.keys
            later = batch.lists[1], sequence, length, first, segment.stop - edge
            sums = row_max, row_sum, acc * (cache_scale / unit)
            row_max, row_sum, acc = _visit(sums, scorers, batch.extra, unit, later, EXTRA, CUT)
        factor = lowered(reciprocal(row_sum), q.dtype) * unit
        if ENDING.by_token:
            factor *= store_statistics(queries, results, tokens, segment.slot, rows, row_max, row_sum, ENDING)
        acc *= factor[:, None]
        columns = tl.arange(0, FORM.latent)[None, :]
        if ENDING.by_token:
            store_rows(queries, results, tokens, segment.slot, rows[:, None], columns, acc, FORM.latent)
        else:
            store_output(queries, results, sequence, segment.slot, rows[:, None], columns, acc, FORM.latent)
            store_lse(queries, results, sequence, segment.slot, rows, row_max, tl.log2(row_sum))
        sequence += 1
        done += segment.stop - segment.first
