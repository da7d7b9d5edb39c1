"""Latent decoding on Hopper, for at most 32 rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.device.hopper import barrier, fence_async_shared, warpgroup_mma
from headway.device.pipeline import accumulator_layout, allocate_tiles, publish, release, slot, wait_for
from headway.latent.kernels.loader import allocate_keys, key_dtype, load_keys, my_run, prefetch_places
from headway.latent.kernels.queries import allocate_queries, load_queries, prefetch_queries
from headway.latent.kernels.schedule import find_segment, keys_hidden, reciprocal, store_lse, store_output


@gluon.jit
def _attend(
    queries, cache, batch, results, runs, tiles, q, weights, FORM: gl.constexpr, CUT: gl.constexpr, X: gl.constexpr
):
    ROWS: gl.constexpr = CUT.rows
    LAYOUT: gl.constexpr = accumulator_layout(ROWS)
    cache_scale = gl.load(cache.scales.data) if FORM.format == "fp8" else 1.0
    if X.guess:
        prefetch_queries(queries, gl.program_id(0), 0, gl.program_id(0) < batch.size, ROWS)
    run, first_row = my_run(queries, batch, runs, CUT)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))
    lanes = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    hidden = keys_hidden(queries, rows)
    blank = gl.zeros([64, ROWS], gl.float32, LAYOUT)
    sequence, n = run.sequence, 0
    while n < run.count:
        segment = find_segment(batch, results, run, sequence, n, CUT)
        scales = load_queries(queries, q, sequence, first_row, rows) * cache_scale
        prefetch_queries(queries, sequence + 1, first_row, n + segment.stop - segment.first < run.count, ROWS)
        top = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(0, LAYOUT))
        # Each key's place keeps its own sum, so that a tile needs only one reduction across warps.
        totals = blank
        acc = gl.zeros([512, ROWS], gl.float32, LAYOUT)
        for tile in range(segment.first, segment.stop):
            latent, rope = slot(tiles.latents, n), slot(tiles.ropes, n)
            wait_for(tiles.ring.full, n)
            fence_async_shared()
            s = warpgroup_mma(latent, q.latent.permute((1, 0)), blank, use_acc=False, is_async=True)
            s = warpgroup_mma(rope, q.rope.permute((1, 0)), s)
            seen = lanes[:, None] < (segment.length - tile * 64 - hidden)[None, :]
            s = gl.where(seen, s * scales[None, :], float("-inf"))
            new_top = gl.maximum(top, gl.max(s, 0))
            finite = gl.where(new_top == float("-inf"), 0.0, new_top)
            p, shrink = gl.exp2(s - finite[None, :]), gl.exp2(top - finite)[None, :]
            top, totals = new_top, totals * shrink + p
            publish(weights, p)
            acc = warpgroup_mma(latent.permute((1, 0)), weights, acc * shrink)
            barrier()
            release(tiles.ring, n)
            n += 1
        total = gl.sum(totals, 0)
        acc *= (reciprocal(total) * cache_scale)[None, :]
        if X.direct:
            columns = gl.arange(0, 512, gl.SliceLayout(1, LAYOUT))
            store_output(queries, results, sequence, segment.slot, rows[None, :], columns[:, None], acc, 512)
        else:
            OUT: gl.constexpr = gl.BlockedLayout([4, 1], [32, 1], [1, 4], [0, 1])
            columns = gl.arange(0, 512, gl.SliceLayout(1, OUT))[:, None]
            out_rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(0, OUT))[None, :]
            store_output(queries, results, sequence, segment.slot, out_rows, columns, gl.convert_layout(acc, OUT), 512)
        store_lse(queries, results, sequence, segment.slot, rows, top + gl.log2(total))
        sequence += 1


@gluon.jit
def decode_narrow(queries, cache, batch, results, runs, FORM: gl.constexpr, CUT: gl.constexpr, X: gl.constexpr):
    """A program owns a run of key tiles. Loading warps keep two tiles ahead of the one warpgroup that attends.

    `wgmma` always computes 64 rows, so both products are transposed: keys (then latent values) are its rows, and
    the few query rows its columns.
    """
    prefetch_places(batch, FORM, X)
    dtype: gl.constexpr = key_dtype(FORM.format, queries.latent.data.dtype.element_ty)
    tiles, q = allocate_keys(dtype, 1, FORM), allocate_queries(dtype, CUT.rows)
    weights = allocate_tiles(dtype, 1, 64, CUT.rows).index(0)
    gl.warp_specialize(
        [
            (load_keys, (queries, cache, batch, runs, tiles, FORM, CUT, X)),
            (_attend, (queries, cache, batch, results, runs, tiles, q, weights, FORM, CUT, X)),
        ],
        [4],
        [X.regs],
    )
