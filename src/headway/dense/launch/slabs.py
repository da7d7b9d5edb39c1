"""The launches of the backward that goes a slab of rows at a time, and its scratch."""

import torch

from headway.call.problem import Problem
from headway.dense.launch.operands import DELTA, LSE, Operands
from headway.dense.portable.slabs import TILE, Slab, slab_dkdv, slab_dq, slab_scores
from headway.dense.tilings import Shape, Tiling, over_heads
from headway.runtime.arguments import Pointer
from headway.runtime.launch import Launch
from headway.runtime.sizes import cdiv

# The tiles of rows that an H100 needs in a slab, over all heads. Each head has at least four, to repay moving dK and
# dV, and at most sixteen, whose P and dS take eight times the memory of q.
_FULL, _FEWEST, _MOST = 64, 4, 16


def _depth(tiling: Tiling) -> int:
    """The tiles of each head in a slab."""
    return min(tiling.tiles, max(_FEWEST, min(_MOST, cdiv(_FULL, tiling.batch_heads))))


def scratch(problem: Problem, tiling: Tiling) -> dict[str, int]:
    values = tiling.batch_heads * _depth(tiling) * cdiv(problem.kv_size, TILE.value) * TILE.value**2
    carried = problem.entries * problem.kv_heads * problem.kv_size * 512 if _depth(tiling) < tiling.tiles else 4
    return {"slab_p": values, "slab_ds": values, "carried_dk": carried, "carried_dv": carried}


def backward(call: Operands, tiling: Tiling) -> list[Launch]:
    """A card with shared memory for four stages takes larger steps too."""
    problem, depth = call.problem, _depth(tiling)
    key_tiles, by_keys = cdiv(problem.kv_size, TILE.value), over_heads(problem, Shape(*tiling[:6]), by_keys=True)
    by_keys = by_keys._replace(by_keys=True, tail=by_keys.batch_heads)
    step, columns = (64, 256) if tiling.stages > 3 else (32, 128)
    of_k, of_v = cdiv(problem.dim, columns), cdiv(problem.v_dim, columns)
    carried = Pointer("carried_dk", torch.float32), Pointer("carried_dv", torch.float32)
    weights = Pointer("slab_p", problem.dtype), Pointer("slab_ds", problem.dtype)
    q, k, v, dout, dq, dk, dv = call.views("q", "k", "v", "dout", "dq", "dk", "dv")
    of_rows, of_keys, steps = call.work(tiling._replace(tail=1)), call.work(by_keys), []
    for first in range(0, tiling.tiles, depth):
        tiles = min(depth, tiling.tiles - first)
        slab, lines = (
            Slab(*weights, first, tiles, key_tiles, int(first + tiles == tiling.tiles)),
            tiling.batch_heads * tiles,
        )
        shares = min(key_tiles, cdiv(32 * _FULL, lines))
        kernels = (
            (slab_scores, lines * shares, 3, (q, k, v, dout, LSE, DELTA, slab, shares, *of_rows, step)),
            (slab_dq, lines * of_k, tiling.stages, (k, dq, slab, *of_rows, step, columns)),
            (
                slab_dkdv,
                by_keys.programs * (of_k + of_v),
                tiling.stages,
                (q, dout, dk, dv, carried, slab, *of_keys, step, columns),
            ),
        )
        steps += [
            call.launch(kernel, tiling._replace(programs=programs), *args, call.widths, num_warps=8, num_stages=stages)
            for kernel, programs, stages, args in kernels
        ]
    return steps
