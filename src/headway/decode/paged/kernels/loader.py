"""The loader of the paged Hopper kernel: it takes pieces from the queues, and fetches their rows and pages.

A tile of keys comes by TMA, in *boxes* of as many keys as always lie on one page, or where those would be small is
gathered by `cp.async`. Keys that no row of the item sees arrive as zeros, and are never read. A KV head's rows of q do
not lie evenly, and so are always gathered.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import arrive_after_copies
from headway.blocks.pipeline import claim, in_strips, opaque, opaque_zero, post, slot, wait_until_free
from headway.blocks.split_kv import in_cache, page_entries
from headway.blocks.tiles import Extent, Work, clamp
from headway.blocks.tma import load_between, place_between
from headway.decode.paged.kernels.convert import CYCLE
from headway.decode.paged.kernels.gather import are_missing, copy_rows, gather, look_up, rows_of
from headway.decode.paged.kernels.pieces import QUEUED, TAKEN, read_piece
from headway.decode.paged.kernels.schedule import read, span_of
from headway.decode.paged.kernels.tiles import locate_rows
from headway.dense.hopper.work_tiles import post_work_tile


class Sources(NamedTuple):
    """What the loader reads, the `tiles` of K and V that it fills, and the ring of its `verdicts`.

    A verdict tells the groups whether a work tile lacked any key, and gives them the bits of V's descale.
    """

    q: Any
    k: Any
    v: Any
    batch: Any
    queues: Any
    scoring: Any
    tiles: Any
    verdicts: Any
    verdict_ring: Any


@gluon.jit
def _take(sources, queue):
    """A work tile is a piece's place among both queues, with a KV head. With the queue empty, it is past them all."""
    words, room, kv_heads = sources.queues.words, sources.queues.room, sources.batch.kv_heads
    turn = gl.atomic_add(words + TAKEN + queue, 1, sem="relaxed")
    return gl.where(
        turn < gl.load(words + QUEUED + queue) * kv_heads, queue * room * kv_heads + turn, 2 * room * kv_heads
    )


@gluon.jit
def next_piece(sources, work_tile):
    """From the queue of that work tile, or else from the other."""
    size = sources.queues.room * sources.batch.kv_heads
    queue = (work_tile >= size).to(gl.int32)
    work_tile = _take(sources, queue)
    if work_tile == 2 * size:
        work_tile = _take(sources, 1 - queue)
    return work_tile


@gluon.jit
def _send_queries(Q, shared, work, n, FORM: gl.constexpr, F: gl.constexpr):
    ROWS: gl.constexpr = 16 * gl.num_warps()  # at a time, as the registers allow
    wait_until_free(shared.q_ring, n)
    for strip in range(gl.minimum(gl.cdiv(work.q.length * F.group - work.first, 64), shared.q[0].shape[0])):
        for first in gl.static_range(0, 64, ROWS):
            # Opaque, or the compiler would find every address ahead of the loops, and spill them.
            rows = (opaque(work.first + 64 * strip + first) + rows_of(ROWS, shared.q[0])).to(gl.uint32)
            queries = (rows // F.group).to(gl.int32)
            lines = locate_rows(Q, work.entry, work.q.start + queries, work.head + (rows % F.group).to(gl.int32))
            copy_rows((shared.q[0].index(strip).slice(first, ROWS),), lines, queries < work.q.length, FORM.q.dim)
    arrive_after_copies(slot(shared.q_ring.full, n))


@gluon.jit
def _lanes():
    """Every warp has them all, so that picking one's value needs no barrier."""
    return gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def _look_up(batch, span, first_key, BOX: gl.constexpr, FORM: gl.constexpr):
    """The pages of 32 boxes, one to a lane."""
    keys = first_key + _lanes() * BOX
    if FORM.page_size > 0:
        line = batch.block_table.data + span.sequence.to(gl.int64) * batch.block_table.sequence_stride
        seen = (keys < span.end) & (keys + BOX > span.start)
        return gl.load(page_entries(line, batch.block_table.item_stride, keys, FORM.page_size), seen, 0)
    else:
        return _lanes() * 0 + span.sequence


@gluon.jit
def _boxes(sources, span, kv_head, first_key, pages, BOX: gl.constexpr, FORM: gl.constexpr):
    """Those boxes' places in K and in V, and which are missing from the cache."""
    keys, present = first_key + _lanes() * BOX, in_cache(sources.batch, pages)
    start, end = clamp(span.start - keys, 0, BOX), clamp(span.end - keys, 0, BOX)
    rows = (keys.to(gl.uint32) % FORM.page_size).to(gl.int32) if FORM.page_size > 0 else keys
    read = present & (start < end)
    box = gl.where(read, pages, 0).to(gl.int32), kv_head, gl.where(read, rows, 0), start * read, end * read
    return place_between(sources.k.steps, box), place_between(sources.v.steps, box), ~present & (start < end)


@gluon.jit
def _pick(places, box):
    own = _lanes() == box
    return gl.sum(gl.where(own, places[0], 0), 0), gl.sum(gl.where(own, places[1], 0), 0)


@gluon.jit
def _send_tile(tensor, places, first_box, ring, tiles, n, F: gl.constexpr):
    BOX: gl.constexpr = tensor.descriptor.block_shape[2]
    COUNT: gl.constexpr = tiles.shape[1] // BOX
    picked = ()  # type: tuple[Any, ...]
    for i in gl.static_range(COUNT):
        picked += (_pick(places, first_box + i),)
    arrived = claim(ring, n, COUNT * tensor.descriptor.block_type.nbytes)
    for i in gl.static_range(COUNT):
        load_between(tensor, picked[i], arrived, slot(tiles, n).slice(i * BOX, BOX), F.left)


@gluon.jit
def _send_both(sources, places, first_box, n, F: gl.constexpr):
    """A tile each of K and V, in many boxes. If there is one list of `places`, it serves both.

    Unrolled, so many boxes outgrow the uniform registers, and the loader falls behind.
    """
    BOX: gl.constexpr = sources.k.descriptor.block_shape[2]
    COUNT: gl.constexpr = sources.tiles.k.shape[1] // BOX
    tiles, picked = sources.tiles, [_pick(x, first_box) for x in places]
    k_arrived = claim(tiles.k_ring, n, COUNT * sources.k.descriptor.block_type.nbytes)
    v_arrived = claim(tiles.v_ring, n, COUNT * sources.v.descriptor.block_type.nbytes)
    k, v = in_strips(slot(tiles.k, n), BOX), in_strips(slot(tiles.v, n), BOX)
    for i in range(COUNT + opaque_zero(n)):
        later = [_pick(x, first_box + i + 1) for x in places]
        load_between(sources.k, picked[0], k_arrived, k.index(i), F.left)
        load_between(sources.v, picked[-1], v_arrived, v.index(i), F.left)
        picked = later


@gluon.jit
def _send_tiles(sources, shared, work, span, steps, n, tiles, HOW: gl.constexpr, F: gl.constexpr):
    """Work tile `n`'s range of `steps`, of which there is at least one, after so many `tiles`. Gives what is missing.

    Its queries go after the first keys, since the SM's next loads would wait for those copies.
    """
    FORM: gl.constexpr = HOW.form
    KEYS: gl.constexpr = sources.tiles.k.shape[1]
    BOX: gl.constexpr = sources.k.descriptor.block_shape[2]
    AT_ONCE: gl.constexpr = 32 * BOX // KEYS  # the tiles whose boxes fill a warp's lanes
    first, stop = steps
    pages, missing = _look_up(sources.batch, span, first * KEYS, BOX, FORM), _lanes() < 0
    for origin in range(first, stop, AT_ONCE):
        in_k, in_v, absent = _boxes(sources, span, work.head // F.group, origin * KEYS, pages, BOX, FORM)
        pages, missing = _look_up(sources.batch, span, (origin + AT_ONCE) * KEYS, BOX, FORM), missing | absent
        for i in range(gl.minimum(stop - origin, AT_ONCE)):
            if KEYS // BOX > 4:
                _send_both(sources, (in_k,) if HOW.alike else (in_k, in_v), i * (KEYS // BOX), tiles, F)
            else:
                _send_tile(sources.k, in_k, i * (KEYS // BOX), sources.tiles.k_ring, sources.tiles.k, tiles, F)
            if origin + i == first:
                _send_queries(sources.q, shared, work, n, FORM, F)
            if KEYS // BOX <= 4:
                _send_tile(sources.v, in_v, i * (KEYS // BOX), sources.tiles.v_ring, sources.tiles.v, tiles, F)
            tiles += 1
    return missing


@gluon.jit
def _gather_tiles(sources, shared, work, span, steps, n, tiles, FORM: gl.constexpr, F: gl.constexpr):
    """The same by `cp.async`. A load waits for the copies before it, so pages are looked up two tiles ahead."""
    KEYS: gl.constexpr = sources.tiles.k.shape[1]
    K_FORMAT: gl.constexpr = FORM.k
    V_FORMAT: gl.constexpr = FORM.v
    batch, rings, lanes, kv_head = sources.batch, sources.tiles, rows_of(KEYS, sources.tiles.k), work.head // F.group
    end = gl.minimum(steps[1] * KEYS, span.end)
    pages = look_up(batch, span, steps[0] * KEYS + lanes, end, FORM, F)
    later, missing = look_up(batch, span, (steps[0] + 1) * KEYS + lanes, end, FORM, F), lanes < 0
    for step in range(steps[0], steps[1]):
        keys = step * KEYS + lanes
        wait_until_free(rings.k_ring, tiles)
        gather(sources.k, batch, kv_head, keys, pages, (slot(rings.k, tiles),), K_FORMAT, FORM)
        arrive_after_copies(slot(rings.k_ring.full, tiles))
        if step == steps[0]:
            _send_queries(sources.q, shared, work, n, FORM, F)
        wait_until_free(rings.v_ring, tiles)
        gather(sources.v, batch, kv_head, keys, pages, (slot(rings.v, tiles),), V_FORMAT, FORM)
        missing |= are_missing(batch, span, keys, end, pages, F)
        pages, later = later, look_up(batch, span, keys + 2 * KEYS, end, FORM, F)
        arrive_after_copies(slot(rings.v_ring.full, tiles))
        tiles += 1
    return missing


@gluon.jit
def _bits(x):
    return x.to(gl.int32, bitcast=True)


@gluon.jit
def send_piece(sources, shared, work_tile, mode, n, tiles, HOW: gl.constexpr, F: gl.constexpr):
    """Send a work tile as number `n`, after so many key `tiles`. Returns their new count."""
    FORM: gl.constexpr = HOW.form
    CUT: gl.constexpr = HOW.cut
    batch = sources.batch
    kv_head, piece = work_tile % batch.kv_heads, read_piece(sources.queues, work_tile // batch.kv_heads, FORM)
    item, span = piece.item, span_of(batch, piece.owner, piece.item, FORM, CUT)
    offset = span.offset.to(gl.int64)
    low, high = (
        clamp(offset - batch.left, -item.room, span.length),
        clamp(offset + batch.right, -item.room, span.length),
    )
    q, kv = Extent(item.token, item.room, span.queries), Extent(0, span.length, span.length)
    shift = clamp(offset, -(2**30), 2**30)
    work = Work(item.entry, kv_head * F.group, item.first_row, q, kv, low, high, span.sequence, shift, 0)
    first, stop = span.origin // CUT.keys + piece.first, span.origin // CUT.keys + piece.stop
    own_slot = gl.where(piece.slot >= 0, piece.slot * batch.kv_heads + kv_head, -1)
    scale, v_descale = sources.scoring.mods.scale, gl.to_tensor(1.0)
    if FORM.q.descale:
        scale *= read(sources.scoring.q_descale, span.sequence, kv_head)
    if FORM.k.descale:
        scale *= read(sources.scoring.k_descale, span.sequence, kv_head)
    if FORM.v.descale:
        v_descale = read(sources.scoring.v_descale, span.sequence, kv_head)
    post_work_tile(shared.work_ring, shared.work_tiles, n, work, (mode, first, stop, own_slot, _bits(scale)))
    if not HOW.boxed:
        missing = _gather_tiles(sources, shared, work, span, (first, stop), n, tiles, FORM, F)
    else:
        missing = _send_tiles(sources, shared, work, span, (first, stop), n, tiles, HOW, F)
    spoilt = gl.sum((missing | span.unsound).to(gl.int32), 0)
    post(sources.verdict_ring, sources.verdicts, n, (spoilt, _bits(v_descale)))
    return (tiles + stop - first) % CYCLE
