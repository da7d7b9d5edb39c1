"""How the wide kernel's scoring group comes by a segment's q.

`q` is shared memory for pieces of its latent part, and for its rotary part. The first pieces may have no room there,
and are then *held* in registers.
"""

from typing import Any  # noqa: F401

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import by_row
from headway.blocks.hopper import barrier, commit_copies, wait_for_copies
from headway.blocks.overlap import prefetch
from headway.blocks.pipeline import accumulator_layout, opaque, opaque_zero, operand_layout
from headway.decode.latent.kernels.gather import copy_queries, my_place
from headway.decode.latent.kernels.tokens import locate_tokens, tokens_of
from headway.decode.latent.kernels.unpack import fit_to_float16, widened
from headway.decode.latent.kernels.wide_stages import PIECES, WIDTH

_LINES = gl.constexpr(gl.BlockedLayout([1, 1], [16, 2], [4, 1], [1, 0]))
_OPERAND = gl.constexpr(operand_layout(64))


@gluon.jit
def prefetch_queries(queries, tokens, first_row, FORM: gl.constexpr, CUT: gl.constexpr):
    LINE: gl.constexpr = 128 if CUT.in_fp8 else 64
    rows = first_row + gl.arange(0, 64, gl.SliceLayout(1, _LINES))
    lines, live = locate_tokens(queries, queries.latent, tokens, rows, CUT)
    prefetch(lines[:, None] + LINE * gl.arange(0, 512 // LINE, gl.SliceLayout(0, _LINES))[None, :], live[:, None])
    if FORM.rope > 0:
        prefetch(locate_tokens(queries, queries.rope, tokens, rows, CUT)[0], live)


@gluon.jit
def guess_queries(queries, batch, runs, FORM: gl.constexpr, CUT: gl.constexpr):
    """Memory is idle until the programs have found their runs. So ask for the q that equal lengths would begin with."""
    number, first_row = my_place(queries, CUT)
    sequence = gl.minimum((number.to(gl.float32) * batch.size / runs).to(gl.int32), batch.size - 1)
    prefetch_queries(queries, tokens_of(queries, batch, sequence, CUT), first_row, FORM, CUT)


@gluon.jit
def request_queries(queries, tokens, first_row, q, FORM: gl.constexpr, CUT: gl.constexpr):
    """Start filling `q`, from the first piece on."""
    for i in gl.static_range(gl.constexpr(q[0].shape[0])):
        copy_queries(queries, queries.latent, tokens, first_row, q[0].shape[2] * i, q[0].index(i), CUT)
    if FORM.rope > 0:
        copy_queries(queries, queries.rope, tokens, first_row, 0, q[1].index(0), CUT)
    commit_copies()


@gluon.jit
def hold_queries(queries, tokens, first_row, q, n, CUT: gl.constexpr):
    """Give the held pieces, which have been requested, and start putting the others in their place."""
    HELD: gl.constexpr = PIECES - q[0].shape[0]
    held = ()  # type: tuple[Any, ...]
    if HELD > 0:
        wait_for_copies(0)
        barrier()
        for i in gl.static_range(HELD):
            held += (opaque(q[0].index(i + opaque_zero(n)).load(_OPERAND)),)
        barrier()
        for i in gl.static_range(HELD, PIECES):
            copy_queries(queries, queries.latent, tokens, first_row, WIDTH * i, q[0].index(i - HELD), CUT)
        commit_copies()
    return held


@gluon.jit
def _largest(values):
    return gl.max(gl.abs(widened(opaque(values))), 1)  # or the widened values are kept for `_grown`, and spill


@gluon.jit
def _grown(values, growth):
    return (widened(values) * by_row(growth, values)).to(gl.float16)


@gluon.jit
def fit_queries(held, q, n, FORM: gl.constexpr):
    """From bfloat16 to float16, those in shared memory in place. Gives the held ones, and a factor for each row."""
    largest = gl.maximum(_largest(held[0]), _largest(held[1]))
    for part in gl.static_range(2 if FORM.rope > 0 else 1):
        for i in range(q[part].shape[0] + opaque_zero(n)):
            for first in gl.static_range(0, gl.constexpr(q[part].shape[2]), 64):
                largest = gl.maximum(largest, _largest(q[part].index(i).slice(first, 64, 1).load(_OPERAND)))
    growth, inverse = fit_to_float16(largest)
    for part in gl.static_range(2 if FORM.rope > 0 else 1):
        for i in range(q[part].shape[0] + opaque_zero(n)):
            for first in gl.static_range(0, gl.constexpr(q[part].shape[2]), 64):
                columns = q[part].index(i).slice(first, 64, 1)
                columns.store(_grown(columns.load(_OPERAND), growth))
    return [_grown(x, growth) for x in held], gl.convert_layout(inverse, gl.SliceLayout(1, accumulator_layout(64)))
