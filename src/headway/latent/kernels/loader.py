"""The warps that feed both Hopper kernels: they gather a run's keys into shared memory, as 16-bit values.

TMA cannot gather, nor stop at a sequence's end, so each thread moves 16 bytes at a time. That serves every page size
alike, and hidden keys arrive as zeros. 16-bit caches go by `cp.async`. Quantised ones pass through registers, where
each value is unpacked once for both products.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language.extra.cuda import gdc_launch_dependents

from headway.device.hopper import barrier, mbarrier
from headway.device.pipeline import allocate_ring, allocate_tiles, slot, wait_until_free
from headway.latent.kernels.schedule import ceil_div, find_run, in_cache, length_of, locate, look_up


class KeyTiles(NamedTuple):
    latents: Any
    ropes: Any
    ring: Any


class Cursor(NamedTuple):
    """A tile: its sequence, that sequence's length, and its first key."""

    sequence: Any
    length: Any
    key: Any


@gluon.constexpr_function
def _bits(format):
    return {"plain": 16, "fp8": 8, "mxfp4": 4}[format]


@gluon.constexpr_function
def _row_layout(format, each, warps):
    """A thread holds `each` elements, which come from 16 bytes of the cache, and a warp spans 64 values of a row.

    The stores of eight neighbouring threads then fall in different banks of a swizzled tile.
    """
    across = _bits(format) // 2
    down = min(warps, 64 * across // 32)
    return gl.BlockedLayout([1, each], [32 // across, across], [down, warps // down], [1, 0])


@gluon.constexpr_function
def _unpack_e2m1_asm(dtype):
    """Eight codes in $4, times the scale that fills both halves of $12, into $0 to $3.

    `prmt` looks four nibbles up at once in a table of eight bytes: one table for each byte of the magnitudes.
    """
    name, high, low = ("bf16", "0x3F3F3F00, 0x40404040", "0xC0800000, 0xC0804000")
    if dtype == gl.float16:
        name, high, low = ("f16", "0x3E3C3800, 0x46444240", "0, 0")
    halves = [
        f"prmt.b32 high, {high}, codes; prmt.b32 low, {low}, codes; prmt.b32 signs, shifted, $4, {signs};"
        "lop3.b32 high, high, signs, 0x80808080, 0xF8;"
        f"prmt.b32 pair, low, high, 0x5140; mul.rn.{name}x2 ${first}, pair, $12;"
        f"prmt.b32 pair, low, high, 0x7362; mul.rn.{name}x2 ${first + 1}, pair, $12;"
        for first, signs in ((0, "0x5140"), (2, "0x7362"))
    ]
    start = ".reg .b32 codes, shifted, high, low, signs, pair; and.b32 codes, $4, 0x77777777; shl.b32 shifted, $4, 4;"
    return "{" + start + "shr.b32 codes, codes, 16;".join(halves) + "}"


@gluon.constexpr_function
def key_dtype(format, query_dtype):
    """What both products run in. e4m3 widens to float16 in one instruction for two values, to bfloat16 in four."""
    return gl.float16 if format == "fp8" else query_dtype


@gluon.jit
def allocate_keys(dtype: gl.constexpr, READERS: gl.constexpr, FORM: gl.constexpr):
    """Two stages. Each thread's `cp.async` arrives on its own, and unpacking warps arrive as one."""
    WRITERS: gl.constexpr = 32 * gl.num_warps() if FORM.format == "plain" else 1
    ring = allocate_ring(2, WRITERS, READERS)
    return KeyTiles(allocate_tiles(dtype, 2, 64, 512), allocate_tiles(dtype, 2, 64, 64), ring)


@gluon.jit
def my_run(queries, batch, runs, CUT: gl.constexpr):
    """This program's run and first row. Every warp works them out for itself, with no barrier."""
    row_tiles = gl.cast(ceil_div(queries.count * queries.heads, 64) if CUT.rows == 64 else 1, gl.uint32)
    program = gl.program_id(0).to(gl.uint32)
    lanes = gl.arange(0, CUT.lanes, gl.BlockedLayout([CUT.lanes // 32], [32], [gl.num_warps()], [0]))
    run = find_run(batch, (program // row_tiles).to(gl.int32), runs, lanes, CUT)
    return run, (program % row_tiles).to(gl.int32) * CUT.rows


@gluon.jit
def prefetch(pointers, wanted):
    """Start bringing the lines at `pointers` into L2."""
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
        "=r,l,r",
        [pointers.to(gl.int64), wanted.to(gl.int32)],
        gl.int32,
        False,
        1,
    )


@gluon.jit
def prefetch_places(batch, FORM: gl.constexpr, X: gl.constexpr):
    """Ask for this program's share of the table or the starts, so that they arrive together with the lengths."""
    threads = gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    if X.early:
        prefetch(batch.lengths + threads * 8, threads * 8 < batch.size)
        if FORM.addressing == "table":
            entries = (threads * gl.num_programs(0) + gl.program_id(0)) * 8
            prefetch(batch.places + entries, entries < (batch.size - 1) * batch.table_stride + batch.table_width)
        elif FORM.addressing == "packed":
            prefetch(batch.places + threads * 8, threads * 8 < batch.size)


@gluon.jit
def _prefetch_rows(cache, pages, keys, FORM: gl.constexpr, X: gl.constexpr):
    LAYOUT: gl.constexpr = keys.type.layout.parent
    BYTES: gl.constexpr = 64 * _bits(FORM.format)
    SIZE: gl.constexpr = 2 if FORM.format == "plain" else 1
    ACROSS: gl.constexpr = LAYOUT.threads_per_warp[1] * LAYOUT.warps_per_cta[1]
    ONE: gl.constexpr = gl.BlockedLayout([1, 1], LAYOUT.threads_per_warp, LAYOUT.warps_per_cta, [1, 0])
    pages = gl.convert_layout(pages, gl.SliceLayout(1, ONE), assert_trivial=True)
    keys = gl.convert_layout(keys, gl.SliceLayout(1, ONE), assert_trivial=True)
    live = in_cache(cache, pages)[:, None]
    latent, rope = locate(cache.latent, pages, keys, FORM)[:, None], locate(cache.rope, pages, keys, FORM)[:, None]
    lane = gl.arange(0, ACROSS, gl.SliceLayout(0, ONE))[None, :]
    if X.prefetch == 1:
        gl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
            "=r,l,r,r",
            [latent.to(gl.int64), BYTES // 8 * 9 + lane * 0, (live & (lane == 0)).to(gl.int32)],
            gl.int32,
            False,
            1,
        )
    elif X.prefetch > 1:
        STEP: gl.constexpr = X.prefetch
        at = gl.arange(0, max(ACROSS, BYTES // STEP), gl.SliceLayout(0, ONE))[None, :] * STEP
        prefetch(latent + at // SIZE, live & (at < BYTES))
        prefetch(rope + lane * (STEP // SIZE), live & (lane * STEP < BYTES // 8))
    if X.prefetch > 0 and FORM.format == "mxfp4":
        prefetch(locate(cache.scales, pages, keys, FORM)[:, None] + lane * 17, live & (lane < 2))


@gluon.jit
def _advance(batch, at):
    sequence, length, key = at.sequence, at.length, at.key + 64
    if key >= length:
        sequence += 1
        length, key = length_of(batch, sequence), 0
    return Cursor(sequence, length, key)


@gluon.jit
def _cells(part, pages, keys, WIDTH: gl.constexpr, FORM: gl.constexpr):
    columns = gl.arange(0, WIDTH, gl.SliceLayout(0, keys.type.layout.parent))
    return locate(part, pages, keys, FORM)[:, None] + columns[None, :]


@gluon.jit
def _in_layout(x, LAYOUT: gl.constexpr):
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT), assert_trivial=True)


@gluon.jit
def _read(cache, part, pages, keys, START: gl.constexpr, WIDTH: gl.constexpr, FORM: gl.constexpr):
    """The words that hold `WIDTH` quantised values of each key, from value `START` on, and any scales of theirs."""
    WORDS: gl.constexpr = _row_layout(FORM.format, 4, gl.num_warps())
    rows = locate(part, _in_layout(pages, WORDS), _in_layout(keys, WORDS), FORM).to(gl.pointer_type(gl.int32))
    columns = gl.arange(0, WIDTH * _bits(FORM.format) // 32, gl.SliceLayout(0, WORDS))
    live = in_cache(cache, _in_layout(pages, WORDS))[:, None]
    words = gl.load(gl.multiple_of(rows, 16)[:, None] + columns[None, :], live, 0, cache_modifier=".cg")
    if FORM.format == "mxfp4":
        ONE: gl.constexpr = _row_layout(FORM.format, 1, gl.num_warps())
        pages, keys = _in_layout(pages, ONE), _in_layout(keys, ONE)
        cells = _cells(cache.scales, pages, keys, WIDTH // 32, FORM) + START // 32
        return words, gl.load(cells, in_cache(cache, pages)[:, None], 0)
    else:
        return (words,)


@gluon.jit
def _repeat(x, TIMES: gl.constexpr, LAYOUT: gl.constexpr):
    """Each element of a row `TIMES` times over, within its thread. It only renames registers."""
    for _ in gl.static_range(TIMES.bit_length() - 1):
        x = gl.join(x, x).reshape(x.shape[0], 2 * x.shape[1])
    return gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def _unpack(raw, dtype: gl.constexpr, FORM: gl.constexpr):
    VALUES: gl.constexpr = _row_layout(FORM.format, 128 // _bits(FORM.format), gl.num_warps())
    if FORM.format == "fp8":
        return gl.inline_asm_elementwise(
            "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b; }",
            "=r,=r,r,r,r,r",
            [_repeat(raw[0], 4, VALUES)],
            dtype.value,
            True,
            4,
        )
    else:
        # A scale's byte is a float32's exponent, but that 0 is the subnormal 2 ** -127 and 255 is NaN.
        bits = gl.maximum(raw[1].to(gl.int32) << 23, 1 << 22)
        scales = bits.to(gl.float32, bitcast=True).to(dtype).to(gl.uint16, bitcast=True).to(gl.int32) * 0x10001
        return gl.inline_asm_elementwise(
            _unpack_e2m1_asm(dtype),
            "=r,=r,=r,=r" + ",r" * 16,
            [_repeat(raw[0], 8, VALUES), _repeat(scales, 32, VALUES)],
            dtype.value,
            True,
            8,
        )


@gluon.jit
def _read_tile(cache, pages, keys, FORM: gl.constexpr):
    return _read(cache, cache.latent, pages, keys, 0, 512, FORM), _read(cache, cache.rope, pages, keys, 512, 64, FORM)


@gluon.jit
def _write_tile(tiles, n, raw, FORM: gl.constexpr):
    wait_until_free(tiles.ring, n)
    slot(tiles.latents, n).store(_unpack(raw[0], tiles.latents.dtype, FORM))
    slot(tiles.ropes, n).store(_unpack(raw[1], tiles.latents.dtype, FORM))
    barrier()
    mbarrier.arrive(slot(tiles.ring.full, n))


@gluon.jit
def load_keys(queries, cache, batch, runs, tiles, FORM: gl.constexpr, CUT: gl.constexpr, X: gl.constexpr):
    """While tile `n` is fetched, tile `n + 1` is on its way to L2 and the pages of tile `n + 2` are looked up."""
    run, _ = my_run(queries, batch, runs, CUT)
    lanes = gl.arange(0, 64, gl.SliceLayout(1, _row_layout(FORM.format, 8, gl.num_warps())))
    at = Cursor(run.sequence, length_of(batch, run.sequence), run.tile * 64)
    keys = at.key + lanes
    pages = look_up(batch, at.sequence, keys, gl.where(run.count > 0, at.length, 0), FORM)
    at = _advance(batch, at)
    next_keys = at.key + lanes
    next_pages = look_up(batch, at.sequence, next_keys, gl.where(run.count > 1, at.length, 0), FORM)
    if X.double and FORM.format != "plain":
        raw = _read_tile(cache, pages, keys, FORM)
    for n in range(run.count):
        at = _advance(batch, at)
        later_keys = at.key + lanes
        later_pages = look_up(batch, at.sequence, later_keys, gl.where(n + 2 < run.count, at.length, 0), FORM)
        if FORM.format == "plain":
            live = in_cache(cache, pages)[:, None]
            wait_until_free(tiles.ring, n)
            async_copy.async_copy_global_to_shared(
                slot(tiles.latents, n), _cells(cache.latent, pages, keys, 512, FORM), live
            )
            async_copy.async_copy_global_to_shared(
                slot(tiles.ropes, n), _cells(cache.rope, pages, keys, 64, FORM), live
            )
            async_copy.mbarrier_arrive(slot(tiles.ring.full, n), increment_count=False)
            _prefetch_rows(cache, next_pages, next_keys, FORM, X)
        elif X.double:
            next_raw = _read_tile(cache, next_pages, next_keys, FORM)
            _write_tile(tiles, n, raw, FORM)
            _prefetch_rows(cache, later_pages, later_keys, FORM, X)
            raw = next_raw
        else:
            raw = _read_tile(cache, pages, keys, FORM)
            _prefetch_rows(cache, next_pages, next_keys, FORM, X)
            _write_tile(tiles, n, raw, FORM)
        gdc_launch_dependents()
        pages, keys, next_pages, next_keys = next_pages, next_keys, later_pages, later_keys
