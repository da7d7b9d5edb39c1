"""Rings of shared-memory tiles, which one warp fills by TMA and warpgroups read.

Both sides count the tiles that pass through a ring from 0, for the life of the program. Tile `n` lives in slot
`n % stages`, and `n // stages` gives the phase of that slot's barriers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, fence_async_shared, mbarrier, reinterpret, warpgroup_mma


class Ring(NamedTuple):
    """A slot's `full` barrier flips when its data has landed, and `empty` when every reader has released it."""

    full: Any
    empty: Any


@gluon.constexpr_function
def accumulator_layout(columns, bits=16):
    """How one warpgroup holds the 64 rows of a `wgmma` result, from operands of so many bits."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def operand_layout(columns):
    """How it holds the left operand of a product with that many columns."""
    return gl.DotOperandLayout(0, accumulator_layout(columns), 2)


@gluon.constexpr_function
def row_layout(columns, warps, bits=16):
    """Each thread has 16 bytes of a row, and a warp whole lines."""
    each = 128 // bits
    along = min(8, columns // each)
    return gl.BlockedLayout([1, each], [32 // along, along], [warps, 1], [1, 0])


@gluon.constexpr_function
def _tile_layout(columns, dtype):
    return gl.NVMMASharedLayout(min(128, columns * dtype.primitive_bitwidth // 8), dtype.primitive_bitwidth, rank=2)


@gluon.jit
def allocate_tiles(dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Tiles swizzled as `wgmma` and the descriptors of `Tiles` expect."""
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, COLUMNS], _tile_layout(COLUMNS, dtype))


@gluon.jit
def in_strips(tile, ROWS: gl.constexpr):
    """A tile as strips that a variable can index. Rows of over 128 bytes would not lie in one piece."""
    COLUMNS: gl.constexpr = tile.shape[1]
    gl.static_assert(COLUMNS * tile.dtype.primitive_bitwidth <= 1024)
    return reinterpret(tile, tile.dtype, [tile.shape[0] // ROWS, ROWS, COLUMNS], _tile_layout(COLUMNS, tile.dtype))


@gluon.jit
def as_e4m3(tile):
    """A tile that holds two bytes to an element, value by value."""
    COLUMNS: gl.constexpr = 2 * tile.shape[1]
    return reinterpret(tile, gl.float8e4nv, [tile.shape[0], COLUMNS], _tile_layout(COLUMNS, gl.float8e4nv))


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    """Barriers that flip after so many arrivals. A whole partition counts as one."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def allocate_ring(STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr):
    return Ring(allocate_barriers(STAGES, WRITERS), allocate_barriers(STAGES, READERS))


@gluon.jit
def keep_barriers(shared, DEPTH: gl.constexpr = 0):
    """Every kernel ends with this, on nested tuples that hold all its barriers.

    Triton would give a barrier's bytes to something else after its last use. PTX leaves that undefined, and it shows
    when the GPU turns to another process: what was stored there is lost, and the kernel may hang.
    """
    if isinstance(shared, gl.tuple):
        for i in gl.static_range(gl.constexpr(len(shared))):
            keep_barriers(shared[i], DEPTH + 1)  # or Triton would take a tuple of one for its member
    elif shared.dtype == gl.int64:
        shared._keep_alive()


@gluon.jit
def slot(slots, n):
    """The member of `slots` that serves tile `n`."""
    return slots.index((gl.to_tensor(n).to(gl.uint32) % slots.shape[0]).to(gl.int32))


@gluon.jit
def opaque_zero(n):
    """0, for a count below 2^30. Indexed by a constant, a tile's `wgmma` descriptors leave the loop, and spill."""
    return n >> 30


@gluon.jit
def opaque(x):
    """A copy of values of 32 or 16 bits, which the compiler can neither see through nor move."""
    REGISTERS: gl.constexpr = "=f,f" if x.dtype == gl.float32 else "=r,r"
    return gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", REGISTERS, [x], x.dtype, False, 32 // x.dtype.primitive_bitwidth
    )


@gluon.jit
def any_reaches(words, limit):
    """Whether any of a warp's unsigned words, two to a thread, reaches the limit. The warps of a group may differ,
    so a branch on it must hold no barrier and no product.

    Triton's only way from a tensor to a scalar is a reduction over the whole group. So the flag passes through a scope
    that the first piece of assembly opens.
    """
    OPEN: gl.constexpr = "{ .reg .pred found; .reg .b32 t; max.u32 t, $2, $3; setp.ge.u32 found, t, $4;"
    CLOSE: gl.constexpr = "vote.sync.any.pred found, found, -1; selp.b32 $0, 1, 0, found; }"
    gl.static_assert(words.numel == 64 * gl.num_warps())
    gl.inline_asm_elementwise(OPEN, "=r,=r,r,r,r,r", [words, limit], gl.int32, False, 2)
    return gl.inline_asm_elementwise(CLOSE, "=r,~{memory}", [], gl.int32, False, 1) != 0


@gluon.jit
def _phase(slots, n):
    return (gl.to_tensor(n).to(gl.uint32) // slots.shape[0] & 1).to(gl.int32)


@gluon.jit
def wait_for(barriers, n):
    """Wait until the barrier of tile `n` has flipped for that tile."""
    mbarrier.wait(slot(barriers, n), _phase(barriers, n))


@gluon.jit
def wait_for_tile(ring, n, F: gl.constexpr):
    """Until `wgmma` may read it."""
    wait_for(ring.full, n)
    if F.gathered:
        fence_async_shared()


@gluon.jit
def wait_until_free(ring, n):
    mbarrier.wait(slot(ring.empty, n), _phase(ring.empty, n) ^ 1)


@gluon.jit
def claim(ring, n, BYTES: gl.constexpr):
    """Wait until tile `n`'s slot is free. Returns the barrier on which that many bytes must now arrive."""
    wait_until_free(ring, n)
    full = slot(ring.full, n)
    mbarrier.expect(full, BYTES)
    return full


@gluon.jit
def release(ring, n):
    mbarrier.arrive(slot(ring.empty, n))


@gluon.jit
def allocate_words(dtype: gl.constexpr, COUNT: gl.constexpr, SIZE: gl.constexpr):
    """Vectors, not swizzled."""
    return gl.allocate_shared_memory(dtype, [COUNT, SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def write_words(words, values):
    """Store a tuple of int32 scalars, and zeros after them."""
    places = gl.arange(0, words.shape[0], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    vector = gl.zeros_like(places)
    for i in gl.static_range(gl.constexpr(len(values))):
        vector = gl.where(places == i, values[i], vector)
    words.store(vector)


@gluon.jit
def post(ring, words, n, values):
    """Send scalars as tile `n` of a ring of words."""
    wait_until_free(ring, n)
    write_words(slot(words, n), values)
    barrier()
    mbarrier.arrive(slot(ring.full, n))


@gluon.jit
def read_words(words):
    """A tuple of scalars. Every thread loads them all, so that picking them out costs nothing."""
    SIZE: gl.constexpr = words.shape[0]
    WHOLE: gl.constexpr = gl.BlockedLayout([SIZE], [32], [gl.num_warps()], [0])
    vector, places = words.load(WHOLE), gl.arange(0, SIZE, WHOLE)
    values = ()  # type: tuple[Any, ...]
    for i in gl.static_range(SIZE):
        values += (gl.sum(gl.where(places == i, vector, 0), 0),)
    return values


@gluon.jit
def publish(tile, value):
    """Write `value` to a shared tile, where `wgmma` and TMA may then read it."""
    tile.store(value.to(tile.dtype))
    fence_async_shared()
    barrier()


@gluon.jit
def start_product(a, b):
    """Start a `wgmma` that adds to nothing."""
    COLUMNS: gl.constexpr = b.shape[1]
    blank = gl.zeros([64, COLUMNS], gl.float32, accumulator_layout(COLUMNS, b.dtype.primitive_bitwidth))
    return warpgroup_mma(a, b, blank, use_acc=False, is_async=True)


@gluon.jit
def round_in_pairs(p, dtype: gl.constexpr):
    """Round weights into pairs, a pair to an int32. Carried round a loop, 16-bit values are split and joined again."""
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32"
    return gl.inline_asm_elementwise(ROUND + " $0, $3, $2;", "=r,=r,f,f", [p], gl.int32, True, 2)


@gluon.jit
def as_operand(pairs, tile):
    """The left operand of a product with that `tile`."""
    p = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [pairs], tile.dtype, True, 2)
    return gl.convert_layout(p, operand_layout(tile.shape[1]))


@gluon.jit
def times_pairs(x, pairs, dtype: gl.constexpr):
    """`x` times the rounded weights, which are widened only as they are used."""
    HALVES: gl.constexpr = "mov.b32 {l, h}, $4; cvt.f32.f16 a, l; cvt.f32.f16 b, h;"
    WIDEN: gl.constexpr = "shl.b32 a, $4, 16; and.b32 b, $4, 0xffff0000;" if dtype == gl.bfloat16 else HALVES
    CODE: gl.constexpr = "{ .reg .b16 l, h; .reg .b32 a, b; " + WIDEN + " mul.f32 $0, $2, a; mul.f32 $1, $3, b; }"
    return gl.inline_asm_elementwise(CODE, "=f,=f,f,f,r,r", [x, pairs], gl.float32, True, 2)


@gluon.jit
def finish_first(value, barriers, n):
    """Keep the work on `value` ahead of the next wait for a `wgmma`, so that the two overlap.

    ptxas hoists such a wait as far as it can, but not across a branch. A wait on a barrier is a loop, and costs next
    to nothing on one that has flipped already: tile `n`'s must have.
    """
    value = opaque(value)
    wait_for(barriers, n)
    return value
