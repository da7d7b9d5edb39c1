"""The portable kernels' launches."""

from typing import Any

import torch

from headway.blocks.score_mod import score_mods
from headway.call.custom.bounds import safe_indices
from headway.call.custom.program import parse
from headway.call.custom.source import captured_argument, gradient_functions
from headway.call.problem import Problem
from headway.dense.launch.operands import BIAS_SPLITS, DELTA, LSE, Operands
from headway.dense.launch.scores import pointer
from headway.dense.portable.dbias import bias_gradient
from headway.dense.portable.dcaptured import captured_gradients
from headway.dense.portable.dkdv import portable_dkdv
from headway.dense.portable.dq import portable_dq
from headway.dense.portable.forward import portable_forward
from headway.dense.portable.tangents import portable_tangents
from headway.dense.tilings import Shape, Tiling, over_heads, square
from headway.runtime.arguments import Pointer
from headway.runtime.launch import Launch
from headway.runtime.tensors import Blank


def tiled(call: Operands, kernel: Any, tiling: Tiling, *args: Any, own_gain: bool = False) -> Launch:
    sizes = (tiling.rows, tiling.keys, call.widths)
    return call.launch(
        kernel, tiling, *args, *sizes, own_gain=own_gain, num_warps=tiling.warps, num_stages=tiling.stages
    )


def forward(call: Operands, tiling: Tiling) -> Launch:
    return tiled(
        call,
        portable_forward,
        tiling,
        *call.views("q", "k", "v", "out"),
        call.lse_of(tiling.splits),
        *call.work(tiling),
    )


def tangents(call: Operands, tiling: Tiling) -> Launch:
    views = call.views("q", "k", "v", "out", "tq", "tk", "tv", "tout")
    return tiled(call, portable_tangents, tiling, *views, *call.lse_of(1), *call.work(tiling))


def _inputs(call: Operands) -> tuple[Any, ...]:
    return *call.views("q", "k", "v", "dout"), LSE, DELTA


def dkdv(call: Operands, tiling: Tiling) -> Launch:
    return tiled(call, portable_dkdv, tiling, *_inputs(call), *call.views("dk", "dv"), *call.work(tiling))


def dq(call: Operands, tiling: Tiling) -> Launch:
    return tiled(call, portable_dq, tiling, *_inputs(call), *call.views("dq"), *call.work(tiling))


def dbias(call: Operands, tiling: Tiling) -> Launch:
    problem, (batch, _, scale) = call.problem, call.work(tiling)
    gradient = pointer(problem, "dbias", "bias") if tiling.splits == 1 else BIAS_SPLITS
    return tiled(
        call, bias_gradient, tiling, *_inputs(call), gradient, problem.axes("bias"), batch, scale, own_gain=True
    )


def units_of(problem: Problem) -> float:
    """A deterministic gradient's largest term, as an integer of which all its terms together cannot overflow."""
    assert problem.custom is not None
    terms = (
        problem.entries * problem.heads * problem.q_size * problem.kv_size * len(parse(problem.custom.text)[0].slopes)
    )
    return 2.0 ** (62 - terms.bit_length())


def sums_dtype(problem: Problem) -> torch.dtype:
    """In which the kernel adds up a captured tensor's gradient."""
    return torch.int64 if problem.deterministic else torch.float64 if problem.dtype == torch.float32 else torch.float32


def dcaptured(call: Operands, slots: tuple[int, ...]) -> list[Launch]:
    problem, custom = call.problem, call.problem.custom
    assert custom is not None
    tiling = over_heads(problem, Shape("captured_gradients", *square(problem)), by_keys=False)
    blanks = {i: Blank.of(custom.captured[i].shape, sums_dtype(problem), problem.device) for i in slots}
    sums = tuple(captured_argument(f"captured_sums{i}", x.dtype, x.shape, x.strides) for i, x in blanks.items())
    args = (*_inputs(call), sums, Pointer("peaks", torch.int32, 4), units_of(problem), *call.work(tiling))
    functions = score_mods(problem.given), gradient_functions(parse(custom.text)[0], safe_indices(problem), slots)
    stages = ("peak", "whole") if problem.deterministic else ("float",)
    return [tiled(call, captured_gradients, tiling, *args, stage, *functions) for stage in stages]
