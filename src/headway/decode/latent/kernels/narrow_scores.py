"""What a scoring warpgroup of the narrow kernel does."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, fence_async_shared, mbarrier, warpgroup_mma, warpgroup_mma_wait
from headway.blocks.pipeline import (
    accumulator_layout,
    allocate_words,
    opaque_zero,
    operand_layout,
    read_words,
    release,
    slot,
    wait_for,
    wait_until_free,
)
from headway.decode.latent.kernels.schedule import flag_overflow, scale_of
from headway.decode.latent.kernels.unpack import fit_to_float16, unpack_pair, values_per_word, widened

# Sixteen query rows at a time, each within one warp.
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def _dealt(x, HANDS: gl.constexpr):
    """The columns of each 64 words, or of fewer if that is all, sorted by their place in a word."""
    WORDS: gl.constexpr = min(64, x.shape[1] // HANDS)
    return x.reshape(16, x.shape[1] // (WORDS * HANDS), WORDS, HANDS).permute(0, 1, 3, 2).reshape(16, x.shape[1])


@gluon.jit
def _settle(parts, factors, HANDS: gl.constexpr, FIT: gl.constexpr):
    """Put the columns of each tile of queries in the order in which words of `HANDS` values unpack.

    To `FIT` bfloat16 to float16, each row is scaled by a power of two. `factors` gets the inverse.
    """
    for first in gl.static_range(0, gl.constexpr(factors.shape[0]), 16):
        rows = [part.slice(first, 16).load(_ROWS) for part in parts]
        if FIT:
            largest = gl.zeros([16], gl.float32, gl.SliceLayout(1, _ROWS))
            for i in gl.static_range(gl.constexpr(len(parts))):
                largest = gl.maximum(largest, gl.max(gl.abs(widened(rows[i])), 1))
            growth, inverse = fit_to_float16(largest)
            rows = [(widened(x) * growth[:, None]).to(gl.float16) for x in rows]
            factors.slice(first, 16).store(inverse)
        barrier()
        for i in gl.static_range(gl.constexpr(len(parts))):
            parts[i].slice(first, 16).store(_dealt(rows[i], HANDS))
    fence_async_shared()
    barrier()


@gluon.jit
def _plain_scores(s, stages, q, n, HALF: gl.constexpr):
    fence_async_shared()
    if HALF == 1:
        s = warpgroup_mma(slot(stages.ropes, n), q[1].permute((1, 0)), s, is_async=True)
    return warpgroup_mma(slot(stages.latents, n).slice(256 * HALF, 256, 1), q[0].permute((1, 0)), s)


@gluon.jit
def _add_scores(s, values, q):
    """`values` are `[keys, words, places]`, and stay in the registers that they unpacked to."""
    keys = values.permute(0, 2, 1).reshape(64, q.shape[1])
    keys = gl.convert_layout(keys, operand_layout(s.shape[1]), assert_trivial=True)
    return warpgroup_mma_wait(0, deps=[warpgroup_mma(keys, q.permute((1, 0)), s, is_async=True), keys])[0]


@gluon.jit
def _quantised_scores(s, stages, scored, q, n, HALF: gl.constexpr, FORM: gl.constexpr, P: gl.constexpr):
    PAIRS: gl.constexpr = values_per_word(FORM.format) // 2
    OPERAND: gl.constexpr = operand_layout(s.shape[1])
    scales = slot(stages.latent_scales, n).slice(8 * HALF, 8).permute((1, 0))
    for i in gl.static_range(2):
        words = slot(stages.latents, n).slice((2 * HALF + i) // PAIRS * 64, 64, 1)
        values = unpack_pair(words, scales, i % PAIRS, 1, OPERAND, FORM)
        if P.once:
            places = gl.split(values)
            for place in gl.static_range(2):
                slot(scored.latents, n).slice(256 * i + 128 * place + 64 * HALF, 64, 1).store(places[place])
        s = _add_scores(s, values, q[0].slice(128 * i, 128, 1))
    if HALF == 1:
        words, scales = slot(stages.ropes, n), slot(stages.rope_scales, n).permute((1, 0))
        values = unpack_pair(words, scales, 0, 1, OPERAND, FORM)
        if PAIRS == 2:
            values = gl.join(values, unpack_pair(words, scales, 1, 1, OPERAND, FORM))
            values = values.permute(0, 1, 3, 2).reshape(64, 16, 4)
        s = _add_scores(s, values, q[1])
    return s


@gluon.jit
def _my_queries(segments, m, HALF: gl.constexpr):
    latent = slot(segments.latents, m).slice(256 * HALF, 256, 1)
    if HALF == 1:
        return latent, slot(segments.ropes, m)
    else:
        return (latent,)


@gluon.jit
def _receive_tiles(segments, m):
    wait_for(segments.ring.full, m)
    return read_words(slot(segments.words, m))[0]


@gluon.jit
def score(queries, CACHE_SCALE, rings, HALF: gl.constexpr, FORM: gl.constexpr, P: gl.constexpr):
    """Base-2 scores `[keys, rows]` over one half of the latent's columns. The second half takes the rotary ones too."""
    segments, stages, scored = rings
    ROWS: gl.constexpr = segments.latents.shape[1]
    BY_ROW: gl.constexpr = gl.SliceLayout(0, accumulator_layout(ROWS))
    FIT: gl.constexpr = queries.latent.data.dtype.element_ty != segments.latents.dtype
    factors = allocate_words(gl.float32, 1, ROWS).index(0)
    scale = scale_of(queries) * (gl.load(CACHE_SCALE) if FORM.format == "fp8" else 1.0)
    m, n = 0, 0
    tiles = _receive_tiles(segments, m)
    while tiles > 0:
        if FORM.format != "plain":
            _settle(_my_queries(segments, m, HALF), factors, values_per_word(FORM.format), FIT)
        scales = (factors.load(BY_ROW) if FIT else gl.full([ROWS], 1.0, gl.float32, BY_ROW)) * scale
        for _ in range(tiles):
            q = _my_queries(segments, m + opaque_zero(n), HALF)
            s = gl.zeros([64, ROWS], gl.float32, accumulator_layout(ROWS))
            wait_until_free(scored.ring, n)
            wait_for(stages.ring.full, n)
            if FORM.format == "plain":
                s = _plain_scores(s, stages, q, n, HALF)
            else:
                s = _quantised_scores(s, stages, scored, q, n, HALF, FORM, P)
            slot(scored.halves[HALF], n).store(flag_overflow(s, queries, FORM) * scales[None, :])
            barrier()
            mbarrier.arrive(slot(scored.ring.full, n))
            if P.once:
                release(stages.ring, n)
            n += 1
        release(segments.ring, m)
        m += 1
        tiles = _receive_tiles(segments, m)
