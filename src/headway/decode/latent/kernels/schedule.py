"""Which keys a program visits, and where they lie. All decoding kernels and the merge share this.

`headway.blocks.split_kv` describes runs. One program serves one run for one tile of rows, and an empty sequence gets
one tile with every key hidden. A *segment* is a run's share of one sequence. Nothing here creates a tensor.

In a packed call each item counts as a sequence, and in a sparse call each token does.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.softmax import LN2
from headway.blocks.split_kv import Run, balanced_run, ceil_div, in_cache, offset_of, page_entries
from headway.decode.paged.kernels.items import UNSOUND, read_items


class Segment(NamedTuple):
    """Tiles `first` to `stop` of a sequence. `slot` is where its split goes, or -1 if it is the whole."""

    sequence: Any
    length: Any
    first: Any
    stop: Any
    slot: Any


class Share(NamedTuple):
    """A sequence whose `splits` come from the runs from `first_run` on, and one of the `workers` that merge them."""

    sequence: Any
    first_run: Any
    splits: Any
    worker: Any
    workers: Any


@triton.jit
def length_of(batch, sequence):
    length = tl.load(batch.lengths + sequence, sequence < batch.size, 0)
    return tl.where(length > batch.capacity, batch.overrun, tl.maximum(length, 0)).to(tl.int32)


@triton.jit
def count_of(listed, token, size):
    count = tl.load(listed.counts + token, (token < size) & (listed.counted != 0), listed.capacity)
    return tl.minimum(tl.maximum(count, 0), listed.capacity).to(tl.int32)


@triton.jit
def extent_of(batch, sequence, CUT: tl.constexpr):
    """The keys to visit. An item's end with those that its last token sees, and a second list begins a new tile."""
    if CUT.unit == "item":
        owner, _, count, first = read_items(batch.records, tl.minimum(sequence, batch.size - 1))
        length = length_of(batch.sequences, tl.where((owner >= 0) & (count > 0), owner, batch.sequences.size))
        later = tl.maximum(count - first - batch.tokens, 0) * batch.causal
        length = tl.where(length > batch.sequences.capacity, length, tl.maximum(length - later, 0))
        return tl.where(owner == UNSOUND, batch.tokens, length)  # each row then sees a key that is missing
    elif CUT.unit == "lists":
        length = count_of(batch.lists[0], sequence, batch.size)
        if len(batch.lists) > 1:
            length = ceil_div(length, CUT.keys) * CUT.keys + count_of(batch.lists[1], sequence, batch.size)
        return length
    else:
        return length_of(batch, sequence)


@triton.jit
def tiles_in(length, CUT: tl.constexpr):
    return tl.maximum(ceil_div(length, CUT.keys), 1)


@triton.jit
def _tiles_of(batch, strip, sequences, FORM: tl.constexpr, CUT: tl.constexpr):
    return tl.where(sequences < batch.size, tiles_in(extent_of(batch, sequences, CUT), CUT), 0)


@triton.jit
def _invariant_run(batch, number, CUT: tl.constexpr):
    """`CUT.splits` runs for each sequence, whose bounds depend on that sequence's length alone."""
    sequence = number // CUT.splits
    tiles = tiles_in(extent_of(batch, sequence, CUT), CUT)
    quota = tl.maximum(ceil_div(tiles, CUT.splits), CUT.least_tiles)
    tile = number % CUT.splits * quota
    return Run(number, sequence, tile, tl.minimum(quota, tiles - tile), quota)


@triton.jit
def find_run(batch, number, runs, lanes, CUT: tl.constexpr):
    """Run `number` of `runs`, from the live lengths. `lanes` is `arange(CUT.lanes)`. A spare run has no tiles."""
    if CUT.splits > 0:
        return _invariant_run(batch, number, CUT)
    else:
        return balanced_run(batch, (), number, runs, lanes, _tiles_of, None, CUT)


@triton.jit
def find_segment(batch, results, run, sequence, done, CUT: tl.constexpr):
    """The run's share of `sequence`, which it reaches after `done` tiles."""
    return segment_of(results, run, sequence, extent_of(batch, sequence, CUT), done, CUT)


@triton.jit
def segment_of(results, run, sequence, length, done, CUT: tl.constexpr):
    tiles = tiles_in(length, CUT)
    first = tl.where(done == 0, run.tile, 0)
    stop = tl.minimum(tiles, first + run.count - done)
    slot = tl.where(first > 0, run.number, tl.where(stop < tiles, run.number + results.spare_slots, -1))
    return Segment(sequence, length, first, stop, slot)


@triton.jit
def find_share(batch, runs, lanes, CUT: tl.constexpr):
    """A merging program's work, on a grid `[runs + spare, any]`: the sequence that its run continues, or no workers.

    So a sequence has workers in proportion to its splits. It may not need them all, and the first are launched first.
    Runs count down, since the first programs crowd onto idle SMs, and it is the last runs that may be empty.
    """
    run = find_run(batch, tl.num_programs(0) - 1 - tl.program_id(0), runs, lanes, CUT)
    earlier = ceil_div(run.tile, run.quota)
    tiles = tiles_in(extent_of(batch, run.sequence, CUT), CUT)
    splits = earlier + ceil_div(tl.maximum(tiles - run.tile, 0), run.quota)
    workers = tl.where((run.count > 0) & (run.tile > 0), (splits - 1) * tl.num_programs(1), 0)
    worker = tl.program_id(1) * (splits - 1) + earlier - 1
    return Share(run.sequence, run.number - earlier, splits, worker, workers)


@triton.jit
def slot_of(results, share, splits):
    return share.first_run + tl.where(splits == 0, results.spare_slots, splits)


@triton.jit
def look_up(batch, sequence, keys, length, FORM: tl.constexpr):
    """What the batch says of each key's page, or -1 past the length or the room. Using it waits for a load."""
    length = tl.minimum(length, batch.capacity)
    if FORM.addressing == "table":
        entries = page_entries(batch.places + sequence * batch.table_stride, 1, keys, FORM.page_size)
        return tl.load(entries, keys < length, -1)
    elif FORM.addressing == "packed":
        return tl.where(keys < length, tl.load(batch.places + sequence, length > 0, 0) + keys, -1)
    else:
        return tl.where(keys < length, sequence, -1)


@triton.jit
def locate(part, pages, keys, FORM: tl.constexpr):
    """Pointers to the keys' rows in one part of the cache. The plan refuses strides beyond 32 bits."""
    span = offset_of(pages, part.page_stride, True)
    if FORM.addressing == "contiguous":
        span += offset_of(keys, part.row_stride, True)
    elif FORM.page_size > 1:
        span += offset_of(keys.to(tl.uint32) % FORM.page_size, part.row_stride, True)
    return part.data + part.offset + span


@triton.jit
def _stand_in(cache):
    return cache.stand_in.data + cache.stand_in.offset + tl.program_id(0) * cache.stand_in.page_stride


@triton.jit
def fill_stand_in(cache, columns):
    """With bytes of 255, which are NaN in every format. A barrier must follow. `columns` are the rotary ones."""
    tl.store(_stand_in(cache).to(tl.pointer_type(tl.int16)) + columns, -1)


@triton.jit
def find_rows(cache, part, pages, keys, SPOILS: tl.constexpr, FORM: tl.constexpr, columns=0):
    """Pointers to the keys' rows in one part of the cache, and which to read. The others count as zeros.

    A key that the cache does not hold must give a score of NaN. So one part `SPOILS` it, by reading the stand-in: the
    rotary values, or for mxfp4 their scales. Keys past the length read it too, but their scores are hidden.
    Any `columns` are added first, since from 3.8 on Triton forgets the alignment of a choice between lone pointers.
    """
    rows, held = locate(part, pages, keys, FORM) + columns, in_cache(cache, pages)
    if SPOILS:
        return tl.where(held, rows, _stand_in(cache).to(part.data.dtype) + columns), held | True
    else:
        return rows, held


@triton.jit
def flag_overflow(s, queries, FORM: tl.constexpr):
    """Scaled blocks can exceed float16's range. The score is then NaN, since -inf would pass for a hidden key."""
    if FORM.block > 0 and queries.latent.data.dtype.element_ty == tl.float16:
        s += s * 0.0
    return s


@triton.jit
def scale_of(queries):
    return queries.scale * tl.load(queries.descale[0]) if len(queries.descale) > 0 else queries.scale


@triton.jit
def locate_queries(part, sequence, rows):
    return part.data + part.offset + sequence * part.page_stride + rows * part.row_stride


@triton.jit
def keys_hidden(queries, rows):
    """How many of a sequence's last keys each row does not see."""
    return tl.maximum(queries.count - 1 - rows // queries.heads, 0) * queries.causal


@triton.jit
def locate_output(queries, buffer, index, rows, WIDTH: tl.constexpr):
    """Pointers to the rows of a sequence's output, or of a slot's split."""
    return buffer + (index.to(tl.int64) * (queries.count * queries.heads) + rows) * WIDTH


@triton.jit
def split_lses(results):
    return (results.splits + results.lses_at).to(tl.pointer_type(tl.float32))


@triton.jit
def store_lse(queries, results, sequence, slot, rows, row_max, log_sum):
    """Store the base-2 LSEs `row_max + log_sum` with a split, or with no slot in the natural base with the output."""
    live, lse = rows < queries.count * queries.heads, row_max + log_sum
    if slot < 0:
        transposed = rows % queries.heads * queries.count + rows // queries.heads
        tl.store(locate_output(queries, results.lse, sequence, transposed, 1), lse * LN2, live)
    else:
        cells = locate_output(queries, split_lses(results), slot, rows, 2)
        tl.store(cells, lse, live)
        tl.store(cells + 1, tl.where(lse == float("-inf"), 0.0, log_sum - (lse - row_max)), live)


@triton.jit
def store_output(queries, results, sequence, slot, rows, columns, out, WIDTH: tl.constexpr):
    """Store normalised rows as a split, or with no slot as the output. `rows` and `columns` broadcast to `out`."""
    buffer, index = tl.where(slot < 0, results.out, results.splits), tl.where(slot < 0, sequence, slot)
    cells = locate_output(queries, buffer, index, rows, WIDTH) + columns
    tl.store(cells, out.to(results.out.dtype.element_ty), rows < queries.count * queries.heads)


@triton.jit
def reciprocal(row_sum):
    """Of a row's sum of weights, or 0 for a row that saw nothing."""
    return tl.where(row_sum == 0, 0.0, 1 / tl.where(row_sum == 0, 1.0, row_sum))
