"""The shared memory of the wide kernel."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier
from headway.blocks.pipeline import slot, wait_for
from headway.decode.latent.kernels.gather import marks_of

PIECES, WIDTH = gl.constexpr(4), gl.constexpr(128)
IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [4], [0]))


class Stages(NamedTuple):
    """A ring of pieces of latents, and for two tiles the rotary values and each row's factor for its sums.

    A tile is `PIECES` pieces, and its rotary values arrive with the last. Then `weighted` flips. Each piece is free as
    soon as it has been summed, and the rotary values' place, which the weights have taken, when all have: `summed`.
    `norms` are a segment's factors for its output, and come with `normed`. Without a stand-in for missing keys, a
    tile's `marks` arrive with its first piece. If `scores_go_first`, `scored` flips when the next
    tile's scores have been started, or its segment ends.

    Under fp8 queries the ring holds whole tiles, in words as the cache has them, and `rope_words` go with them.
    Under 16-bit queries, a quantised cache's words wait in `packed` until they are unpacked.
    """

    latents: Any
    ring: Any
    ropes: Any
    rescales: Any
    weighted: Any
    summed: Any
    norms: Any
    normed: Any
    marks: Any
    scored: Any
    rope_words: Any
    packed: Any


@gluon.constexpr_function
def scores_go_first(FORM, CUT):
    """Whether a tile's sums wait for the next tile's scores, so as to run during its softmax.

    That is not worth a wait where the summing groups also unpack, or where memory sets the pace.
    """
    return FORM.format == "plain" and CUT.boxes != "alone"


@gluon.jit
def wait_until_summed(stages, n):
    """Until the place of tile `n`'s rotary values is free. For the first tiles, that phase counts as past."""
    wait_for(stages.summed, n + stages.summed.shape[0])


@gluon.jit
def mark(cache, tile, stages, n, FORM: gl.constexpr):
    if not FORM.stand_in:
        slot(stages.marks, n).store(marks_of(cache, tile, FORM).to(gl.uint8))
        barrier()
