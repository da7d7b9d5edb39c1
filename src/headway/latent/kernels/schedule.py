"""Which keys a program visits, and where they lie. All decoding kernels and the merge share this.

A sequence is cut into tiles of keys; an empty one gets one tile with every key hidden. A *run* is a stretch of the
batch's tiles, and one program serves one run for one tile of rows. A *segment* is a run's share of one sequence. If
that is not the whole sequence, it yields a *part* for the merge.

Nothing here creates a tensor, so it compiles in Triton and in Gluon alike.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.device.softmax import LN2


class Run(NamedTuple):
    """`count` tiles from tile `tile` of `sequence` on. A sequence's runs but the last hold `quota` tiles each."""

    number: Any
    sequence: Any
    tile: Any
    count: Any
    quota: Any


class Segment(NamedTuple):
    """Tiles `first` to `stop` of a sequence. `slot` is where its part goes, or -1 if it is the whole."""

    sequence: Any
    length: Any
    first: Any
    stop: Any
    slot: Any


class Share(NamedTuple):
    """A sequence whose `parts` come from the runs from `first_run` on, and one of the `workers` that merge them."""

    sequence: Any
    first_run: Any
    parts: Any
    worker: Any
    workers: Any


@triton.jit
def length_of(batch, sequence):
    length = tl.load(batch.lengths + sequence, sequence < batch.size, 0)
    return tl.minimum(tl.maximum(length, 0), batch.capacity).to(tl.int32)


@triton.jit
def ceil_div(a, b):
    """For values that are not negative, which spares the signs' fix-ups."""
    return ((a + b - 1).to(tl.uint32) // tl.cast(b, tl.uint32)).to(tl.int32)


@triton.jit
def tiles_in(length, CUT: tl.constexpr):
    return tl.maximum(ceil_div(length, CUT.keys), 1)


@triton.jit
def _tiles_of(batch, sequences, CUT: tl.constexpr):
    return tl.where(sequences < batch.size, tiles_in(length_of(batch, sequences), CUT), 0)


@triton.jit
def _balanced_run(batch, number, runs, lanes, CUT: tl.constexpr):
    """Equal runs over the whole batch, so that all programs finish together."""
    extent = batch.size if CUT.many else CUT.lanes
    total = 0
    for first in range(0, extent, CUT.lanes):
        total += tl.sum(_tiles_of(batch, first + lanes, CUT), 0)
    quota = ceil_div(total, runs)
    begin = number * quota
    sequence, tile, passed = 0, begin, 0
    for first in range(0, extent, CUT.lanes):
        tiles = _tiles_of(batch, first + lanes, CUT)
        behind = tl.where(passed + tl.cumsum(tiles, 0) <= begin, tiles, 0)
        sequence += tl.sum(tl.minimum(behind, 1), 0)
        tile -= tl.sum(behind, 0)
        passed += tl.sum(tiles, 0)
    return Run(number, sequence, tile, tl.minimum(quota, total - begin), quota)


@triton.jit
def _invariant_run(batch, number, CUT: tl.constexpr):
    """`CUT.parts` runs for each sequence, whose bounds depend on that sequence's length alone."""
    sequence = number // CUT.parts
    tiles = tiles_in(length_of(batch, sequence), CUT)
    quota = tl.maximum(ceil_div(tiles, CUT.parts), CUT.least_tiles)
    tile = number % CUT.parts * quota
    return Run(number, sequence, tile, tl.minimum(quota, tiles - tile), quota)


@triton.jit
def find_run(batch, number, runs, lanes, CUT: tl.constexpr):
    """Run `number` of `runs`, from the live lengths. `lanes` is `arange(CUT.lanes)`. A spare run has no tiles."""
    if CUT.parts > 0:
        return _invariant_run(batch, number, CUT)
    else:
        return _balanced_run(batch, number, runs, lanes, CUT)


@triton.jit
def find_segment(batch, results, run, sequence, done, CUT: tl.constexpr):
    """The run's share of `sequence`, which it reaches after `done` tiles."""
    return segment_of(results, run, sequence, length_of(batch, sequence), done, CUT)


@triton.jit
def segment_of(results, run, sequence, length, done, CUT: tl.constexpr):
    tiles = tiles_in(length, CUT)
    first = tl.where(done == 0, run.tile, 0)
    stop = tl.minimum(tiles, first + run.count - done)
    slot = tl.where(first > 0, run.number, tl.where(stop < tiles, run.number + results.spare_slots, -1))
    return Segment(sequence, length, first, stop, slot)


@triton.jit
def find_share(batch, lanes, CUT: tl.constexpr):
    """A merging program's work, on a grid `[runs, any]`: the sequence that its run continues, or else no workers.

    So a sequence has workers in proportion to its parts.
    """
    run = find_run(batch, tl.program_id(0), tl.num_programs(0), lanes, CUT)
    earlier = ceil_div(run.tile, run.quota)
    parts = earlier + ceil_div(tl.maximum(tiles_in(length_of(batch, run.sequence), CUT) - run.tile, 0), run.quota)
    workers = tl.where((run.count > 0) & (run.tile > 0), (parts - 1) * tl.num_programs(1), 0)
    worker = (earlier - 1) * tl.num_programs(1) + tl.program_id(1)
    return Share(run.sequence, run.number - earlier, parts, worker, workers)


@triton.jit
def slot_of(results, share, parts):
    return share.first_run + tl.where(parts == 0, results.spare_slots, parts)


@triton.jit
def look_up(batch, sequence, keys, length, FORM: tl.constexpr):
    """What the batch says of each key's page, or -1 past the length. Using it waits for a load: see `locate`."""
    if FORM.addressing == "table":
        entries = batch.places + sequence * batch.table_stride + (keys.to(tl.uint32) // FORM.page_size).to(tl.int64)
        return tl.load(entries, keys < length, -1)
    elif FORM.addressing == "packed":
        return tl.where(keys < length, tl.load(batch.places + sequence, length > 0, 0) + keys, -1)
    else:
        return tl.where(keys < length, sequence, -1)


@triton.jit
def in_cache(cache, pages):
    """Keys on any other page are never read, and count as zeros."""
    return pages.to(tl.uint64 if pages.dtype == tl.int64 else tl.uint32) < cache.pages.to(tl.uint32)


@triton.jit
def _span(index, stride):
    """A product of two unsigned 32-bit values is one instruction. The plan refuses strides that are larger."""
    return index.to(tl.uint32).to(tl.int64) * stride.to(tl.uint32).to(tl.int64)


@triton.jit
def locate(part, pages, keys, FORM: tl.constexpr):
    """Pointers to the keys' rows in one part of the cache."""
    span = _span(pages, part.page_stride)
    if FORM.addressing == "contiguous":
        span += _span(keys, part.row_stride)
    elif FORM.page_size > 1:
        span += _span(keys.to(tl.uint32) % FORM.page_size, part.row_stride)
    return part.data + part.offset + span


@triton.jit
def locate_queries(part, sequence, rows):
    return part.data + part.offset + sequence * part.page_stride + rows * part.row_stride


@triton.jit
def keys_hidden(queries, rows):
    """How many of a sequence's last keys each row does not see."""
    return tl.maximum(queries.count - 1 - rows // queries.heads, 0) * queries.causal


@triton.jit
def locate_output(queries, buffer, index, rows, WIDTH: tl.constexpr):
    """Pointers to the rows of a sequence's output, or of a slot's part."""
    return buffer + (index.to(tl.int64) * (queries.count * queries.heads) + rows) * WIDTH


@triton.jit
def part_lses(results):
    return (results.parts + results.lses_at).to(tl.pointer_type(tl.float32))


@triton.jit
def store_lse(queries, results, sequence, slot, rows, lse):
    """Store base-2 LSEs with a part, or with no slot in the natural base with the output."""
    live = rows < queries.count * queries.heads
    if slot < 0:
        transposed = rows % queries.heads * queries.count + rows // queries.heads
        tl.store(locate_output(queries, results.lse, sequence, transposed, 1), lse * LN2, live)
    else:
        tl.store(locate_output(queries, part_lses(results), slot, rows, 1), lse, live)


@triton.jit
def store_output(queries, results, sequence, slot, rows, columns, out, WIDTH: tl.constexpr):
    """Store normalised rows as a part, or with no slot as the output. `rows` and `columns` broadcast to `out`."""
    buffer, index = tl.where(slot < 0, results.out, results.parts), tl.where(slot < 0, sequence, slot)
    cells = locate_output(queries, buffer, index, rows, WIDTH) + columns
    tl.store(cells, out.to(results.out.dtype.element_ty), rows < queries.count * queries.heads)


@triton.jit
def reciprocal(total):
    """Of a row's sum of weights, or 0 for a row that saw nothing."""
    return tl.where(total == 0, 0.0, 1 / tl.where(total == 0, 1.0, total))
