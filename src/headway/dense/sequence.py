"""The kernel launches that carry out a plan, in their order, and the scratch that they need."""

import math
from collections.abc import Collection
from typing import Any

import torch

from headway.blocks.tiles import Features
from headway.blocks.views import View
from headway.call.problem import FP8, Problem
from headway.call.strides import padded_row, padded_strides
from headway.dense.common.combine import combine_splits
from headway.dense.common.dq_sums import dq_from_sums
from headway.dense.common.dsinks import sink_gradient
from headway.dense.common.preprocess import delta_rows
from headway.dense.common.sum_splits import sum_bias_splits, sum_splits
from headway.dense.kernels import KERNELS, PORTABLE_DBIAS
from headway.dense.launch import hopper, masks, portable, stacking
from headway.dense.launch.operands import BIAS_SPLITS, DELTA, LSE, SUMS, Operands, taken
from headway.dense.launch.scores import pointer
from headway.dense.portable.large_bias import Upstream, level_rows
from headway.dense.tilings import Shape, Tiling, over_bias, over_heads, square
from headway.runtime.arguments import Pointer
from headway.runtime.launch import Launch
from headway.runtime.sizes import cdiv

# The kernels that work row by row take this many values at a time. Scratch is padded to whole such tiles.
_ROW_TILE = 4096
# The kernels that join splits read this many at a time.
_DEPTH = 8


def levelled(call: Operands) -> tuple[str, ...]:
    """The buffers that a backward takes as "given_dout" and so on, and `level_rows` copies into scratch."""
    may_be_huge = (call.features.bias and not call.features.short_bias) or call.problem.dtype == torch.float32
    return Upstream._fields if may_be_huge or call.problem.custom else ()


def scratch(call: Operands, backward: bool, given: Collection[str] = ()) -> dict[str, int]:
    """How many values a pass needs in each buffer of its own. `scratch_dtype` has their dtypes."""
    call = call if backward else stacking.as_served(call)
    problem, plan = call.problem, call.plan
    assert plan.forward is not None
    rows = problem.entries * problem.heads * problem.q_size
    sizes = masks.scratch(problem, call.strides["mask"], backward) if "mask" in call.strides else {}
    sizes |= stacking.scratch(call)
    if backward:
        sizes["delta"] = rows
        if levelled(call):
            sizes |= {"dout": rows * padded_row(problem.v_dim, problem.dtype), "lse": rows, "dlse": rows}
        if KERNELS[plan.backward[0].kernel].sums_dq:  # the last tile may overhang
            sizes["sums"] = (rows + plan.backward[0].rows + _ROW_TILE // plan.width) * plan.backward[0].width
        if between := KERNELS[plan.backward[0].kernel].scratch:
            sizes |= between(problem, plan.backward[0])
        if any(tiling.dynamic_schedule for tiling in plan.backward):
            sizes["taken"] = 2
        if "dbias" in given and (splits := _bias_tiling(call).splits) > 1:
            sizes["dbias_splits"] = splits * math.prod(problem.axes("bias"))
    elif copy := hopper.transposed_tiles(call):
        sizes["v_transposed"] = copy.work_tiles * copy.keys * plan.v_width // 4
    for tiling in plan.backward if backward else (plan.forward,):
        if tiling.splits > 1:
            count = tiling.splits * call.split(tiling).rows
            sizes |= {name: count * width for name, width in call.split_columns(tiling).items()}
    return sizes


def scratch_dtype(problem: Problem, name: str) -> torch.dtype:
    if name.endswith("_stacked"):
        own = problem.dtype_of(name.removesuffix("_stacked"))
        return torch.uint8 if own in FP8 else own
    by_first_word = {"dout": problem.dtype, "slab": problem.dtype, "taken": torch.int32, "mask": torch.int32}
    return by_first_word.get(name.partition("_")[0], torch.float32)


def _mask_tables(call: Operands, backward: bool) -> list[Launch]:
    """A backward makes them again. That takes a small share of its time, and spares keeping them."""
    strides = call.strides.get("mask")
    return [] if strides is None else masks.launches(call.problem, strides, backward, call.plan.overlap)


def forward(call: Operands) -> list[Launch]:
    """Splits' rows are in the LSE's order, stacked or not, so they are joined straight into the output."""
    served = stacking.as_served(call)
    tiling, copy = call.plan.forward, hopper.transposed_tiles(served)
    assert tiling is not None
    steps = _mask_tables(served, False) + ([hopper.transpose(served, copy)] if copy else [])
    steps += stacking.copy(call, served, "q") + KERNELS[tiling.kernel].launches(served, tiling)
    return steps + ([_combine_splits(call, tiling)] if tiling.splits > 1 else stacking.copy(call, served, "out"))


def backward(call: Operands, given: Collection[str] = ()) -> list[Launch]:
    """`given` names the buffers that a call may lack: "dlse", "dbias", "dsinks", and captured tensors' sums."""
    problem, plan, steps = call.problem, call.plan, _mask_tables(call, True)
    if levelled(call):
        dout = call.views("dout")[0]._replace(base=Pointer("given_dout", problem.dtype))
        call = Operands(problem, plan, call.strides | {"dout": padded_strides(problem, "dout")}, call.bias)
        steps.append(_level_rows(call, dout, "dlse" in given))
    steps.append(preprocess(call, "dlse" in given))
    steps += [step for tiling in plan.backward for step in KERNELS[tiling.kernel].launches(call, tiling)]
    if KERNELS[plan.backward[0].kernel].sums_dq:
        layout = plan.backward[0].width, plan.backward[0].on_hopper
        steps.append(_by_rows(call, dq_from_sums, SUMS, *call.views("dq"), problem.scale, *layout))
    steps += [_sum_splits(call, tiling) for tiling in plan.backward if tiling.splits > 1]
    if "dbias" in given:
        steps += _dbias(call)
    if slots := tuple(int(name.removeprefix("captured_sums")) for name in given if name.startswith("captured_sums")):
        steps += portable.dcaptured(call, slots)
    if "dsinks" in given:
        args = (pointer(problem, "sinks"), LSE, DELTA, pointer(problem, "dsinks", "sinks"))
        sizes = (problem.entries, problem.heads, problem.q_size, _ROW_TILE)
        steps.append(Launch(sink_gradient, problem.device, (problem.heads,), (*args, *sizes), num_warps=8))
    return steps


def preprocess(call: Operands, has_dlse: bool) -> Launch:
    """It finds each row's delta, and clears the sums of dQ and the counters."""
    buffers, dlse = scratch(call, backward=True), Pointer("dlse" if has_dlse else None, torch.float32, 4)
    sums, (counters, dynamic_schedule) = SUMS if "sums" in buffers else None, taken("taken" in buffers)
    width = call.plan.backward[0].width if sums else 0
    args = (dlse, DELTA, sums, counters, int(has_dlse), dynamic_schedule, call.features.sinks, width)
    return _by_rows(call, delta_rows, *call.views("out", "dout"), *args)


def _level_rows(call: Operands, dout: View, has_dlse: bool) -> Launch:
    """Keys are seldom read. Tiles of few of them leave the registers for many programs to copy at once."""
    rows = (Pointer(name, torch.float32, 4) for name in ("given_lse", "given_dlse" if has_dlse else None))
    copies = Upstream(call.views("dout")[0], LSE, Pointer("dlse", torch.float32, 4))
    tiling = over_heads(call.problem, Shape("level_rows", square(call.problem)[0], 16, 4, 1), by_keys=False)
    args = (*call.views("q", "k"), Upstream(dout, *rows), copies, int(has_dlse), *call.work(tiling))
    return portable.tiled(call, level_rows, tiling, *args)


def _bias_tiling(call: Operands) -> Tiling:
    """The plan does not know the bias's strides, which may keep it from TMA and so from the Hopper kernel."""
    tiling = call.plan.bias_backward
    assert tiling is not None
    if tiling.on_hopper and not call.features_of(tiling).bias_tiles:
        return over_bias(call.problem, Shape(PORTABLE_DBIAS.name, *square(call.problem)))
    return tiling


def _dbias(call: Operands) -> list[Launch]:
    problem, tiling = call.problem, _bias_tiling(call)
    steps = KERNELS[tiling.kernel].launches(call, tiling)
    if tiling.splits > 1:
        size, buffers = math.prod(problem.axes("bias")), (BIAS_SPLITS, pointer(problem, "dbias", "bias"))
        args = (*buffers, size, tiling.splits, _ROW_TILE // 64, 64, call.plan.overlap)
        steps.append(_small(call, sum_bias_splits, cdiv(size, _ROW_TILE // 64), *args))
    return steps


def combining_depth(tiling: Tiling, v_width: int) -> int:
    """Where there are many splits there are few rows, and the time goes in waiting for each read.

    Where there are two, there may be many rows, and it would go in the instructions for splits that are not there.
    """
    if tiling.splits > 2 * _DEPTH:
        return min(64, 2 * _ROW_TILE // v_width)
    return 2 if tiling.splits == 2 else _DEPTH


def _combine_splits(call: Operands, tiling: Tiling) -> Launch:
    problem, split, depth = call.problem, call.split(tiling), combining_depth(tiling, call.plan.v_width)
    features = Features(False, False, True, sinks=call.features.sinks, overlap=call.plan.overlap)
    features = features._replace(bias=call.features.bias, short_bias=call.features.short_bias)
    features, rows = features._replace(max_score=problem.max_score), 2 * _ROW_TILE // max(4, depth) // call.plan.v_width
    score_args = call.work(tiling)[0].score_args if features.sinks or features.bias else None
    args = (split, *call.views("out"), call.lse_of(1), score_args, problem.heads, problem.q_size, rows, depth)
    return _small(call, combine_splits, cdiv(split.rows, rows), *args, call.widths, features)


def _sum_splits(call: Operands, tiling: Tiling) -> Launch:
    problem, split = call.problem, call.split(tiling)
    rows = 2 * _ROW_TILE // _DEPTH // max(call.plan.width, call.plan.v_width)
    if tiling.by_keys:
        results: tuple[Any, ...] = (*call.views("dk", "dv"), problem.kv_heads)
    else:
        results = (*call.views("dq"), None, problem.heads)
    args = (split, *results, rows, _DEPTH, call.widths, call.plan.overlap)
    return _small(call, sum_splits, cdiv(split.rows, rows), *args)


def _by_rows(call: Operands, kernel: Any, *first_args: Any) -> Launch:
    problem, rows = call.problem, _ROW_TILE // call.plan.width
    count = problem.entries * problem.heads * problem.q_size
    args = (*first_args, count, problem.heads, problem.q_size, rows, call.widths, call.plan.overlap)
    return _small(call, kernel, cdiv(count, rows), *args)


def _small(call: Operands, kernel: Any, programs: int, *args: Any) -> Launch:
    return Launch(kernel, call.problem.device, (programs,), args, num_warps=4, launch_pdl=call.plan.overlap)
