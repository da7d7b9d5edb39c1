"""Heads in chunks of columns, for the persistent Hopper kernels.

A tile's sides are powers of two, so a head of 80 would cost what one of 128 does. It is held as 64 columns and then 16
instead, each with its own descriptor, swizzle and product. So a tensor, a ring of tiles, a tile and a sum are all
tuples here, with one member for each chunk. Most heads have a single chunk.
"""

from typing import Any  # noqa: F401

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from headway.blocks.pipeline import accumulator_layout, allocate_tiles, operand_layout, slot, start_product
from headway.blocks.tma import Bounded, load_rows, store_rows


@gluon.constexpr_function
def bytes_of(tensor):
    """Of one tile."""
    return sum(descriptor.block_type.nbytes for descriptor, _ in tensor)


@gluon.constexpr_function
def columns_of(chunks):
    return sum(chunk.shape[-1] for chunk in chunks)


@gluon.constexpr_function
def padded_columns_of(chunks):
    """The power of two that holds them, as in the scratch of splits."""
    return chunks[0].shape[-1] * len(chunks)


@gluon.jit
def in_chunks(FIRST, REST, steps, rest_steps=None):
    """From a kernel's arguments, of which descriptors cannot be nested. `REST` is None if there is one chunk."""
    if REST is None:
        return (Bounded(FIRST, steps),)
    else:
        return Bounded(FIRST, steps), Bounded(REST, steps if rest_steps is None else rest_steps)


@gluon.jit
def allocate_chunks(tensor, COUNT: gl.constexpr):
    ring = ()  # type: tuple[Any, ...]
    for i in gl.static_range(gl.constexpr(len(tensor))):
        each = tensor[i].descriptor
        ring += (allocate_tiles(each.dtype, COUNT, each.block_shape[2], each.block_shape[3]),)
    return ring


@gluon.jit
def tile_in(ring, i):
    tile = ()  # type: tuple[Any, ...]
    for j in gl.static_range(gl.constexpr(len(ring))):
        tile += (ring[j].index(i),)
    return tile


@gluon.jit
def slot_in(ring, n):
    """The slot that serves tile `n`."""
    tile = ()  # type: tuple[Any, ...]
    for j in gl.static_range(gl.constexpr(len(ring))):
        tile += (slot(ring[j], n),)
    return tile


@gluon.jit
def strip_of(tile, FIRST: gl.constexpr):
    """64 of its rows."""
    strip = ()  # type: tuple[Any, ...]
    for i in gl.static_range(gl.constexpr(len(tile))):
        strip += (tile[i].slice(FIRST, 64),)
    return strip


@gluon.jit
def in_registers(tile, OTHERS: gl.constexpr):
    """As the left operand of `start_dots` with so many other rows."""
    held = ()  # type: tuple[Any, ...]
    for i in gl.static_range(gl.constexpr(len(tile))):
        held += (tile[i].load(operand_layout(OTHERS)),)
    return held


@gluon.jit
def load_chunks(tensor, work, extent, head, row, arrived, tile, TANGENTS: gl.constexpr = False):
    """With `TANGENTS`, the second chunk is no more columns, but the tangent of the first."""
    for i in gl.static_range(gl.constexpr(len(tile))):
        load_rows(tensor[i], work, extent, head, row, 0 if TANGENTS else i * tile[0].shape[1], arrived, tile[i])


@gluon.jit
def send_chunks(tensor, work, extent, row, column, staging, values):
    """Start to store 64 rows. `staging` stays busy until `tma_store_wait`."""
    for i in gl.static_range(gl.constexpr(len(values))):
        staging[i].store(values[i].to(staging[i].dtype))
    fence_async_shared()
    barrier()
    for i in gl.static_range(gl.constexpr(len(values))):
        store_rows(tensor[i], work, extent, row, column + i * values[0].shape[1], staging[i])


@gluon.jit
def _zeros(COLUMNS: gl.constexpr):
    return gl.zeros([64, COLUMNS], gl.float32, accumulator_layout(COLUMNS))


@gluon.jit
def zeros_for(chunks):
    """The sums of 64 rows, as wide as a ring's or a tile's."""
    sums = ()  # type: tuple[Any, ...]
    for i in gl.static_range(gl.constexpr(len(chunks))):
        sums += (_zeros(chunks[i].shape[-1]),)
    return sums


@gluon.jit
def side_by_side(sums):
    """Chunks of one width, as one tile."""
    if len(sums) == 1:
        return sums[0]
    else:
        left, right = side_by_side(sums[: len(sums) // 2]), side_by_side(sums[len(sums) // 2 :])
        return gl.join(left, right).permute(0, 2, 1).reshape(64, 2 * left.shape[1])


@gluon.jit
def by_row(values, tile):
    """A value for each of a tile's rows, as a column that broadcasts against it."""
    return gl.convert_layout(values, gl.SliceLayout(1, tile.type.layout))[:, None]


@gluon.jit
def times_rows(sums, factors):
    scaled = ()  # type: tuple[Any, ...]
    for i in gl.static_range(gl.constexpr(len(sums))):
        scaled += (sums[i] * by_row(factors, sums[i]),)
    return scaled


@gluon.jit
def start_dots(a, b):
    """Start `a @ b.T`, as one product for each chunk."""
    pending = start_product(a[0], b[0].permute((1, 0)))
    for i in gl.static_range(1, gl.constexpr(len(b))):
        pending = warpgroup_mma(a[i], b[i].permute((1, 0)), pending, is_async=True)
    return pending


@gluon.jit
def start_adding(sums, weights, tile):
    """Start `sums + weights @ tile`, likewise. The weights are in registers, and must stay there until `finish`."""
    pending = ()  # type: tuple[Any, ...]
    for i in gl.static_range(gl.constexpr(len(tile))):
        left = gl.convert_layout(weights, operand_layout(tile[i].shape[1]), assert_trivial=True)
        pending += (warpgroup_mma(left, tile[i], sums[i], is_async=True),)
    return pending


@gluon.jit
def finish(pending, operands, LEFT: gl.constexpr = 0):
    """Wait for the chunks' products, with so many later ones `LEFT`. `operands` keep their registers till then."""
    done = warpgroup_mma_wait(LEFT, deps=pending + operands)
    return done[: len(pending)] if len(pending + operands) > 1 else (done,)
