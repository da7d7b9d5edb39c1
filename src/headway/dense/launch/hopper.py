"""The Hopper kernels' launches: their descriptors, and the depths of their pipelines.

Gluon's modules are imported only as a launch is made, where `can_build` guards against a Triton that lacks them.
"""

import math
from typing import Any

import torch

from headway.call.problem import FP8
from headway.dense.hopper.forward.transpose_v import transpose_v
from headway.dense.launch.operands import DELTA, LSE, SUMS, Operands, lse_of, taken
from headway.dense.launch.scores import bias_strides
from headway.dense.tilings import Shape, Tiling, over_heads
from headway.runtime.arguments import Pointer, Tiles
from headway.runtime.launch import Launch

_ANY_SIZE = 2**31 - 2**16


def _bounded(call: Operands, *blocks: tuple[str, int, int]) -> tuple[Any, ...]:
    """A descriptor for each `(name, rows, columns)`, as `blocks.tma` explains, and then all their steps."""
    from headway.blocks import tma

    descriptors, steps = [], []
    for name, rows, columns in blocks:
        strides, dtype = call.outer(name), call.problem.dtype_of(name)
        unit = math.gcd(*strides) or 16
        row = strides[1] or unit  # with one row, any stride will do
        shape = (_ANY_SIZE, _ANY_SIZE, tma.ROWS.value, call.problem.shape_of(name)[-1])
        descriptors.append(Tiles(name, dtype, shape, (tma.WRAP - row, unit, row, 1), (1, 1, rows, columns)))
        steps.append(tma.Steps(strides[0] // unit, row // unit, strides[2] // unit))
    return *descriptors, tuple(steps)


def _bias(call: Operands, tiling: Tiling, rows: int, keys: int) -> Tiles | None:
    if call.bias is None or not call.features_of(tiling).bias_tiles:
        return None
    pairs = list(zip(call.problem.axes("bias"), bias_strides(call.problem, call.bias), strict=True))
    shape, strides = tuple(size if stride else 1 for size, stride in pairs), tuple(stride or 8 for _, stride in pairs)
    return Tiles("bias", call.problem.dtype, shape, strides, (1, 1, rows, keys))


def _launch(call: Operands, kernel: Any, tiling: Tiling, *args: Any) -> Launch:
    # The loading warp takes the place of a whole group. Registers start evenly shared, and then move from it.
    return call.launch(kernel, tiling, *args, num_warps=4, maxnreg=65536 // (32 * tiling.warps + 128) // 8 * 8)


def transposed_tiles(call: Operands) -> Tiling | None:
    """The tiles of the copy of V that the forward needs in fp8."""
    forward = call.plan.forward
    if forward is None or not forward.on_hopper or call.problem.dtype not in FP8:
        return None
    return over_heads(call.problem, Shape("transpose_v", 0, forward.keys, 4, 1), by_keys=True)


def transpose(call: Operands, tiles: Tiling) -> Launch:
    args = (*call.views("v"), Pointer("v_transposed", torch.uint8), *call.work(tiles)[:2], tiles.keys, call.widths)
    return call.launch(transpose_v, tiles, *args, num_warps=4)


def forward(call: Operands, tiling: Tiling, lean: bool = False) -> Launch:
    from headway.blocks.kv import contiguous
    from headway.dense.hopper.forward.kernel import Pipeline, hopper_forward

    plan, strips, groups = call.plan, tiling.rows // 64, tiling.warps // 4
    staged = 64 if lean and strips > 2 else 128  # columns of the output, as shared memory allows
    q, k, v, out, steps = _bounded(
        call,
        ("q", 64, plan.width),
        ("k", tiling.keys, plan.width),
        ("v", tiling.keys, plan.v_width),
        ("out", 64, min(plan.v_width * strips // groups, staged)),
    )
    if copy := transposed_tiles(call):
        size, block = plan.v_width * copy.keys, (1, 1, plan.v_width, copy.keys)
        v = Tiles("v_transposed", v.dtype, (1, copy.work_tiles, *block[2:]), (size, size, copy.keys, 1), block)
        steps = (*steps[:2], steps[2]._replace(entry=0, row=0, head=copy.tiles), steps[3])
    args = (q, k, v, out, steps, _bias(call, tiling, 64, tiling.keys), lse_of(tiling), *taken(tiling.dynamic_schedule))
    crowded = groups > 2 and not call.features.fp8
    hold_q = plan.width <= (32 if crowded else 64 if call.features.ranges else 128)
    pipeline = Pipeline(strips, groups, tiling.stages, tiling.anchored, hold_q, lean)
    return _launch(call, hopper_forward, tiling, *args, *call.work(tiling), pipeline, contiguous)


def _short(call: Operands, kernel: Any, tiling: Tiling, mode: bool, *args: Any) -> Launch:
    """Registers are shared out among the programs on an SM."""
    strips, registers = (tiling.keys if tiling.by_keys else tiling.rows) // 64, 512 // tiling.residents // 8 * 8
    args = (*args, *call.work(tiling), strips, tiling.stages, mode)
    return call.launch(kernel, tiling, *args, num_warps=4, maxnreg=min(255, registers))


def short_forward(call: Operands, tiling: Tiling) -> Launch:
    from headway.dense.hopper.short.forward import hopper_short_forward

    blocks = (("q", 64), ("k", tiling.keys), ("v", tiling.keys), ("out", 64))
    tensors = _bounded(call, *((*block, call.plan.width) for block in blocks))
    return _short(call, hopper_short_forward, tiling, tiling.anchored, *tensors, lse_of(tiling))


def _folds(call: Operands, tiling: Tiling) -> bool:
    return tiling.folded and not call.features_of(tiling).scaled


def short_backward(call: Operands, tiling: Tiling) -> Launch:
    from headway.dense.hopper.short.kv_backward import hopper_short_kv_backward
    from headway.dense.hopper.short.q_backward import hopper_short_q_backward

    tensors = _bounded(call, *((name, 64, call.plan.width) for name in ("q", "k", "v", "dout", "dq", "dk", "dv")))
    kernel = hopper_short_kv_backward if tiling.by_keys else hopper_short_q_backward
    return _short(call, kernel, tiling, _folds(call, tiling), *tensors, LSE, DELTA)


def dkdv(call: Operands, tiling: Tiling, with_dq: bool = False) -> Launch:
    from headway.dense.hopper.backward.kernel import Depths, hopper_backward

    plan, features = call.plan, call.features_of(tiling)
    # The next work tile's values, and then its keys, come early where shared memory has room for them.
    full = tiling.keys == 64 or (plan.width == 128 and with_dq and features.bias_tiles)
    crowded = (plan.width == 128 and (with_dq or features.bias_tiles)) or (plan.width >= 64 and features.ranges)
    depths = Depths(tiling.stages, 1 if full or crowded else 2, 1 if full else 2, with_dq, _folds(call, tiling))
    shares = 128 // tiling.keys  # with only 64 keys, the two groups divide the columns
    tensors = _bounded(
        call,
        ("q", tiling.rows, plan.width),
        ("k", tiling.keys, plan.width // shares),
        ("v", 64, plan.v_width // shares),
        ("dout", tiling.rows, plan.v_width),
        ("dk", 64, plan.width // shares),
        ("dv", 64, plan.v_width // shares),
    )
    sums = SUMS if with_dq else Pointer(None, torch.float32)
    args = (*tensors, _bias(call, tiling, tiling.rows, 64), LSE, DELTA, sums, *taken(tiling.dynamic_schedule))
    return _launch(call, hopper_backward, tiling, *args, *call.work(tiling), depths)


def _by_rows(call: Operands, tiling: Tiling, *more: tuple[str, int, int]) -> tuple[Any, ...]:
    """q, k, v and dout, for a kernel whose groups own rows."""
    width, v_width = call.plan.width, call.plan.v_width
    blocks = ("q", 64, width), ("k", tiling.keys, width), ("v", tiling.keys, v_width), ("dout", 64, v_width)
    return *_bounded(call, *blocks, *more), _bias(call, tiling, 64, tiling.keys)


def dq(call: Operands, tiling: Tiling) -> Launch:
    from headway.dense.hopper.backward.dq import hopper_dq
    from headway.dense.hopper.forward.kernel import Pipeline

    plan, work = call.plan, call.work(tiling)
    tensors = _by_rows(call, tiling, ("dq", 64, min(plan.width, 128)))
    hold_q = plan.width + plan.v_width <= (64 if work[0].score_args else 256)
    args = (*tensors, LSE, DELTA, *taken(tiling.dynamic_schedule), *work, Pipeline(2, 2, tiling.stages, False, hold_q))
    return _launch(call, hopper_dq, tiling, *args)


def dbias(call: Operands, tiling: Tiling) -> Launch:
    from headway.dense.hopper.backward.dbias import hopper_dbias

    problem, shape, (batch, _, scale) = call.problem, call.problem.axes("bias"), call.work(tiling)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(4))
    gradient = Tiles("dbias", problem.dtype, shape, strides, (1, 1, 64, tiling.keys))
    return _launch(call, hopper_dbias, tiling, *_by_rows(call, tiling), gradient, LSE, DELTA, shape, batch, scale)
