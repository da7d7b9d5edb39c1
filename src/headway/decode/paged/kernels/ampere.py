"""Paged attention by `mma.sync`, for decodes and on older cards for prompts. Runs and merge are the portable ones."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.anchors import add_weights, anchored_weights, close_rows, join_threads, no_peaks, no_sums
from headway.blocks.chunks import by_row, slot_in, strip_of, tile_in, times_rows
from headway.blocks.hopper import barrier, commit_copies, wait_for_copies
from headway.blocks.overlap import follow
from headway.blocks.pipeline import opaque, opaque_zero
from headway.blocks.score_mod import Place, modify
from headway.blocks.softmax import softmax_step
from headway.blocks.split_kv import ceil_div
from headway.blocks.tiles import mask_between
from headway.decode.paged.kernels.gather import are_missing, copy_rows, gather, look_up, rows_of
from headway.decode.paged.kernels.results import split_rows, store_result, store_split
from headway.decode.paged.kernels.schedule import (
    find_run,
    find_span,
    find_strip,
    is_light,
    keys_seen,
    prefetch_tables,
)
from headway.decode.paged.kernels.tiles import locate_rows
from headway.dense.ampere.tiles import (
    add_product,
    allocate_heads,
    dots,
    operand_layout,
    result_layout,
    zeros,
)


class Call(NamedTuple):
    """`tensors` are q, K and V, and `shared` has a tile of q and the rings of the others."""

    tensors: Any
    batch: Any
    scoring: Any
    kv_head: Any
    shared: Any


@gluon.jit
def _fetch_keys(call, span, state, first, end, n, FORM: gl.constexpr, F: gl.constexpr):
    """Step `n`'s keys, from the `first`, as one group of copies. `state` has their pages, and which were missing.

    The next step's pages are looked up now, so that they are known when they are needed.
    """
    K_FORMAT: gl.constexpr = FORM.k
    V_FORMAT: gl.constexpr = FORM.v
    KEYS: gl.constexpr = call.shared[1][0].shape[1]
    pages, missing = state
    keys = (first & -KEYS) + rows_of(KEYS, call.shared[1][0])  # no change, but the compiler then knows the low bits
    gather(call.tensors[1], call.batch, call.kv_head, keys, pages, slot_in(call.shared[1], n), K_FORMAT, FORM)
    gather(call.tensors[2], call.batch, call.kv_head, keys, pages, slot_in(call.shared[2], n), V_FORMAT, FORM)
    commit_copies()
    missing |= gl.where(are_missing(call.batch, span, keys, end, pages, F), 1, 0)
    return look_up(call.batch, span, keys + KEYS, end, FORM, F), missing


@gluon.jit
def _queries(span, lanes, call):
    """The query and the head of each of an item's rows."""
    rows, group = span.item.first_row + lanes, call.batch.group
    return rows // group, call.kv_head * group + rows % group


@gluon.jit
def _attend(
    call,
    span,
    begin,
    end,
    ROWS: gl.constexpr,
    ANCHORED: gl.constexpr,
    HOW: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    """An item's first `ROWS` over its keys from `begin` to `end`: sums of values, maxima and sums of weights.

    Also whether an anchored row has gone out of range. With too few rows to divide, the warps divide each product's
    columns instead, and every warp finds all the weights: then only the scores pass between them.
    """
    FORM: gl.constexpr = HOW.form
    CUT: gl.constexpr = HOW.cut
    KEYS: gl.constexpr = CUT.keys
    AHEAD: gl.constexpr = CUT.stages - 1
    LAYOUT: gl.constexpr = result_layout(gl.num_warps(), gl.num_warps())
    PRODUCT: gl.constexpr = result_layout(min(ROWS // 16, gl.num_warps()), gl.num_warps())
    Q, batch, scoring = call.tensors[0], call.batch, call.scoring
    q, k, v = call.shared
    item, scale = span.item, scoring.mods.scale
    if CUT.rows > ROWS:
        q = strip_of(q, 0)
    queries, heads = _queries(span, rows_of(ROWS, q[0]), call)
    copy_rows(q, locate_rows(Q, item.entry, item.token + queries, heads), queries < span.queries, FORM.q.dim)
    keys = begin + rows_of(KEYS, k[0])
    state = look_up(batch, span, keys, end, FORM, F), keys * 0
    for i in gl.static_range(AHEAD):
        state = _fetch_keys(call, span, state, begin + i * KEYS, end, i, FORM, F)
    if max(16, ROWS // gl.num_warps()) * FORM.v_width <= 2048:  # there are registers to hold q
        wait_for_copies(AHEAD - 1)
        barrier()
        q = (q[0].load(operand_layout(0, PRODUCT)),)

    lanes, columns = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, KEYS, gl.SliceLayout(0, LAYOUT))
    queries, heads = _queries(span, lanes, call)
    first = item.first_row // batch.group
    last = gl.minimum((item.first_row + ROWS - 1) // batch.group, span.queries - 1)
    all_from = keys_seen(batch, span.offset + last, span.length)[0]
    all_to = keys_seen(batch, span.offset + first, span.length)[1]
    acc, totals, peaks = zeros(ROWS, FORM.v_width, PRODUCT), no_sums(ROWS, LAYOUT), no_peaks(ROWS, LAYOUT)
    row_max = gl.full([ROWS], 0.0 if ANCHORED else float("-inf"), gl.float32, gl.SliceLayout(1, LAYOUT))
    for n in range(ceil_div(gl.maximum(end - begin, 0), KEYS)):
        base = begin + n * KEYS
        wait_for_copies(AHEAD - 1)
        barrier()
        state = _fetch_keys(call, span, state, base + AHEAD * KEYS, end, n + AHEAD, FORM, F)
        s = gl.convert_layout(dots(q, slot_in(k, n), PRODUCT), LAYOUT)
        if F.scaled:
            at = Place(span, heads[:, None], queries[:, None], base, columns[None, :], ())
            s = modify(s * scale, at, scoring, True, MODS, F)[0]
        if (base < all_from) | (base + KEYS > all_to):
            own_queries = _queries(span, lanes + opaque_zero(n), call)[0]  # or the bounds leave the loop, and spill
            low, high = keys_seen(batch, span.offset + own_queries, span.length)
            s = mask_between(s, low - base, high - base, columns)
        if ANCHORED:
            p, row_max = anchored_weights(s, row_max, n == 0, scale, F)
            totals, peaks = add_weights(totals, peaks, p)
        else:
            p, row_max, rescale = softmax_step(s, row_max, scale, F.scaled, True, F.lift)
            own = gl.convert_layout(gl.sum(gl.sum(p.reshape(ROWS, KEYS // 8, 4, 2), 3), 1), totals.type.layout)
            acc, totals = times_rows(acc, rescale), times_rows((totals,), rescale)[0] + own
        p = gl.convert_layout(p.to(k[0].dtype), operand_layout(0, PRODUCT), assert_trivial=True)
        acc = add_product(acc, p, slot_in(v, n), PRODUCT)
    wait_for_copies(0)
    barrier()

    live = item.first_row + lanes < span.queries * batch.group
    spoilt = span.unsound | (gl.max(state[1], 0) > 0)
    if ANCHORED:
        row_sum, divisor, out_of_range = close_rows(row_max, totals, peaks, k[0].dtype)
        acc, again = times_rows(acc, row_sum / divisor), gl.max((out_of_range & live).to(gl.int32), 0) > 0
    else:
        row_sum, again = join_threads(totals, row_max) * 2.0**-F.lift, False
    row_sum = gl.where(live, gl.where(spoilt, float("nan"), row_sum), 0.0)
    row_max = gl.where(live, row_max if F.scaled else row_max * scale, float("-inf"))
    row_max, row_sum = [gl.convert_layout(x, gl.SliceLayout(1, PRODUCT)) for x in (row_max, row_sum)]
    return acc, row_max, row_sum, again


@gluon.jit
def _serve(call, results, span, tiles, ROWS: gl.constexpr, HOW: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """Find and store the results of some of an item's `tiles`."""
    FORM: gl.constexpr = HOW.form
    CUT: gl.constexpr = HOW.cut
    TILE: gl.constexpr = CUT.keys * CUT.rows // ROWS
    batch, first, stop = call.batch, tiles[0], tiles[1]
    end = gl.minimum(span.origin + stop * TILE, span.end)
    ANCHORED: gl.constexpr = HOW.anchored and CUT.rows == ROWS
    acc, row_max, row_sum, again = _attend(call, span, span.origin + first * TILE, end, ROWS, ANCHORED, HOW, MODS, F)
    if ANCHORED:
        if again:
            begin = opaque(span.origin + first * TILE)  # or the first run's values are kept
            acc, row_max, row_sum, _again = _attend(call, span, begin, end, ROWS, False, HOW, MODS, F)
    lanes = gl.arange(0, ROWS, row_max.type.layout) + opaque(first * 0)  # or addresses are found early, and spill
    for i in gl.static_range(gl.constexpr(len(acc))):
        columns = i * acc[0].shape[1] + gl.arange(0, acc[0].shape[1], gl.SliceLayout(0, acc[0].type.layout))
        sums = gl.where(by_row(row_sum != 0, acc[i]), acc[i] * 2.0**-F.lift, 0.0), row_max, row_sum
        if CUT.split and stop - first < span.tiles:
            slot = 2 * gl.program_id(0) + (first == 0).to(gl.int32)
            store_split(results, slot, split_rows(results, batch, span.item, FORM), lanes, columns, sums, FORM)
        else:
            store_result(results, batch, span.item, call.kv_head, span.item.first_row + lanes, columns, sums, FORM)


@gluon.jit
def ampere_paged(Q, K, V, batch, scoring, results, HOW: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    """A light item, such as a decode among prompts, may take half of the rows. `HOW` is a `launches.How`."""
    FORM: gl.constexpr = HOW.form
    CUT: gl.constexpr = HOW.cut
    dtype: gl.constexpr = Q.data.dtype.element_ty
    q = tile_in(allocate_heads(dtype, 1, CUT.rows, FORM.v_width), 0)
    k = allocate_heads(dtype, CUT.stages, CUT.keys, FORM.v_width)
    v = allocate_heads(dtype, CUT.stages, CUT.keys, FORM.v_width)
    if CUT.overlap:
        prefetch_tables(batch, gl.arange(0, 128, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), FORM, CUT)
    follow(CUT.overlap)
    lanes = gl.arange(0, CUT.lanes, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    strip = find_strip(batch, lanes, FORM, CUT)
    run = find_run(batch, strip, lanes, FORM, CUT)
    call = Call((Q, K, V), batch, scoring, strip.kv_head, (q, k, v))
    # A run that begins inside an item leaves that for last. All programs then begin at a first key, and those that
    # serve one prompt read its keys together, from L2.
    index, left, saved = run.sequence, run.count, run.count * 0
    if CUT.split:
        if (run.tile > 0) & (left > 0):  # a spare run has no item to look up
            index, saved = index + 1, gl.minimum(find_span(batch, strip, index, FORM, CUT).tiles - run.tile, left)
    while left > 0:
        is_last = left == saved
        span = find_span(batch, strip, gl.where(is_last, run.sequence, index), FORM, CUT)
        first = gl.where(is_last, run.tile, 0)
        stop = gl.minimum(span.tiles, first + gl.where(is_last, left, left - saved))
        if CUT.halves and is_light(batch, span.item, CUT):
            _serve(call, results, span, (first, stop), CUT.rows // 2, HOW, MODS, F)
        else:
            _serve(call, results, span, (first, stop), CUT.rows, HOW, MODS, F)
        index += 1
        left -= stop - first
