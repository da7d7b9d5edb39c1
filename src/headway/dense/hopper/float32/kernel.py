"""The Hopper kernel for float32: its forward, its dK and dV, or its dQ, according to its `JOB`.

A program keeps two tiles of 64 rows or keys in shared memory, and a loader streams two tensors past them, cutting each
tile into pieces on the way. Two warpgroups share the work on each step, as `groups` says.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import barrier, fence_async_shared
from headway.blocks.overlap import follow_unless, outlast
from headway.blocks.pipeline import allocate_ring, allocate_words, keep_barriers
from headway.blocks.tiles import locate
from headway.dense.hopper.float32.groups import attend, sum_dkdv, sum_dq
from headway.dense.hopper.float32.pieces import allocate_pieces
from headway.dense.hopper.float32.steps import Call, Shared, load
from headway.dense.hopper.handover import allocate_handover


@gluon.jit
def _group(args, ME: gl.constexpr, JOB: gl.constexpr, W: gl.constexpr, MODS: gl.constexpr, F: gl.constexpr):
    kept, results, shared, call = args
    if JOB == "out":
        attend(kept, results, shared, call, ME, W, MODS, F)
    elif JOB == "dkdv":
        sum_dkdv(kept, results, shared, call, ME, W, MODS, F)
    else:
        sum_dq(kept, results, shared, call, ME, W, MODS, F)


@gluon.jit
def hopper_float32(
    kept,
    streamed,
    results,
    LSE,
    DELTA,
    batch,
    order,
    scale,
    beside,
    JOB: gl.constexpr,
    STEP: gl.constexpr,
    STAGES: gl.constexpr,
    W: gl.constexpr,
    MODS: gl.constexpr,
    F: gl.constexpr,
):
    """`JOB` is "out", "dkdv" or "dq". `kept`, `streamed` and `results` are pairs of tensors. `STEP` is keys or rows.

    A backward's second kernel runs `beside` its first, on the SMs that the last wave of that leaves free.
    """
    shared = Shared(
        allocate_pieces(2, 64, W.width),
        allocate_pieces(2 * STAGES, STEP, W.width),
        allocate_words(gl.float32, 2 * STAGES, STEP) if JOB == "dkdv" else (),
        allocate_ring(STAGES, 2, 2),
        () if JOB == "out" else allocate_handover(STEP),
    )
    fence_async_shared()
    barrier()
    follow_unless(beside, F.overlap)
    work = locate(gl.program_id(0), order, batch, 128 if JOB == "out" else 64, JOB == "dkdv", F)
    call = Call(work, batch, order, scale, LSE, DELTA)
    gl.warp_specialize(
        [
            (load, (streamed, shared, call, JOB, W, F)),
            (_group, ((kept, results, shared, call), gl.constexpr(0), JOB, W, MODS, F)),
            (_group, ((kept, results, shared, call), gl.constexpr(1), JOB, W, MODS, F)),
        ],
        [4, 4],
        [208, 208],
    )
    outlast(F.overlap)
    keep_barriers(shared)
