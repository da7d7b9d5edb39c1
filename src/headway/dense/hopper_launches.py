"""The Hopper kernels' launches: their descriptors, and the depths of their pipelines."""

import math
from typing import Any

import torch

from headway.dense import tilings
from headway.dense.kernels import bounded
from headway.dense.kernels.hopper_backward import Depths, hopper_backward
from headway.dense.kernels.hopper_dbias import hopper_dbias
from headway.dense.kernels.hopper_dq import hopper_dq
from headway.dense.kernels.hopper_forward import Pipeline, hopper_forward
from headway.dense.kernels.hopper_short_forward import hopper_short_forward
from headway.dense.kernels.hopper_short_kv_backward import hopper_short_kv_backward
from headway.dense.kernels.hopper_short_q_backward import hopper_short_q_backward
from headway.dense.kernels.turn_values import turn_values
from headway.dense.launch_terms import bias_strides
from headway.dense.operands import DELTA, LSE, SUMS, Operands, taken
from headway.dense.problem import FP8
from headway.dense.tilings import Tiling
from headway.device.arguments import Pointer, Tiles
from headway.device.launch import Launch

_ANY_SIZE = 2**31 - 2**16


def _bounded(call: Operands, *blocks: tuple[str, int, int]) -> tuple[Any, ...]:
    """A descriptor for each `(name, rows, columns)`, as `kernels.bounded` explains, and then all their steps."""
    descriptors, steps = [], []
    for name, rows, columns in blocks:
        strides, dtype = call.outer(name), call.problem.dtype_of(name)
        unit = math.gcd(*strides) or 16
        row = strides[1] or unit  # with one row, any stride will do
        shape = (_ANY_SIZE, _ANY_SIZE, bounded.ROWS.value, call.problem.shape_of(name)[-1])
        descriptors.append(Tiles(name, dtype, shape, (bounded.WRAP - row, unit, row, 1), (1, 1, rows, columns)))
        steps.append(bounded.Steps(strides[0] // unit, row // unit, strides[2] // unit))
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


def turned_tiles(call: Operands) -> Tiling | None:
    """The tiles of the copy of V that the forward needs in fp8."""
    forward = call.plan.forward
    if forward is None or not forward.on_hopper or call.problem.dtype not in FP8:
        return None
    return tilings.key_tiles(call.problem, "turn_values", forward.keys)


def forward(call: Operands, tiling: Tiling, lse: Pointer) -> tuple[Launch, ...]:
    plan, strips, groups, before = call.plan, tiling.rows // 64, tiling.warps // 4, []
    staged = 64 if tiling.lean and strips > 2 else 128  # columns of the output, as shared memory allows
    q, k, v, out, steps = _bounded(
        call,
        ("q", 64, plan.width),
        ("k", tiling.keys, plan.width),
        ("v", tiling.keys, plan.v_width),
        ("out", 64, min(plan.v_width * strips // groups, staged)),
    )
    if turned := turned_tiles(call):
        size, block = plan.v_width * turned.keys, (1, 1, plan.v_width, turned.keys)
        v = Tiles("turned", v.dtype, (1, turned.items, *block[2:]), (size, size, turned.keys, 1), block)
        steps = (*steps[:2], bounded.Steps(0, 0, turned.tiles), steps[3])
        args = (*call.views("v"), Pointer("turned", torch.uint8), *call.work(turned)[:2], turned.keys, call.widths)
        before.append(call.launch(turn_values, turned, *args, num_warps=4))
    args = (q, k, v, out, steps, _bias(call, tiling, 64, tiling.keys), lse, *taken(tiling.contested))
    crowded = groups > 2 and not call.features.fp8
    hold_q = plan.width <= (32 if crowded else 64 if call.features.ranges else 128)
    pipeline = Pipeline(strips, groups, tiling.stages, tiling.anchored, hold_q, tiling.lean)
    return *before, _launch(call, hopper_forward, tiling, *args, *call.work(tiling), pipeline)


def _short(call: Operands, kernel: Any, tiling: Tiling, mode: bool, *args: Any) -> Launch:
    """Registers are shared out among the programs on an SM."""
    strips, registers = (tiling.keys if tiling.by_keys else tiling.rows) // 64, 512 // tiling.residents // 8 * 8
    args = (*args, *call.work(tiling), strips, tiling.stages, mode)
    return call.launch(kernel, tiling, *args, num_warps=4, maxnreg=min(255, registers))


def short_forward(call: Operands, tiling: Tiling, lse: Pointer) -> Launch:
    blocks = (("q", 64), ("k", tiling.keys), ("v", tiling.keys), ("out", 64))
    tensors = _bounded(call, *((*block, call.plan.width) for block in blocks))
    return _short(call, hopper_short_forward, tiling, tiling.anchored, *tensors, lse)


def _folds(call: Operands, tiling: Tiling) -> bool:
    """Whether a backward takes the rows' statistics through its products. With wider heads that gains nothing."""
    return call.plan.width == 32 and tilings.is_plain(call.problem) and not call.features_of(tiling).scaled


def short_backward(call: Operands, tiling: Tiling) -> Launch:
    tensors = _bounded(call, *((name, 64, call.plan.width) for name in ("q", "k", "v", "dout", "dq", "dk", "dv")))
    kernel = hopper_short_kv_backward if tiling.by_keys else hopper_short_q_backward
    return _short(call, kernel, tiling, _folds(call, tiling), *tensors, LSE, DELTA)


def _depths(call: Operands, tiling: Tiling) -> Depths:
    """A second item's values, and then its keys, come early where shared memory has room for them."""
    with_dq, features, width = tiling.kernel == "hopper_backward", call.features_of(tiling), call.plan.width
    if tiling.keys == 64 or (width == 128 and with_dq and features.bias_tiles):
        return Depths(tiling.stages, 1, 1, with_dq, False)
    crowded = (width == 128 and (with_dq or features.bias_tiles)) or (width >= 64 and features.ranges)
    return Depths(tiling.stages, 1 if crowded else 2, 2, with_dq, _folds(call, tiling))


def dkdv(call: Operands, tiling: Tiling) -> Launch:
    plan, depths = call.plan, _depths(call, tiling)
    parts = 128 // tiling.keys  # with only 64 keys, the two groups divide the columns
    tensors = _bounded(
        call,
        ("q", tiling.rows, plan.width),
        ("k", tiling.keys, plan.width // parts),
        ("v", 64, plan.v_width // parts),
        ("dout", tiling.rows, plan.v_width),
        ("dk", 64, plan.width // parts),
        ("dv", 64, plan.v_width // parts),
    )
    sums = SUMS if depths.with_dq else Pointer(None, torch.float32)
    args = (*tensors, _bias(call, tiling, tiling.rows, 64), LSE, DELTA, sums, *taken(tiling.contested))
    return _launch(call, hopper_backward, tiling, *args, *call.work(tiling), depths)


def _by_rows(call: Operands, tiling: Tiling, *more: tuple[str, int, int]) -> tuple[Any, ...]:
    """q, k, v and dout, for a kernel whose groups own rows."""
    width, v_width = call.plan.width, call.plan.v_width
    blocks = ("q", 64, width), ("k", tiling.keys, width), ("v", tiling.keys, v_width), ("dout", 64, v_width)
    return *_bounded(call, *blocks, *more), _bias(call, tiling, 64, tiling.keys)


def dq(call: Operands, tiling: Tiling) -> Launch:
    plan, work = call.plan, call.work(tiling)
    tensors = _by_rows(call, tiling, ("dq", 64, min(plan.width, 128)))
    hold_q = plan.width + plan.v_width <= (64 if work[0].terms else 256)
    args = (*tensors, LSE, DELTA, *taken(tiling.contested), *work, Pipeline(2, 2, tiling.stages, False, hold_q))
    return _launch(call, hopper_dq, tiling, *args)


def dbias(call: Operands, tiling: Tiling) -> Launch:
    problem, shape, (batch, _, scale) = call.problem, call.problem.axes("bias"), call.work(tiling)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(4))
    gradient = Tiles("dbias", problem.dtype, shape, strides, (1, 1, 64, tiling.keys))
    return _launch(call, hopper_dbias, tiling, *_by_rows(call, tiling), gradient, LSE, DELTA, shape, batch, scale)
