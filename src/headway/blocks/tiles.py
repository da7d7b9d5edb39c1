"""Which tile a program owns, which tiles it visits, and which of those need a mask.

Causal masks, windows, offsets and lengths all become one *band*: row `i` sees keys `i + low` to `i + high`, below a
length. All the dense kernels share this, so it creates no tensor: Gluon's would need layouts.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Features(NamedTuple):
    """The options that change a kernel's code. All others are read at run time."""

    packed: bool  # sequences lie end to end in one batch entry
    left: bool  # a window hides earlier keys
    scaled: bool  # see `headway.blocks.softmax`
    ranges: bool = False  # a mask gives each row a range
    listed: bool = False  # a mask lists its tiles
    chosen: int = 0  # they are whole blocks of this size, and it has no bits
    native_math: bool = False  # a logarithm, reciprocal or tanh is one PTX instruction. The last is good to 11 bits.
    bias: bool = False
    bias_scales: bool = False  # it is the only `ScoreMod`, and so one FMA both scales the products and adds it
    bias_by_key: bool = False  # its rows are contiguous
    short_bias: bool = False  # adding its minimum may not hide a key: it is float16, or a user's function follows
    bias_tiles: bool = False  # see `headway.dense.hopper.bias_tiles`
    positional: bool = False  # the score function reads `Work.offset`
    sinks: bool = False
    dropout: bool = False
    fp8: int = 0  # the format of q, k and v, as `views` numbers them
    split: bool = False  # see `headway.dense.common.splits`
    overlap: bool = False  # see `headway.blocks.overlap`
    custom_gain: bool = False  # a user's score function has a derivative other than 1
    wild_gain: bool = False  # which may be NaN at a hidden key
    guard_rows: bool = False  # it must hide the rows past the length, which the kernel would otherwise sum
    max_score: bool = False  # a forward gives each row's largest score, beside its LSE
    tangents: bool = False  # a forward's tensors each have their tangent in the place of a second chunk
    periodic: bool = False  # a forward has a band over stacked heads: see `headway.call.stacking`
    paged: bool = False
    gathered: bool = False  # keys come to the groups by `cp.async`
    group: int = 1  # a tile's rows are so many heads at each query
    lift: int = 0  # weights and their sums are raised by this power of two: see `headway.blocks.weights`


class ScoreArgs(NamedTuple):
    """The arguments of the options. `Features` says which of them a kernel reads. With none, this is `()`."""

    q_limit: Any  # the rows that the mask and the bias cover
    kv_limit: Any
    mods: Any  # a `ModArgs`, for the score function
    offset: Any  # of all positions, which `Batch` has only within `low` and `high`
    sinks: Any
    seed: Any
    threshold: Any
    boost: Any  # of the weights that dropout keeps
    descales: Any  # for q, k and v, a table and whether it was given
    blocks: Any  # the mask's table for the side that a program owns, with a line for each block
    ranges: Any
    labels: Any
    bits: Any
    period: Any  # the rows of each head, if the call is `periodic`


class Batch(NamedTuple):
    """The sequences of a call. Row `i` sees keys `i + offset + low` to `i + offset + high`.

    A sequence's offset is its entry in `offsets`, if there is one, plus its keys less its rows if `align_ends`.
    """

    count: Any
    heads: Any
    group: Any  # query heads for each KV head
    q_size: Any  # rows in a batch entry of q
    kv_size: Any
    low: Any
    high: Any
    align_ends: Any
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    q_lengths: Any
    kv_lengths: Any
    offsets: Any
    has_q_lengths: Any
    has_kv_lengths: Any
    has_offsets: Any
    score_args: Any


class Order(NamedTuple):
    """A grid of work tiles: `tiles` from the `first` on, for each of `batch_heads`, the heads of all batch entries.

    Heads go one by one, so that what they read stays in L2, and each begins with its longest tile. The last `tail`
    heads go together instead, so that the grid ends on the shortest tiles of them all. If tiles are `split`, the
    grid is repeated for each split. Otherwise that is `()`. Only a persistent kernel may begin past tile 0, so `first`
    is a tuple, which for the others is empty.
    """

    batch_heads: Any
    first: Any
    tiles: Any
    tail: Any
    split: Any


class Extent(NamedTuple):
    """One sequence's rows in a tensor: `size` of them from `start`, of which the first `length` are not hidden."""

    start: Any
    size: Any
    length: Any


class Work(NamedTuple):
    """A tile that begins at row or key `first` of a sequence, where row `i` sees keys `i + low` to `i + high`.

    Only options need the `sequence`'s number, and the `offset` from a row to its position.
    """

    entry: Any
    head: Any
    first: Any
    q: Any
    kv: Any
    low: Any
    high: Any
    sequence: Any
    offset: Any
    split_index: Any


class Span(NamedTuple):
    """The tiles `start` to `end` to visit. Those from `full_start` to `full_end` need no mask."""

    start: Any
    full_start: Any
    full_end: Any
    end: Any


@triton.jit
def clamp(x, low, high):
    return tl.minimum(tl.maximum(x, low), high).to(tl.int32)


@triton.jit
def _boundary(cu_seqlens, i, count, size):
    """Where packed sequence `i` starts. Sequences -1 and `count` are the rows before and after all the real ones."""
    return clamp(tl.load(cu_seqlens + i, (i >= 0) & (i <= count), tl.where(i < 0, 0, size)), 0, size)


@triton.jit
def _find_packed(cu_seqlens, count, size, tile, BLOCK: tl.constexpr):
    """The sequence that owns `tile`, and the tile's index in it.

    Sequence `i` owns the tiles from `start // BLOCK + i + 1` on. That leaves room for each one's partial tile, and
    needs no sum over the sequences before it.
    """
    low, high, first = count * 0 - 1, count, count * 0
    while low < high:
        middle = (low + high + 1) >> 1
        begins = _boundary(cu_seqlens, middle, count, size) // BLOCK + middle + 1
        first = tl.where(begins <= tile, begins, first)
        low = tl.where(begins <= tile, middle, low)
        high = tl.where(begins <= tile, high, middle - 1)
    return low, tile - first


@triton.jit
def _extent(cu_seqlens, lengths, has_lengths, i, count, size, PACKED: tl.constexpr):
    start = size * 0
    if PACKED:
        start = _boundary(cu_seqlens, i, count, size)
        size = tl.maximum(_boundary(cu_seqlens, i + 1, count, size) - start, 0)
    real = (i >= 0) & (i < count)
    length = tl.load(lengths + i, real & (has_lengths != 0), tl.where(real, size, 0))
    return Extent(start, size, clamp(length, 0, size))


@triton.jit
def sequence_at(batch, entry, i, F: tl.constexpr):
    """Sequence `i`, with no head or tile yet."""
    q = _extent(batch.cu_seqlens_q, batch.q_lengths, batch.has_q_lengths, i, batch.count, batch.q_size, F.packed)
    kv = _extent(batch.cu_seqlens_k, batch.kv_lengths, batch.has_kv_lengths, i, batch.count, batch.kv_size, F.packed)
    if F.packed and (F.ranges or (F.listed or F.bias)):
        q = Extent(q.start, q.size, tl.minimum(q.length, batch.score_args.q_limit))
        kv = Extent(kv.start, kv.size, tl.minimum(kv.length, batch.score_args.kv_limit))
    offset = tl.load(batch.offsets + i, (i >= 0) & (i < batch.count) & (batch.has_offsets != 0), 0).to(tl.int64)
    offset = tl.minimum(tl.maximum(offset, -(2**60)), 2**60) + batch.align_ends * (kv.size - q.size)
    low, high = clamp(offset + batch.low, -q.size, kv.size), clamp(offset + batch.high, -q.size, kv.size)
    shift = clamp(offset + batch.score_args.offset, -(2**30), 2**30) if F.positional else i
    return Work(entry, 0, 0, q, kv, low, high, i, shift, 0)


@triton.jit
def tile_of(w, head, first, split_index):
    return Work(w.entry, head, first, w.q, w.kv, w.low, w.high, w.sequence, w.offset, split_index)


@triton.jit
def locate(work_tile, order, batch, BLOCK: tl.constexpr, BY_KEYS: tl.constexpr, F: tl.constexpr):
    """The tile of `BLOCK` rows of a query head, or keys of a KV head, that `work_tile` stands for."""
    split_index = work_tile
    if F.split:
        each = order.batch_heads * order.tiles
        split_index, work_tile = work_tile // each, work_tile % each
    first_batch_head = tl.minimum(work_tile // order.tiles, order.batch_heads - order.tail)
    within = work_tile - first_batch_head * order.tiles
    width = tl.where(first_batch_head < order.batch_heads - order.tail, 1, order.tail)
    batch_head, tile = first_batch_head + within % width, within // width
    if BY_KEYS:
        heads, cu_seqlens, size = batch.heads // batch.group, batch.cu_seqlens_k, batch.kv_size
    else:
        heads, cu_seqlens, size = batch.heads, batch.cu_seqlens_q, batch.q_size
        tile = order.tiles - 1 - tile  # under a causal mask the last rows see most
    entry, head = batch_head // heads, batch_head % heads
    if F.bias:  # entries most likely share it, and beyond one tile it is larger than what heads share
        if order.tiles > 1:
            entry, head = batch_head % (order.batch_heads // heads), batch_head // (order.batch_heads // heads)
    i = entry
    if F.packed:
        i, tile = _find_packed(cu_seqlens, batch.count, size, tile, BLOCK)
    work = sequence_at(batch, entry, i, F)
    return tile_of(work, head, (order.first[0] + tile if len(order.first) > 0 else tile) * BLOCK, split_index)


@triton.jit
def span_between(first, last, low, high, limit, STEP: tl.constexpr):
    """Tiles of `STEP` that cover `i + low` to `i + high`, below `limit`, for `i` from `first` to `last`."""
    some_from, some_to = tl.maximum(first + low, 0), tl.minimum(last + high + 1, limit)
    all_from, all_to = tl.maximum(last + low, 0), clamp(first + high + 1, 0, limit)
    start = some_from // STEP
    end = tl.where((first <= last) & (some_from < some_to), (some_to + STEP - 1) // STEP, start)
    full_start = clamp((all_from + STEP - 1) // STEP, start, end)
    return Span(start, full_start, clamp(all_to // STEP, full_start, end), end)


@triton.jit
def key_span(work, first, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """The key tiles for `ROWS` rows from `first`."""
    last = tl.minimum(first + ROWS, work.q.length) - 1
    return span_between(first, last, work.low, work.high, work.kv.length, KEYS)


@triton.jit
def key_band(work, first, score_args, ROWS: tl.constexpr, KEYS: tl.constexpr, F: tl.constexpr):
    """The same in any call. Stacked heads have few queries, so each tile visits the keys of them all."""
    if F.periodic:
        last = tl.where(first < work.q.length, score_args.period - 1, -1)
        return span_between(first * 0, last, work.low, work.high, work.kv.length, KEYS)
    else:
        return key_span(work, first, ROWS, KEYS)


@triton.jit
def queries_of(rows, score_args, F: tl.constexpr):
    """The rows as the band counts them."""
    if F.periodic:
        return rows % score_args.period
    else:
        return rows


@triton.jit
def row_span(work, first, ROWS: tl.constexpr, KEYS: tl.constexpr):
    """The row tiles for `KEYS` keys from `first`. If some of those keys are hidden, every tile needs the mask."""
    last = tl.minimum(first + KEYS, work.kv.length) - 1
    span = span_between(first, last, -work.high, -work.low, work.q.length, ROWS)
    full_end = tl.where(first + KEYS <= work.kv.length, span.full_end, span.full_start)
    return Span(span.start, span.full_start, full_end, span.end)


@triton.jit
def needs_mask(span, tile):
    return (tile < span.full_start) | (tile >= span.full_end)


@triton.jit
def tile_count(span, MASKED: tl.constexpr):
    full = span.full_end - span.full_start
    return span.end - span.start - full if MASKED else full


@triton.jit
def nth_tile(span, n, MASKED: tl.constexpr):
    """The `n`th of the full tiles, or of the masked ones on both sides of them."""
    if MASKED:
        return span.start + n + tl.where(span.start + n < span.full_start, 0, span.full_end - span.full_start)
    else:
        return span.full_start + n


@triton.jit
def _before(columns, limits):
    """`columns < limits`, as a tile. Bits 1 and 2 of a column depend on the thread in a tensor core's layout, and the
    others only on the register: moving those two across leaves constants, and no index to keep for each register."""
    return (columns & ~6)[None, :] < limits[:, None] - (columns & 6)[None, :]


@triton.jit
def mask_between(s, start, end, columns):
    """-inf outside each row's range of columns. Unsigned, a column before the start is past any width."""
    # As in `_before`. The bound changes nothing, but that the compiler cannot regroup the sum.
    within = (columns & ~6)[None, :] + tl.minimum((columns & 6)[None, :] - start[:, None], 2**31 - 2**16)
    return tl.where(within.to(tl.uint32) < tl.maximum(end - start, 0).to(tl.uint32)[:, None], s, float("-inf"))


@triton.jit
def mask_keys(s, rows, first_key, columns, work, F: tl.constexpr):
    """-inf for the hidden scores of a tile `[rows, first_key + columns]`."""
    end = tl.minimum(rows + work.high + 1, work.kv.length) - first_key
    if F.left:
        return mask_between(s, rows + work.low - first_key, end, columns)
    else:
        return tl.where(_before(columns, end), s, float("-inf"))


@triton.jit
def mask_rows(s, keys, first_row, columns, work, F: tl.constexpr):
    """The same for a transposed tile, `[keys, first_row + columns]`."""
    hidden = _before(columns, tl.where(keys < work.kv.length, keys - work.high, 2**30) - first_row)
    if F.left:
        hidden |= ~_before(columns, keys - work.low - first_row + 1)
    return tl.where(hidden, float("-inf"), s)


@triton.jit
def flat_row(batch, work, head, row):
    """A row's index in the LSE, and in anything else that is `[B, H, Lq]`. The count of all rows fits 32 bits."""
    return (work.entry * batch.heads + head) * batch.q_size + work.q.start + row
