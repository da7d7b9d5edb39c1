"""Latent decoding on Hopper, for tiles of 16 or 32 rows."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy
from triton.language.extra.cuda import gdc_launch_dependents

from headway.device.hopper import barrier, fence_async_shared, warpgroup_mma
from headway.device.pipeline import allocate_tiles, allocate_words, opaque_zero, publish, slot
from headway.latent.kernels.gather import Tile, copy_words, first_tile, my_run, prefetch_places, read_scales, take_tile
from headway.latent.kernels.instructions import log2
from headway.latent.kernels.queries import allocate_queries, fetch_queries, settle_queries
from headway.latent.kernels.schedule import find_segment, keys_hidden, reciprocal, store_lse, store_output
from headway.latent.kernels.unpack import key_dtype, scale_values, unpack_fp8, unpack_mxfp4, values_per_word


class Stages(NamedTuple):
    """Two tiles of words, and for mxfp4 the scales of the one in hand, `[blocks, keys]`."""

    latents: Any
    ropes: Any
    latent_scales: Any
    rope_scales: Any


@gluon.constexpr_function
def _product_layout(rows, warps):
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, rows, 16])


@gluon.constexpr_function
def _softmax_layout(warps):
    """`[keys, rows]` with each row inside one warp, so that its maximum needs no barrier."""
    return gl.BlockedLayout([8, 1], [2 * warps, 16 // warps], [1, warps], [0, 1])


@gluon.jit
def _allocate_stages(dtype: gl.constexpr, KEYS: gl.constexpr, FORM: gl.constexpr):
    EACH: gl.constexpr = values_per_word(FORM.format)
    SCALES: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    return Stages(
        allocate_tiles(dtype, 2, KEYS, 512 // EACH),
        allocate_tiles(dtype, 2, KEYS, 64 // EACH),
        gl.allocate_shared_memory(dtype, [16, KEYS], SCALES),
        gl.allocate_shared_memory(dtype, [2, KEYS], SCALES),
    )


@gluon.jit
def _halves(x):
    first, second = x.reshape(2, x.shape[0] // 2).permute(1, 0).split()
    return gl.convert_layout(first, x.type.layout, True), gl.convert_layout(second, x.type.layout, True)


@gluon.jit
def _copy_rows(cache, tile, latents, ropes, GROUPS: gl.constexpr, FORM: gl.constexpr):
    """A few keys at a time, so that memory sees a key's rotary values right after its latent ones."""
    if GROUPS == 1:
        copy_words(cache, cache.latent, tile, 0, latents, FORM)
        copy_words(cache, cache.rope, tile, 0, ropes, FORM)
    else:
        HALF: gl.constexpr = latents.shape[0] // 2
        pages = _halves(tile.pages)
        for i in gl.static_range(2):
            half = Tile(pages[i], tile.first + i * HALF)
            _copy_rows(cache, half, latents.slice(i * HALF, HALF), ropes.slice(i * HALF, HALF), GROUPS // 2, FORM)


@gluon.jit
def _fetch(cache, stages, tile, n, count, FORM: gl.constexpr):
    """Start on tile `n`, as one group of `cp.async`, which is empty past the run's end."""
    if n < count:
        _copy_rows(cache, tile, slot(stages.latents, n), slot(stages.ropes, n), 4, FORM)
    async_copy.commit_group()


@gluon.jit
def _read_scales(cache, tile, FORM: gl.constexpr):
    return read_scales(cache, tile, 0, 16, FORM), read_scales(cache, tile, 16, 2, FORM)


@gluon.jit
def _keep_scales(stages, codes):
    stages.latent_scales.store(scale_values(codes[0], stages.latents.dtype).permute(1, 0))
    stages.rope_scales.store(scale_values(codes[1], stages.latents.dtype).permute(1, 0))


@gluon.jit
def _unpack(shared, scales, AXIS: gl.constexpr, LAYOUT: gl.constexpr, FORM: gl.constexpr):
    """A shared tile of words, whose `AXIS` runs along a token, as values `[*shape, values to a word]`."""
    words = shared.load(LAYOUT)
    if FORM.format == "fp8":
        return unpack_fp8(words)
    else:
        if AXIS == 0:
            blocks = words.reshape(words.shape[0] // 8, 8, words.shape[1])
        else:
            blocks = words.reshape(words.shape[0], words.shape[1] // 8, 8)
        by_block = scales.load(gl.SliceLayout(AXIS + 1, blocks.type.layout))
        spread, _ = gl.broadcast(by_block.expand_dims(AXIS + 1), blocks)
        return unpack_mxfp4(words, gl.convert_layout(spread.reshape(words.shape), LAYOUT, assert_trivial=True))


@gluon.jit
def _add_scores(s, words, scales, q, FORM: gl.constexpr):
    """Values stay in the registers that they unpack to: the queries' columns were dealt to match."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, s.type.layout, 2)
    values = _unpack(words, scales.permute((1, 0)), 1, OPERAND, FORM)
    values = values.reshape(words.shape[0], words.shape[1] // 8, 8, values.shape[2]).permute(0, 1, 3, 2)
    keys = gl.convert_layout(values.reshape(words.shape[0], q.shape[1]), OPERAND, assert_trivial=True)
    return warpgroup_mma(keys, q.permute((1, 0)), s)


@gluon.jit
def _scores(s, stages, q, n, FORM: gl.constexpr):
    """`[keys, rows]`, added to `s`."""
    latent, rope = slot(stages.latents, n), slot(stages.ropes, n)
    q_latent, q_rope = q.latent.index(opaque_zero(n)), q.rope.index(opaque_zero(n))
    if FORM.format == "plain":
        fence_async_shared()
        s = warpgroup_mma(latent, q_latent.permute((1, 0)), s, is_async=True)
        return warpgroup_mma(rope, q_rope.permute((1, 0)), s)
    else:
        WORDS: gl.constexpr = latent.shape[1] // 2
        for half in gl.static_range(2):
            words, scales = latent.slice(half * WORDS, WORDS, 1), stages.latent_scales.slice(half * 8, 8)
            s = _add_scores(s, words, scales, q_latent.slice(half * 256, 256, 1), FORM)
        return _add_scores(s, rope, stages.rope_scales, q_rope, FORM)


@gluon.jit
def _add_values(acc, stages, weights, n, FORM: gl.constexpr):
    """`acc` is `[512, rows]`. Its rows hold the first value of every word, then the second, and so on."""
    latent = slot(stages.latents, n)
    if FORM.format == "plain":
        return warpgroup_mma(latent.permute((1, 0)), weights.permute((1, 0)), acc)
    else:
        OPERAND: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
        for first in gl.static_range(0, gl.constexpr(latent.shape[0]), 64):
            words, scales = latent.slice(first, 64).permute((1, 0)), stages.latent_scales.slice(first, 64, 1)
            values = _unpack(words, scales, 0, OPERAND, FORM).permute(2, 0, 1).reshape(512, 64)
            values = gl.convert_layout(values, OPERAND, assert_trivial=True)
            acc = warpgroup_mma(values, weights.slice(first, 64, 1).permute((1, 0)), acc)
        return acc


@gluon.jit
def _store(queries, results, segment, first_row, acc, FORM: gl.constexpr):
    """Through shared memory, so that whole lines are written: L2 takes as long over half a sector as over one."""
    EACH: gl.constexpr = values_per_word(FORM.format)
    ROWS: gl.constexpr = acc.shape[1]
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [gl.num_warps(), 1], [1, 0])
    out = acc.to(results.out.dtype.element_ty).reshape(EACH, 512 // EACH, ROWS).permute(2, 1, 0).reshape(ROWS, 512)
    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LINES))
    columns = gl.arange(0, 512, gl.SliceLayout(0, LINES))
    if FORM.format == "plain":  # left to itself, the conversion takes eight rounds
        staged = allocate_tiles(out.dtype, 1, ROWS, 512).index(0)
        staged.store(out)
        barrier()
        out = staged.load(LINES)
    else:
        out = gl.convert_layout(out, LINES)
    store_output(queries, results, segment.sequence, segment.slot, rows[:, None], columns[None, :], out, 512)


@gluon.jit
def decode_narrow(queries, cache, batch, results, runs, FORM: gl.constexpr, CUT: gl.constexpr):
    """A program owns a tile of rows and a run of key tiles, of 16 keys for each warp. All its warps work in step.

    While tile `n` is in hand, tile `n + 1` is in flight and the pages of tile `n + 2` are being looked up. `wgmma`
    always computes 64 rows, so both products are transposed: keys (then latent values) are its rows, and the few query
    rows its columns. Quantised words are unpacked in registers, once for each product.
    """
    ROWS: gl.constexpr = CUT.rows
    KEYS: gl.constexpr = CUT.keys
    PRODUCT: gl.constexpr = _product_layout(ROWS, gl.num_warps())
    SOFTMAX: gl.constexpr = _softmax_layout(gl.num_warps())
    SCALED: gl.constexpr = FORM.format == "mxfp4"
    dtype: gl.constexpr = key_dtype(FORM.format, queries.latent.data.dtype.element_ty)
    stages, q = _allocate_stages(dtype, KEYS, FORM), allocate_queries(dtype, ROWS)
    weights, factors = allocate_tiles(dtype, 1, ROWS, KEYS), allocate_words(gl.float32, 1, ROWS).index(0)

    prefetch_places(batch, FORM)
    cache_scale = gl.load(cache.scales.data) if FORM.format == "fp8" else 1.0
    run, first_row = my_run(queries, batch, runs, CUT)
    if run.count <= 0:
        return
    first, at = take_tile(batch, first_tile(batch, run, CUT), FORM, CUT)
    second, at = take_tile(batch, at, FORM, CUT)
    fetch_queries(queries, q, run.sequence, first_row)
    if SCALED:
        codes = _read_scales(cache, first, FORM)
    _fetch(cache, stages, first, 0, 1, FORM)
    ahead, at = take_tile(batch, at, FORM, CUT)
    if SCALED:
        next_codes = _read_scales(cache, second, FORM)
    _fetch(cache, stages, second, 1, run.count, FORM)
    gdc_launch_dependents()
    async_copy.wait_group(2)  # for the queries

    rows = first_row + gl.arange(0, ROWS, gl.SliceLayout(0, SOFTMAX))
    lanes = gl.arange(0, KEYS, gl.SliceLayout(1, SOFTMAX))
    hidden = keys_hidden(queries, rows)
    sequence, n = run.sequence, 0
    while n < run.count:
        segment = find_segment(batch, results, run, sequence, n, CUT)
        scales = settle_queries(queries, q, rows, values_per_word(FORM.format)) * cache_scale
        top = gl.full([ROWS], float("-inf"), gl.float32, gl.SliceLayout(0, SOFTMAX))
        totals = gl.zeros([KEYS, ROWS], gl.float32, SOFTMAX)
        acc = gl.zeros([512, ROWS], gl.float32, PRODUCT)
        for tile in range(segment.first, segment.stop):
            if SCALED:
                _keep_scales(stages, codes)
            async_copy.wait_group(1)
            barrier()
            s = gl.convert_layout(_scores(gl.zeros([KEYS, ROWS], gl.float32, PRODUCT), stages, q, n, FORM), SOFTMAX)
            seen = lanes[:, None] < (segment.length - tile * KEYS - hidden)[None, :]
            s = gl.where(seen, s * scales[None, :], float("-inf"))
            new_top = gl.maximum(top, gl.max(s, 0))
            finite = gl.where(new_top == float("-inf"), 0.0, new_top)
            p, shrink = gl.exp2(s - finite[None, :]), gl.exp2(top - finite)
            top, totals = new_top, totals * shrink[None, :] + p
            factors.store(shrink)
            publish(weights.index(0), p.permute(1, 0))
            acc *= factors.load(gl.SliceLayout(0, PRODUCT))[None, :]
            acc = _add_values(acc, stages, weights.index(opaque_zero(n)), n, FORM)
            barrier()
            if n + 1 < run.count:
                if tile + 1 == segment.stop:
                    fetch_queries(queries, q, sequence + 1, first_row)
                later, at = take_tile(batch, at, FORM, CUT)
                if SCALED:
                    codes, next_codes = next_codes, _read_scales(cache, ahead, FORM)
                _fetch(cache, stages, ahead, n + 2, run.count, FORM)
                ahead = later
            n += 1
        total = gl.sum(totals, 0)
        factors.store(reciprocal(total) * cache_scale)
        barrier()
        _store(queries, results, segment, first_row, acc * factors.load(gl.SliceLayout(0, PRODUCT))[None, :], FORM)
        store_lse(queries, results, sequence, segment.slot, rows, top + log2(total))
        async_copy.wait_group(1)  # for the next queries, which went out ahead of the newest tile
        sequence += 1
