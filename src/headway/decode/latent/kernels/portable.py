"""Latent decoding in plain Triton."""

import triton
import triton.language as tl

from headway.blocks.fp8 import from_e4m3
from headway.blocks.split_kv import ceil_div
from headway.blocks.weights import lifted, lowered
from headway.decode.latent.kernels.schedule import (
    fill_stand_in,
    find_rows,
    find_run,
    find_segment,
    flag_overflow,
    keys_hidden,
    locate_queries,
    look_up,
    reciprocal,
    store_lse,
    store_output,
)


@triton.jit
def _from_e2m1(codes):
    """Moved into a float16's fields, the bits read as the value over 2 ** 14."""
    codes = codes.to(tl.uint16)
    return ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def _from_e8m0(codes):
    """A float32's exponent field, but that 0 is the subnormal 2 ** -127 and 255 is NaN."""
    codes = codes.to(tl.int32)
    return (codes << 23 | tl.where((codes == 0) | (codes == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def _load_keys(cache, part, pages, keys, START: tl.constexpr, WIDTH: tl.constexpr, FORM: tl.constexpr):
    """`WIDTH` values of each key from one part, which begins at value `START` of a token. fp8 is left unscaled."""
    rows, live = find_rows(cache, part, pages, keys, START > 0 and FORM.format != "mxfp4", FORM)
    rows, live = rows[:, None], live[:, None]
    if FORM.format == "mxfp4":
        codes = tl.load(rows + tl.arange(0, WIDTH // 2)[None, :], live, 0)
        blocks = START // 32 + tl.arange(0, WIDTH // 32)[None, :]
        cells, wanted = find_rows(cache, cache.scales, pages, keys, START > 0, FORM)
        scales = _from_e8m0(tl.load(cells[:, None] + blocks, wanted[:, None], 0))
        values = _from_e2m1(tl.join(codes & 15, codes >> 4)).reshape(keys.shape[0], WIDTH // 32, 32)
        return (values * scales[:, :, None]).reshape(keys.shape[0], WIDTH)
    elif FORM.format == "fp8":
        codes = tl.load(rows + tl.arange(0, WIDTH)[None, :], live, 0)
        return from_e4m3(codes, FORM.native_fp8)
    else:
        return tl.load(rows + tl.arange(0, WIDTH)[None, :], live, 0.0)


@triton.jit
def _load_queries(queries, part, sequence, rows, WIDTH: tl.constexpr):
    cells = locate_queries(part, sequence, rows)[:, None] + tl.arange(0, WIDTH)[None, :]
    return tl.load(cells, (rows < queries.count * queries.heads)[:, None], 0.0)


@triton.jit
def decode_portable(queries, cache, batch, results, runs, FORM: tl.constexpr, CUT: tl.constexpr):
    """A program owns a tile of rows and a run of key tiles. Each latent is loaded once, as both key and value."""
    ROWS: tl.constexpr = CUT.rows
    LATENT: tl.constexpr = FORM.latent
    row_tiles = ceil_div(queries.count * queries.heads, CUT.rows)
    rows = tl.program_id(0) % row_tiles * CUT.rows + tl.arange(0, CUT.rows)
    run = find_run(batch, tl.program_id(0) // row_tiles, runs, tl.arange(0, CUT.lanes), CUT)
    cache_scale = tl.load(cache.scales.data) if FORM.format == "fp8" else 1.0
    fill_stand_in(cache, tl.arange(0, FORM.rope))
    tl.debug_barrier()
    sequence, done = run.sequence, 0
    while done < run.count:
        segment = find_segment(batch, results, run, sequence, done, CUT)
        q = _load_queries(queries, queries.latent, sequence, rows, FORM.latent)
        q_rope = _load_queries(queries, queries.rope, sequence, rows, FORM.rope)
        limits = segment.length - keys_hidden(queries, rows)
        row_max = tl.full([ROWS], float("-inf"), tl.float32)
        row_sum = tl.zeros([ROWS], tl.float32)
        acc = tl.zeros([ROWS, LATENT], tl.float32)
        for tile in range(segment.first, segment.stop):
            keys = tile * CUT.keys + tl.arange(0, CUT.keys)
            pages = look_up(batch, sequence, keys, segment.length, FORM)
            latent = _load_keys(cache, cache.latent, pages, keys, 0, FORM.latent, FORM).to(q.dtype)
            rope = _load_keys(cache, cache.rope, pages, keys, FORM.latent, FORM.rope, FORM).to(q.dtype)
            s = tl.dot(q, latent.T, tl.dot(q_rope, rope.T)) * (queries.scale * cache_scale)
            s = tl.where(keys[None, :] < limits[:, None], flag_overflow(s, queries, FORM), float("-inf"))
            new_max = tl.maximum(row_max, tl.max(s, 1))
            finite = tl.where(new_max == float("-inf"), 0.0, new_max)
            p, rescale = tl.exp2(s - finite[:, None]), tl.exp2(row_max - finite)
            row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
            acc = tl.dot(lifted(p, q.dtype, 1).to(q.dtype), latent, acc * rescale[:, None])
        acc *= (lowered(reciprocal(row_sum), q.dtype, 1) * cache_scale)[:, None]
        columns = tl.arange(0, FORM.latent)[None, :]
        store_output(queries, results, sequence, segment.slot, rows[:, None], columns, acc, FORM.latent)
        store_lse(queries, results, sequence, segment.slot, rows, row_max, tl.log2(row_sum))
        sequence += 1
        done += segment.stop - segment.first
