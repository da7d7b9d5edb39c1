"""The portable kernels' launches."""

from typing import Any

from headway.dense.launch.operands import BIAS_SPLITS, DELTA, LSE, Operands, lse_of
from headway.dense.launch.scores import pointer
from headway.dense.portable.dbias import bias_gradient
from headway.dense.portable.dkdv import portable_dkdv
from headway.dense.portable.dq import portable_dq
from headway.dense.portable.forward import portable_forward
from headway.dense.tilings import Tiling
from headway.runtime.launch import Launch


def tiled(call: Operands, kernel: Any, tiling: Tiling, *args: Any) -> Launch:
    sizes = (tiling.rows, tiling.keys, call.widths)
    return call.launch(kernel, tiling, *args, *sizes, num_warps=tiling.warps, num_stages=tiling.stages)


def forward(call: Operands, tiling: Tiling) -> Launch:
    return tiled(call, portable_forward, tiling, *call.views("q", "k", "v", "out"), lse_of(tiling), *call.work(tiling))


def _inputs(call: Operands) -> tuple[Any, ...]:
    return *call.views("q", "k", "v", "dout"), LSE, DELTA


def dkdv(call: Operands, tiling: Tiling) -> Launch:
    return tiled(call, portable_dkdv, tiling, *_inputs(call), *call.views("dk", "dv"), *call.work(tiling))


def dq(call: Operands, tiling: Tiling) -> Launch:
    return tiled(call, portable_dq, tiling, *_inputs(call), *call.views("dq"), *call.work(tiling))


def dbias(call: Operands, tiling: Tiling) -> Launch:
    problem, (batch, _, scale) = call.problem, call.work(tiling)
    gradient = pointer(problem, "dbias", "bias") if tiling.splits == 1 else BIAS_SPLITS
    return tiled(call, bias_gradient, tiling, *_inputs(call), gradient, problem.axes("bias"), batch, scale)
