"""How the wide kernel's scoring group comes by a segment's q.

`q` is shared memory for pieces of its latent part, and for its rotary part. The first pieces may have no room there,
and are then *held* in registers.
"""

from typing import Any  # noqa: F401

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.chunks import by_row
from headway.blocks.hopper import commit_copies
from headway.blocks.pipeline import accumulator_layout, opaque_zero, operand_layout
from headway.decode.latent.kernels.gather import copy_queries
from headway.decode.latent.kernels.tokens import locate_tokens
from headway.decode.latent.kernels.unpack import fit_to_float16, widened
from headway.decode.latent.kernels.wide_stages import PIECES, WIDTH

_OPERAND = gl.constexpr(operand_layout(64))


@gluon.jit
def fetch_queries(queries, tokens, first_row, q, FORM: gl.constexpr, CUT: gl.constexpr):
    """Start filling `q`, and give the held pieces."""
    HELD: gl.constexpr = PIECES - q[0].shape[0]
    for i in gl.static_range(HELD, PIECES):
        copy_queries(queries, queries.latent, tokens, first_row, q[0].shape[2] * i, q[0].index(i - HELD), CUT)
    if FORM.rope > 0:
        copy_queries(queries, queries.rope, tokens, first_row, 0, q[1].index(0), CUT)
    commit_copies()
    rows = first_row + gl.arange(0, 64, gl.SliceLayout(1, _OPERAND))
    lines, live = locate_tokens(queries, queries.latent, tokens, rows, CUT)
    lines = gl.multiple_of(lines, 16)[:, None]
    held = ()  # type: tuple[Any, ...]
    for i in gl.static_range(HELD):
        columns = WIDTH * i + gl.arange(0, WIDTH, gl.SliceLayout(0, _OPERAND))
        held += (gl.load(lines + columns[None, :], live[:, None], 0.0),)
    return held


@gluon.jit
def _largest(values):
    # Or the widened values are kept for `_grown`, and spill.
    values = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], values.dtype, False, 2)
    return gl.max(gl.abs(widened(values)), 1)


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
