"""A bias that reaches the Hopper kernels through shared memory, by TMA, in tiles that travel with their keys or rows.

Its descriptor has the bias's own four axes. So a tile may hold NaN past a length, which kernels must mask.
Without `Features.bias_tiles` the descriptor is None, and the tiles and their values are `()`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.hopper import tma_load
from headway.blocks.pipeline import allocate_tiles


@gluon.jit
def allocate_bias(BIAS, COUNT: gl.constexpr):
    if BIAS is None:
        return ()
    else:
        return allocate_tiles(BIAS.dtype, COUNT, BIAS.block_shape[2], BIAS.block_shape[3])


@gluon.jit
def load_bias(BIAS, score_args, work, head, row, key, arrived, tile):
    """Start to fill `tile`. An axis along which the bias is broadcast has one entry."""
    strides = score_args.mods.bias.rows
    at = gl.where(strides.sequence != 0, work.sequence, 0), gl.where(strides.head != 0, head, 0), row, key
    tma_load(BIAS, at, arrived, tile)
