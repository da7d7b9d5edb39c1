"""The Hopper kernels' launches: their descriptors, and the depths of their pipelines.

Gluon's modules are imported only as a launch is made, where `can_build` guards against a Triton that lacks them.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from headway.call.problem import FP8
from headway.dense.hopper.forward.transpose_v import transpose_v
from headway.dense.launch.operands import DELTA, LSE, SUMS, Operands, taken
from headway.dense.launch.scores import bias_strides
from headway.dense.tilings import PLAIN, Shape, Tiling, over_heads
from headway.runtime.arguments import Pointer, Tiles
from headway.runtime.launch import Launch
from headway.runtime.sizes import chunks_of

_ANY_SIZE = 2**31 - 2**16
# By width, how many of K and V a plain backward has the registers to hold.
_HELD = {32: 2, 80: 2, 96: 1}


def bounded(name: str, dtype: torch.dtype, strides: tuple[int, ...], dim: int, *block: int) -> tuple[Tiles, Any]:
    """A descriptor as `blocks.tma` explains, and its steps. `strides` are those of entries, rows and heads."""
    from headway.blocks import tma

    unit = math.gcd(*strides) or 16
    row = strides[1] or unit  # with one row, any stride will do
    tiles = Tiles(
        name, dtype, (_ANY_SIZE, _ANY_SIZE, tma.ROWS.value, dim), (tma.WRAP - row, unit, row, 1), (1, 1, *block)
    )
    return tiles, tma.Steps(strides[0] // unit, row // unit, strides[2] // unit)


def _bounded(call: Operands, *blocks: tuple[str, int, int]) -> tuple[Any, ...]:
    """A descriptor for each `(name, rows, columns)`, and then all their steps."""
    problem = call.problem
    pairs = (
        bounded(call.buffer(x), problem.dtype_of(x), call.outer(x), problem.shape_of(x)[-1], *block)
        for x, *block in blocks
    )
    descriptors, steps = zip(*pairs, strict=True)
    return *descriptors, steps


def _halves(columns: int) -> tuple[int, int]:
    return columns // 2, columns // 2


def _chunked(call: Operands, *blocks: tuple[str, int, int], cut: Callable[[int], Any] = chunks_of) -> tuple[Any, ...]:
    """The same for a kernel that takes heads in chunks: each first chunk's descriptor, each second's, and the steps."""
    *firsts, steps = _bounded(call, *((name, rows, cut(columns)[0]) for name, rows, columns in blocks))
    rests = [_bounded(call, (name, rows, x))[0] if (x := sum(cut(n)[1:])) else None for name, rows, n in blocks]
    return *firsts, *rests, steps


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
    from headway.dense.hopper.forward.group import Pipeline
    from headway.dense.hopper.forward.kernel import hopper_forward

    plan, strips, groups = call.plan, tiling.rows // 64, tiling.warps // 4
    staged = tiling.v_width  # columns of the output, as shared memory allows
    if staged == plan.v_width:
        staged = min(staged * strips // groups, 64 if lean and strips > 2 else 128)
    blocks = ("q", 64, tiling.width), ("k", tiling.keys, tiling.width), ("v", tiling.keys, tiling.v_width)
    q, k, v, out, *rests, steps = _chunked(call, *blocks, ("out", 64, staged))
    if copy := transposed_tiles(call):
        size, block = plan.v_width * copy.keys, (1, 1, plan.v_width, copy.keys)
        v = Tiles("v_transposed", v.dtype, (1, copy.work_tiles, *block[2:]), (size, size, copy.keys, 1), block)
        steps = (*steps[:2], steps[2]._replace(entry=0, row=0, head=copy.tiles), steps[3])
    args = (q, k, v, out, *rests, steps, _bias(call, tiling, 64, tiling.keys), call.lse_of(tiling.splits))
    args += taken(tiling.dynamic_schedule)
    hold_q = plan.width <= (32 if groups > 2 and not call.features.fp8 else 64 if call.features.ranges else 128)
    if call.problem.given <= PLAIN and tiling.keys == 64 and groups < 4:  # such tiles leave more registers
        hold_q = tiling.width + tiling.v_width <= (192 if groups == 3 else 320)
    pipeline = Pipeline(strips, groups, tiling.stages, tiling.anchored, hold_q, lean)
    return _launch(call, hopper_forward, tiling, *args, *call.work(tiling), pipeline, contiguous)


def tangents(call: Operands, tiling: Tiling) -> Launch:
    from headway.blocks.kv import with_tangents
    from headway.dense.hopper.forward.group import Pipeline
    from headway.dense.hopper.forward.kernel import hopper_forward

    names = "q", "k", "v", "out", "tq", "tk", "tv", "tout"
    args = (*_bounded(call, *((name, 64, tiling.width) for name in names)), None, call.lse_of(1))
    args += (*taken(tiling.dynamic_schedule), *call.work(tiling), Pipeline(2, 2, tiling.stages, False, False))
    return _launch(call, hopper_forward, tiling, *args, with_tangents)


def _short(call: Operands, kernel: Any, tiling: Tiling, mode: bool, *args: Any) -> Launch:
    """Registers are shared out among the programs on an SM."""
    strips, registers = (tiling.keys if tiling.by_keys else tiling.rows) // 64, 512 // tiling.residents // 8 * 8
    args = (*args, *call.work(tiling), strips, tiling.stages, mode)
    return call.launch(kernel, tiling, *args, num_warps=4, maxnreg=min(255, registers))


def short_forward(call: Operands, tiling: Tiling) -> Launch:
    from headway.dense.hopper.short.forward import hopper_short_forward

    blocks = (("q", 64), ("k", tiling.keys), ("v", tiling.keys), ("out", 64))
    tensors = _chunked(call, *((*block, tiling.width) for block in blocks))
    return _short(call, hopper_short_forward, tiling, tiling.anchored, *tensors, call.lse_of(tiling.splits))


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
    from headway.dense.hopper.backward.order import Pairs

    width, v_width, features, folds = tiling.width, tiling.v_width, call.features_of(tiling), _folds(call, tiling)
    # The next work tile's values, and then its keys, come early where shared memory has room for them.
    large = width == 128 and with_dq
    full = max(width, v_width) > 128 or (large and (tiling.stages > 2 or features.bias_tiles))
    crowded = large or (width > 64 and features.bias_tiles) or (width >= 64 and (features.ranges or folds))
    held = _HELD.get(width, 0) if call.problem.given <= PLAIN and (folds or width > 32) else 0
    depths = Depths(tiling.stages, 1 if full or crowded else 2, 1 if full else 2, with_dq, folds, held)
    inputs = ("q", tiling.rows, width), ("k", tiling.keys, width), ("v", 64, v_width), ("dout", tiling.rows, v_width)
    halved = with_dq and tiling.rows == 64 and width in (32, 64)  # so that each group has a chunk of dQ
    tensors = _chunked(call, *inputs, ("dk", 64, width), ("dv", 64, v_width), cut=_halves if halved else chunks_of)
    sums = SUMS if with_dq else Pointer(None, torch.float32)
    args = (*tensors, _bias(call, tiling, tiling.rows, 64), LSE, DELTA, sums, *taken(tiling.dynamic_schedule))
    return _launch(
        call, hopper_backward, tiling, *args, Pairs(tiling.pairs, tiling.paired_heads), *call.work(tiling), depths
    )


def float32(call: Operands, tiling: Tiling, job: str) -> Launch:
    from headway.dense.hopper.float32.kernel import hopper_float32

    names = {"out": "q q k v out out", "dkdv": "k v q dout dv dk", "dq": "q dout k v dq dq"}[job]
    views: list[Any] = call.views(*names.split())
    if tiling.splits > 1:
        split = call.split(tiling)
        views[4:] = split.second if tiling.by_keys else split.first, split.first
    statistics = (call.lse_of(tiling.splits), Pointer(None, torch.float32)) if job == "out" else (LSE, DELTA)
    sizes = tiling.rows if tiling.by_keys else tiling.keys, tiling.stages, call.widths
    beside = int(tiling in call.plan.backward[1:])
    args = (*(tuple(views[i : i + 2]) for i in (0, 2, 4)), *statistics, *call.work(tiling), beside, job, *sizes)
    return _launch(call, hopper_float32, tiling, *args)


def _by_rows(keys: int, width: int, v_width: int) -> tuple[tuple[str, int, int], ...]:
    """The blocks of q, k, v and dout, for a kernel whose groups own rows."""
    return ("q", 64, width), ("k", keys, width), ("v", keys, v_width), ("dout", 64, v_width)


def dq(call: Operands, tiling: Tiling) -> Launch:
    from headway.dense.hopper.backward.dq import hopper_dq
    from headway.dense.hopper.forward.group import Pipeline

    plan, work = call.plan, call.work(tiling)
    blocks = (
        *_by_rows(tiling.keys, tiling.width, tiling.v_width),
        ("dq", 64, 128 if tiling.width == 256 else tiling.width),
    )
    tensors = *_chunked(call, *blocks), _bias(call, tiling, 64, tiling.keys)
    hold_q = plan.width + plan.v_width <= (64 if work[0].score_args else 256)
    args = (*tensors, LSE, DELTA, *taken(tiling.dynamic_schedule), *work, Pipeline(2, 2, tiling.stages, False, hold_q))
    return _launch(call, hopper_dq, tiling, *args)


def dbias(call: Operands, tiling: Tiling) -> Launch:
    from headway.dense.hopper.backward.dbias import hopper_dbias

    problem, shape, (batch, _, scale) = call.problem, call.problem.axes("bias"), call.work(tiling)
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(4))
    gradient = Tiles("dbias", problem.dtype, shape, strides, (1, 1, 64, tiling.keys))
    tensors = (
        *_bounded(call, *_by_rows(tiling.keys, call.plan.width, call.plan.v_width)),
        _bias(call, tiling, 64, tiling.keys),
    )
    return _launch(call, hopper_dbias, tiling, *tensors, gradient, LSE, DELTA, shape, batch, scale)
