"""The Hopper forward."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.dense.kernels.bounded import Bounded, load_rows, send_rows
from headway.dense.kernels.items import allocate_items, post_item, receive_item
from headway.dense.kernels.masking import crosses_band, hide_by_bits, hide_outside_ranges, plan_walk, slot_of, tile_at
from headway.dense.kernels.parts import between, first_part_row, share, store_part
from headway.dense.kernels.rows import clear_rows, finish_rows, scores
from headway.dense.kernels.terms import Place, drop, modify
from headway.dense.kernels.tiles import flat_row, key_span, locate, mask_keys
from headway.device.hopper import (
    barrier,
    fence_async_shared,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from headway.device.pipeline import (
    accumulator_layout,
    allocate_ring,
    allocate_tiles,
    allocate_words,
    claim,
    finish_first,
    opaque_zero,
    operand_layout,
    post,
    release,
    slot,
    wait_for,
)
from headway.device.softmax import decay, level_of_top, softmax_step, weights

# An anchored weight above this may overflow a row's sum, or its product with V.
_TOO_LARGE = gl.constexpr(2.0**80)


class Pipeline(NamedTuple):
    groups: int
    stages: int
    anchored: bool
    hold_q: bool  # in registers, which spares shared memory's bandwidth


class Shared(NamedTuple):
    """Shared memory. `q` and `out` have a part for each group. `overflowed` has two, for the slots of `items`."""

    items: Any
    q: Any
    k: Any
    v: Any
    out: Any
    overflowed: Any
    item_ring: Any
    q_ring: Any
    k_ring: Any
    v_ring: Any


class Item(NamedTuple):
    """The loader's message to the groups. It will send a key tile for each step from `start` to `end`."""

    work: Any
    mode: Any
    start: Any
    end: Any
    flat_row: Any


class Rows(NamedTuple):
    """A group's 64 rows, from `first`."""

    work: Any
    first: Any
    walk: Any
    terms: Any


class Sums(NamedTuple):
    """Rows that have seen all their keys. The LSE comes from `top` and `total`, and the output is `acc / divisor`."""

    acc: Any
    top: Any
    total: Any
    divisor: Any
    overflowed: Any


# A message of zeros stops the groups.
_STOP, _ANCHORED, _EXACT = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


@gluon.jit
def _receive_item(shared, n):
    work, extras = receive_item(shared.item_ring, shared.items, n)
    return Item(work, extras[0], extras[1], extras[2], extras[3])


@gluon.jit
def _must_repeat(shared, n, mode):
    """Wait until anchored item `n` is finished. True if it has overflowed."""
    SPREAD: gl.constexpr = gl.BlockedLayout([2], [32], [gl.num_warps()], [0])
    flags = gl.zeros([64], gl.int32, SPREAD)
    if (mode == _ANCHORED) & (n >= 0):
        wait_for(shared.item_ring.empty, n)
        for group in gl.static_range(gl.constexpr(shared.q.shape[0])):
            flags |= shared.overflowed.index(2 * group + (n & 1)).load(SPREAD)
    return gl.max(flags, 0) != 0


@gluon.jit
def _wrap(shared, tiles):
    """A smaller count with the same slot and phase, so that no length of run overflows it."""
    return tiles % (2 * shared.k.shape[0])


@gluon.jit
def _send_item(Q, K, V, shared, batch, order, work, mode, n, tiles, F: gl.constexpr):
    """Send `work` as item `n`, after so many key `tiles`. Returns their new count."""
    GROUPS: gl.constexpr = shared.q.shape[0]
    KEYS: gl.constexpr = shared.k.shape[1]
    walk = plan_walk(key_span(work, work.first, 64 * GROUPS, KEYS), work, work.head, work.first, batch.terms, KEYS, F)
    span, kv_head = share(walk, work, order, F).steps, work.head // batch.group
    origin = first_part_row(batch, work, order, False) if F.split else flat_row(batch, work, work.head, 0)
    post_item(shared.item_ring, shared.items, n, work, (mode, span.start, span.end, origin))
    arrived = claim(shared.q_ring, n, GROUPS * Q.descriptor.block_type.nbytes)
    for group in gl.static_range(GROUPS):
        load_rows(Q, work, work.q, work.head, work.first + 64 * group, 0, arrived, shared.q.index(group))
    for place in range(span.start * KEYS, span.end * KEYS, KEYS):
        key = tile_at(walk, place // KEYS, KEYS, F) * KEYS if F.listed else place
        arrived = claim(shared.k_ring, tiles, K.descriptor.block_type.nbytes)
        load_rows(K, work, work.kv, kv_head, key, 0, arrived, slot(shared.k, tiles))
        arrived = claim(shared.v_ring, tiles, V.descriptor.block_type.nbytes)
        load_rows(V, work, work.kv, kv_head, key, 0, arrived, slot(shared.v, tiles))
        tiles += 1
    return _wrap(shared, tiles)


@gluon.jit
def _load(Q, K, V, TAKEN, shared, batch, order, contested, P: gl.constexpr, F: gl.constexpr):
    """Programs take items in turn, or if they are `contested`, as each comes free: `TAKEN` counts those."""
    count, mode = order.lanes * order.tiles, gl.to_tensor(_ANCHORED if P.anchored else _EXACT)
    if F.split:
        count *= order.split.count
    item, before, queued, n, tiles = gl.program_id(0), -1, -1, 0, 0
    while item < count:
        work = locate(item, order, batch, 64 * P.groups, False, F)
        tiles = _send_item(Q, K, V, shared, batch, order, work, mode, n, tiles, F)
        # Each item is checked while the next one runs, so a repeat takes in both.
        if _must_repeat(shared, n - 1, mode):
            mode, item, queued = gl.to_tensor(_EXACT), before, item
        else:
            before = item
            if queued >= 0:
                item, queued = queued, -1
            elif contested != 0:
                item = gl.num_programs(0) + gl.atomic_add(TAKEN, 1, sem="relaxed")
            else:
                item += gl.num_programs(0)
            if item >= count:
                if _must_repeat(shared, n, mode):
                    mode, item, queued = gl.to_tensor(_EXACT), before, item
        n += 1
    post(shared.item_ring, shared.items, n, (0,))


@gluon.jit
def _skip(shared, first, last):
    """Pass over tiles of the rings that only other groups need."""
    for n in range(first, last):
        wait_for(shared.k_ring.full, n)
        release(shared.k_ring, n)
        wait_for(shared.v_ring.full, n)
        release(shared.v_ring, n)


@gluon.jit
def _start_scores(q, shared, n):
    """`q` is the group's rows, or their index in shared memory if they are too wide for registers."""
    KEYS: gl.constexpr = shared.k.shape[1]
    if len(q.shape) == 0:
        q = shared.q.index(q + opaque_zero(n))
    wait_for(shared.k_ring.full, n)
    blank = gl.zeros([64, KEYS], gl.float32, accumulator_layout(KEYS))
    return warpgroup_mma(q, slot(shared.k, n).permute((1, 0)), blank, use_acc=False, is_async=True)


@gluon.jit
def _indices(s, own):
    rows = own.first + gl.arange(0, 64, gl.SliceLayout(1, s.type.layout))
    return rows, gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))


@gluon.jit
def _mask(s, own, tile, at, F: gl.constexpr):
    rows, columns = _indices(s, own)
    return hide_outside_ranges(mask_keys(s, rows, tile * s.shape[1], columns, own.work, F), at, own.terms, F)


@gluon.jit
def _finish_scores(s, own, step, MASKED: gl.constexpr, MAYBE_FULL: gl.constexpr, F: gl.constexpr):
    """Apply the options and any masks to a step's scores. Also gives their place."""
    KEYS: gl.constexpr = s.shape[1]
    tile = tile_at(own.walk, step, KEYS, F)
    rows, columns = _indices(s, own)
    at = Place(own.work, own.work.head, rows[:, None], tile * KEYS, columns[None, :])
    s, _ = modify(s, at, own.terms, MASKED, F)
    if MASKED:
        if MAYBE_FULL or F.listed:
            if crosses_band(own.walk, tile, F):
                s = _mask(s, own, tile, at, F)
        else:
            s = _mask(s, own, tile, at, F)
        s = hide_by_bits(s, at, own.terms, slot_of(own.walk, tile, KEYS, F), KEYS, F)
    return s, at


@gluon.jit
def _partial_sums(p):
    """Eight for each row, each within one thread. Threads join them only once, at the end."""
    return gl.convert_layout(gl.sum(p.reshape(64, p.shape[1] // 8, 8), 1), accumulator_layout(8), assert_trivial=True)


@gluon.jit
def _scale_rows(tile, factors):
    return tile * gl.convert_layout(factors, gl.SliceLayout(1, tile.type.layout))[:, None]


@gluon.jit
def _pack(p, shared):
    """Round weights into pairs, a pair to an int32. Carried round a loop, 16-bit values are split and joined again."""
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32" if shared.v.dtype == gl.bfloat16 else "cvt.rn.f16x2.f32"
    return gl.inline_asm_elementwise(ROUND + " $0, $3, $2;", "=r,=r,f,f", [p], gl.int32, True, 2)


@gluon.jit
def _as_operand(pairs, shared):
    p = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], shared.v.dtype, True, 2)
    return gl.convert_layout(p, operand_layout(shared.v.shape[2]))


@gluon.jit
def _visit(state, fixed, start, end, MASKED: gl.constexpr, ANCHORED: gl.constexpr, F: gl.constexpr):
    """Each step finds the weights of one tile while the tensor cores multiply those of the one before by V."""
    acc, pairs, top, total, peak = state
    q, shared, rows, origin, scale = fixed
    for n in range(origin + start, origin + end):
        previous = _as_operand(pairs, shared)
        s_pending = _start_scores(q, shared, n)
        wait_for(shared.v_ring.full, n - 1)
        acc_pending = warpgroup_mma(previous, slot(shared.v, n - 1), acc, is_async=True)
        s = scores(warpgroup_mma_wait(1, deps=[s_pending]), scale, F)
        release(shared.k_ring, n)
        s, at = _finish_scores(s, rows, n - origin, MASKED, False, F)
        if ANCHORED:
            p = weights(s, level_of_top(top, scale, F.scaled)[:, None], scale, F.scaled)
        else:
            p, top, shrink = softmax_step(s, top, scale, F.scaled, MASKED or F.bias)
            total = _scale_rows(total, shrink)
        sums = _partial_sums(p)
        if ANCHORED:  # a weight that dominates its row is all of its partial sum, and far cheaper to find there
            peak = gl.maximum(peak, sums.to(gl.int32, bitcast=True))
        total = finish_first(total + sums, shared.v_ring.full, n - 1)
        acc, previous = warpgroup_mma_wait(0, deps=[acc_pending, previous])
        release(shared.v_ring, n - 1)
        pairs = _pack(drop(p, at, rows.terms, F), shared)
        if not ANCHORED:
            acc = _scale_rows(acc, shrink)
    return acc, pairs, top, total, peak


@gluon.jit
def _attend(shared, item, n, rows, origin, scale, ME: gl.constexpr, P: gl.constexpr, F: gl.constexpr):
    """The sums of 64 rows, whose step `t` is tile `origin + t` in the rings."""
    KEYS: gl.constexpr = shared.k.shape[1]
    V_WIDTH: gl.constexpr = shared.v.shape[2]
    span = rows.walk.steps
    acc = gl.zeros([64, V_WIDTH], gl.float32, accumulator_layout(V_WIDTH))
    top = gl.full([64], float("-inf"), gl.float32, gl.SliceLayout(1, accumulator_layout(KEYS)))
    total = gl.zeros([64, 8], gl.float32, accumulator_layout(8))
    peak, anchor = gl.zeros([64, 8], gl.int32, accumulator_layout(8)), top
    wait_for(shared.q_ring.full, n)
    if span.start < span.end:
        q = shared.q.index(ME).load(operand_layout(KEYS)) if P.hold_q else gl.to_tensor(ME)
        s = scores(warpgroup_mma_wait(0, deps=[_start_scores(q, shared, origin + span.start)]), scale, F)
        release(shared.k_ring, origin + span.start)
        if P.hold_q:
            release(shared.q_ring, n)
        s, at = _finish_scores(s, rows, span.start, True, True, F)
        p, top, _ = softmax_step(s, top, scale, F.scaled, True)
        state = (acc, _pack(drop(p, at, rows.terms, F), shared), top, _partial_sums(p), peak)
        fixed = (q, shared, rows, origin, scale)
        tile = span.start + 1
        if F.ranges or (
            F.left and not F.listed
        ):  # through the first full tile, so that every row has a top to anchor to
            first_full = gl.minimum(span.full_start + 1, span.end)
            state = _visit(state, fixed, tile, first_full, True, False, F)
            tile = first_full
        full_end = gl.maximum(span.full_end, tile)
        if P.anchored:  # the loop for masked tiles has the running maximum, and serves full ones as well
            full_end = gl.where(item.mode == _EXACT, tile, full_end)
        if not F.listed:
            state = _visit(state, fixed, tile, full_end, False, P.anchored, F)
        anchor = state[2]
        acc, pairs, top, total, peak = _visit(state, fixed, full_end, span.end, True, False, F)
        if not P.hold_q:
            release(shared.q_ring, n)
        last = origin + span.end - 1
        wait_for(shared.v_ring.full, last)
        acc = warpgroup_mma(_as_operand(pairs, shared), slot(shared.v, last), acc)
        release(shared.v_ring, last)
    else:
        release(shared.q_ring, n)
    total = gl.convert_layout(gl.sum(total, 1), top.type.layout)
    peak = gl.convert_layout(gl.max(peak, 1), top.type.layout).to(gl.float32, bitcast=True)
    divisor = total
    if P.anchored:  # a dominant weight is not 1, so the output divides by it as it was rounded
        divisor += (peak.to(shared.v.dtype).to(gl.float32) - peak) * decay(anchor, top, scale, F.scaled)
    return Sums(acc, top, total, divisor, peak > _TOO_LARGE)


@gluon.jit
def _store(OUT, staging, acc, factor, work, first_row):
    """Store 64 rows through `staging`, half their columns at a time if it is too narrow for all."""
    factor = gl.convert_layout(factor, gl.SliceLayout(1, acc.type.layout))
    if first_row + 64 > work.q.length:
        acc = clear_rows(acc, factor != 0)
    out = (acc * factor[:, None]).to(staging.dtype)
    if staging.shape[1] == out.shape[1]:
        parts = (out,)
    else:
        parts = gl.split(out.reshape(64, 2, staging.shape[1]).permute(0, 2, 1))
    for i in gl.static_range(gl.constexpr(len(parts))):
        tma_store_wait(0)
        barrier()
        send_rows(OUT, work, work.q, first_row, i * staging.shape[1], staging, parts[i])


@gluon.jit
def _store_part(PARTS, acc, factor, item, first_row):
    factor = gl.convert_layout(factor, gl.SliceLayout(1, acc.type.layout))
    rows = first_row + gl.arange(0, 64, gl.SliceLayout(1, acc.type.layout))
    columns = gl.arange(0, acc.shape[1], gl.SliceLayout(0, acc.type.layout))
    out = clear_rows(acc * factor[:, None], rows < item.work.q.length)
    store_part(PARTS, item.flat_row + rows, columns, out, rows < item.work.q.size, acc.shape[1])


@gluon.jit
def _group(OUT, LSE, shared, scale, terms, ME: gl.constexpr, P: gl.constexpr, F: gl.constexpr):
    KEYS: gl.constexpr = shared.k.shape[1]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(KEYS))
    n, tiles = 0, 0
    item = _receive_item(shared, n)
    while item.mode != _STOP:
        work, first_row = item.work, item.work.first + 64 * ME
        walk = plan_walk(key_span(work, first_row, 64, KEYS), work, work.head, first_row, terms, KEYS, F)
        if F.split:
            walk = between(walk, item.start, item.end)
        span, origin = walk.steps, tiles - item.start
        if F.left:
            _skip(shared, tiles, gl.where(span.start < span.end, origin + span.start, tiles))
        sums = _attend(shared, item, n, Rows(work, first_row, walk, terms), origin, scale, ME, P, F)
        _skip(shared, gl.where(span.start < span.end, origin + span.end, tiles), origin + item.end)
        tiles = _wrap(shared, origin + item.end)
        if P.anchored:
            shared.overflowed.index(2 * ME + (n & 1)).store(sums.overflowed.to(gl.int32))
            barrier()
            if item.mode == _EXACT:  # a first result must have landed before a second is sent
                gl.inline_asm_elementwise("cp.async.bulk.wait_group 0;", "=r", [], gl.int32, False, 1)
        release(shared.item_ring, n)

        rows = first_row + gl.arange(0, 64, BY_ROW)
        factor, lse = finish_rows(sums.top, sums.total, sums.divisor, rows < work.q.length, scale, work.head, terms, F)
        if F.split:
            _store_part(OUT, sums.acc, factor, item, first_row)
        else:
            _store(OUT, shared.out.index(ME), sums.acc, factor, work, first_row)
        gl.store(LSE + item.flat_row + rows, lse, rows < work.q.size)
        n += 1
        item = _receive_item(shared, n)
    tma_store_wait(0)


@gluon.jit
def hopper_forward(Q, K, V, OUT, steps, LSE, TAKEN, contested, batch, order, scale, P: gl.constexpr, F: gl.constexpr):
    """A persistent program. A loader finds each item, 64 rows for each warpgroup, and sends them its Q, K and V.

    The loader runs ahead by the depth of the rings, so the next item's Q and K arrive during this one's epilogue.

    An `anchored` row keeps the maximum of its first tile as its top through all its unmasked tiles, which then need
    no maximum and no rescaling. That is exact while the weights stay in range, and bf16 has the range of float32.
    If a row leaves it, the loader goes back to that item, and from there on asks for the running maximum.
    """
    shared = Shared(
        allocate_items(2, batch.terms),
        allocate_tiles(Q.dtype, P.groups, 64, Q.block_shape[3]),
        allocate_tiles(K.dtype, P.stages, K.block_shape[2], K.block_shape[3]),
        allocate_tiles(V.dtype, P.stages, V.block_shape[2], V.block_shape[3]),
        allocate_tiles(OUT.dtype, P.groups, 64, OUT.block_shape[3]),
        allocate_words(gl.int32, 2 * P.groups, 64),
        allocate_ring(2, 1, P.groups),
        allocate_ring(1, 1, P.groups),
        allocate_ring(P.stages, 1, P.groups),
        allocate_ring(P.stages, 1, P.groups),
    )
    fence_async_shared()
    q, k, v = Bounded(Q, steps[0]), Bounded(K, steps[1]), Bounded(V, steps[2])
    out = order.split.first if F.split else Bounded(OUT, steps[3])
    # The loader comes first, since only that partition reads the kernel's many arguments without holding them.
    if P.groups == 2:
        gl.warp_specialize(
            [
                (_load, (q, k, v, TAKEN, shared, batch, order, contested, P, F)),
                (_group, (out, LSE, shared, scale, batch.terms, gl.constexpr(0), P, F)),
                (_group, (out, LSE, shared, scale, batch.terms, gl.constexpr(1), P, F)),
            ],
            [4, 4],
            [232, 232],
        )
    else:
        gl.warp_specialize(
            [
                (_load, (q, k, v, TAKEN, shared, batch, order, contested, P, F)),
                (_group, (out, LSE, shared, scale, batch.terms, gl.constexpr(0), P, F)),
                (_group, (out, LSE, shared, scale, batch.terms, gl.constexpr(1), P, F)),
                (_group, (out, LSE, shared, scale, batch.terms, gl.constexpr(2), P, F)),
            ],
            [4, 4, 4],
            [160, 160, 160],
        )
