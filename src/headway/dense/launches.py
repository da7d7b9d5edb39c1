"""The kernel launches that carry out a plan. Buffers are named as `headway.functional`'s arguments are."""

import math
from collections.abc import Collection
from typing import Any

import torch

from headway.dense import launch_terms
from headway.dense.kernels import bounded
from headway.dense.kernels.dbias import bias_gradient
from headway.dense.kernels.delta import delta_rows
from headway.dense.kernels.dq_sums import dq_from_sums
from headway.dense.kernels.dsinks import sink_gradient
from headway.dense.kernels.hopper_backward import hopper_backward
from headway.dense.kernels.hopper_forward import Pipeline, hopper_forward
from headway.dense.kernels.merge_parts import merge_parts
from headway.dense.kernels.parts import Split
from headway.dense.kernels.portable_dkdv import portable_dkdv
from headway.dense.kernels.portable_dq import portable_dq
from headway.dense.kernels.portable_forward import portable_forward
from headway.dense.kernels.sum_parts import sum_parts
from headway.dense.kernels.tiles import Batch, Features, Order
from headway.dense.kernels.views import View, Widths
from headway.dense.launch_terms import BiasLayout, pointer
from headway.dense.options import FAR, INDICES
from headway.dense.plan import Plan
from headway.dense.problem import FP8, Problem
from headway.dense.strides import outer_strides
from headway.dense.tilings import Tiling
from headway.device.arguments import Long, Pointer, Tiles
from headway.device.launch import Launch
from headway.device.sizes import cdiv

Strides = dict[str, tuple[int, ...]]

# The kernels that work row by row take this many values at a time. Scratch is padded to whole such tiles.
_ROW_TILE = 4096
_LSE, _DELTA = Pointer("lse", torch.float32, 4), Pointer("delta", torch.float32, 4)
_ANY_SIZE = 2**31 - 2**16
_SUMS = Pointer("sums", torch.float32)
# The kernels that join parts read this many at a time.
_DEPTH = 8


class Launches:
    """Builds the launches for tensors with the given strides, all of which a kernel can address."""

    def __init__(self, problem: Problem, plan: Plan, strides: Strides, bias: BiasLayout | None = None) -> None:
        self.problem, self.plan, self.strides, self.bias = problem, plan, strides, bias
        self.widths = Widths(problem.dim, plan.width, problem.v_dim, plan.v_width)
        self.features = launch_terms.features(problem, bias, plan.native_fp8)

    def scratch(self, backward: bool) -> dict[str, int]:
        """How many float32 values a pass needs in each buffer of its own."""
        problem, plan = self.problem, self.plan
        assert plan.forward is not None
        rows, sizes = problem.entries * problem.heads * problem.q_size, {}
        if backward:
            sizes["delta"] = rows
            if plan.backward[0].on_hopper:  # the last tile may overhang
                sizes["sums"] = cdiv((rows + plan.backward[0].rows) * plan.width, _ROW_TILE) * _ROW_TILE
        for tiling in plan.backward if backward else (plan.forward,):
            if tiling.splits > 1:
                count, columns = self._parts(tiling)
                sizes |= {name: tiling.splits * count * width for name, width in columns.items()}
        return sizes

    def _parts(self, tiling: Tiling) -> tuple[int, dict[str, int]]:
        """The rows in each part of a split kernel's results, and the columns of each result."""
        problem, plan = self.problem, self.plan
        if tiling.by_keys:
            return problem.entries * problem.kv_heads * problem.kv_size, {
                "dk_parts": plan.width,
                "dv_parts": plan.v_width,
            }
        columns = {"out_parts": plan.v_width, "lse_parts": 1} if tiling is plan.forward else {"dq_parts": plan.width}
        return problem.entries * problem.heads * problem.q_size, columns

    def _split(self, tiling: Tiling) -> Split:
        count, columns = self._parts(tiling)
        first, second = (Pointer(name, torch.float32) for name in [*columns, None][:2])
        return Split(tiling.splits, count, first, second)

    def forward(self) -> tuple[Launch, ...]:
        problem, tiling = self.problem, self.plan.forward
        assert tiling is not None
        lse = _LSE if tiling.splits == 1 else Pointer("lse_parts", torch.float32, 4)
        if tiling.on_hopper:
            main = self._hopper_forward(tiling, lse)
        else:
            main = self._portable(portable_forward, tiling, *self._views("q", "k", "v", "out"), lse)
        if tiling.splits == 1:
            return (main,)
        split, rows = self._split(tiling), 2 * _ROW_TILE // _DEPTH // self.plan.v_width
        features = Features(False, False, True, sinks=self.features.sinks)
        terms = self._work(tiling)[0].terms if features.sinks else None
        args = (split, *self._views("out"), _LSE, terms, problem.heads, problem.q_size, rows, _DEPTH, self.widths)
        return main, Launch(merge_parts, problem.device, (cdiv(split.rows, rows),), (*args, features), num_warps=4)

    def _hopper_forward(self, tiling: Tiling, lse: Pointer) -> Launch:
        plan = self.plan
        tensors = self._bounded(
            ("q", 64, plan.width),
            ("k", tiling.keys, plan.width),
            ("v", tiling.keys, plan.v_width),
            ("out", 64, min(plan.v_width, 128)),
        )
        taken = Pointer("taken" if tiling.contested else None, torch.int32, 4)
        hold_q = plan.width <= (64 if self.features.ranges else 128)
        pipeline = Pipeline(tiling.rows // 64, tiling.stages, tiling.anchored, hold_q)
        return self._hopper(hopper_forward, tiling, (*tensors, lse, taken, int(tiling.contested)), pipeline)

    def backward(self, given: Collection[str] = ()) -> tuple[Launch, ...]:
        """`given` names the buffers that a call may lack: "dlse", "dbias" and "dsinks"."""
        problem, has_dlse = self.problem, "dlse" in given
        dlse = Pointer("dlse" if has_dlse else None, torch.float32, 4)
        sums = _SUMS if self.plan.backward[0].on_hopper else None
        flags = (int(has_dlse), self.features.sinks)
        steps = [self._by_rows(delta_rows, *self._views("out", "dout"), dlse, _DELTA, sums, *flags)]
        inputs = (*self._views("q", "k", "v", "dout"), _LSE, _DELTA)
        if sums is None:
            dkdv, dq = self.plan.backward
            steps.append(self._portable(portable_dkdv, dkdv, *inputs, *self._views("dk", "dv")))
            steps.append(self._portable(portable_dq, dq, *inputs, *self._views("dq")))
        else:
            steps += self._hopper_backward()
        steps += [self._sum_parts(tiling) for tiling in self.plan.backward if tiling.splits > 1]
        if "dbias" in given:
            tiling = self.plan.bias_backward
            assert tiling is not None
            batch, _, scale = self._work(tiling)
            args = (*inputs, pointer(problem, "dbias", "bias"), problem.axes("bias"), batch, scale)
            args += (tiling.rows, tiling.keys, self.widths, self.features)
            steps.append(self._tiled(bias_gradient, tiling, args, num_warps=tiling.warps, num_stages=tiling.stages))
        if "dsinks" in given:
            args = (pointer(problem, "sinks"), _LSE, _DELTA, pointer(problem, "dsinks", "sinks"))
            args += (problem.entries, problem.heads, problem.q_size, _ROW_TILE)
            steps.append(Launch(sink_gradient, problem.device, (problem.heads,), args, num_warps=8))
        return tuple(steps)

    def _sum_parts(self, tiling: Tiling) -> Launch:
        problem, split = self.problem, self._split(tiling)
        rows = 2 * _ROW_TILE // _DEPTH // max(self.plan.width, self.plan.v_width)
        if tiling.by_keys:
            results: tuple[Any, ...] = (*self._views("dk", "dv"), problem.kv_heads, problem.kv_size)
        else:
            results = (*self._views("dq"), None, problem.heads, problem.q_size)
        args = (split, *results, rows, _DEPTH, self.widths)
        return Launch(sum_parts, problem.device, (cdiv(split.rows, rows),), args, num_warps=4)

    def _features(self, tiling: Tiling) -> Features:
        """The sinks join a split forward's rows only once those are whole."""
        return self.features if tiling.splits == 1 else self.features._replace(split=True, sinks=False)

    def _hopper_backward(self) -> tuple[Launch, Launch]:
        plan = self.plan
        (tiling,) = plan.backward
        parts = 128 // tiling.keys  # with only 64 keys, the two groups divide the columns
        tensors = self._bounded(
            ("q", tiling.rows, plan.width),
            ("k", tiling.keys, plan.width // parts),
            ("v", 64, plan.v_width // parts),
            ("dout", tiling.rows, plan.v_width),
            ("dk", 64, plan.width // parts),
            ("dv", 64, plan.v_width // parts),
        )
        return (
            self._hopper(hopper_backward, tiling, (*tensors, _LSE, _DELTA, _SUMS), tiling.stages),
            self._by_rows(dq_from_sums, _SUMS, *self._views("dq"), self.problem.scale),
        )

    def _portable(self, kernel: Any, tiling: Tiling, *tensors: Any) -> Launch:
        args = (*tensors, *self._work(tiling), tiling.rows, tiling.keys, self.widths, self._features(tiling))
        return self._tiled(kernel, tiling, args, num_warps=tiling.warps, num_stages=tiling.stages)

    def _hopper(self, kernel: Any, tiling: Tiling, tensors: tuple[Any, ...], pipeline: Any) -> Launch:
        # The loading warp takes the place of a whole group. Registers start evenly shared, and then move from it.
        registers = 65536 // (32 * tiling.warps + 128) // 8 * 8
        args = (*tensors, *self._work(tiling), pipeline, self._features(tiling))
        return self._tiled(kernel, tiling, args, num_warps=4, maxnreg=registers)

    def _tiled(self, kernel: Any, tiling: Tiling, args: tuple[Any, ...], **options: int) -> Launch:
        # Fused into one FMA, scaling and subtracting the top would no longer leave exactly 0 of the largest score.
        fuse = not self.features.scaled
        return Launch(kernel, self.problem.device, (tiling.programs,), args, enable_fp_fusion=fuse, **options)

    def _by_rows(self, kernel: Any, *first_args: Any) -> Launch:
        problem, rows = self.problem, _ROW_TILE // self.plan.width
        count = problem.entries * problem.heads * problem.q_size
        args = (*first_args, count, problem.heads, problem.q_size, rows, self.widths)
        return Launch(kernel, problem.device, (cdiv(count, rows),), args, num_warps=4)

    def _work(self, tiling: Tiling) -> tuple[Batch, Order, float]:
        problem, options = self.problem, self.problem.options
        indices = [(name, problem.extra(name)) for name in INDICES]
        pointers = [Pointer(None, torch.int32, 4) if x is None else Pointer(name, x[1], 4) for name, x in indices]
        given = [int(x is not None) for _, x in indices[2:]]
        terms = launch_terms.terms(problem, self.features, self.bias, by_keys=tiling.by_keys)
        offset = options.offset or 0
        low = -2 * FAR if options.left is None else offset - options.left
        high = 2 * FAR if options.right is None else offset + options.right
        align_ends = int(options.offset is None and not given[2])
        sizes = (problem.sequences, problem.heads, problem.heads // problem.kv_heads, problem.q_size, problem.kv_size)
        batch = Batch(*sizes, Long(low), Long(high), align_ends, *pointers, *[*given, terms])
        split = self._split(tiling) if tiling.splits > 1 else ()
        return batch, Order(tiling.lanes, tiling.tiles, tiling.tail, split), problem.scale

    def _views(self, *names: str) -> list[View]:
        dtypes = (torch.uint8 if dtype in FP8 else dtype for dtype in map(self.problem.dtype_of, names))
        return [
            View(Pointer(name, dtype), *(Long(stride, 16 // dtype.itemsize) for stride in self._outer(name)))
            for name, dtype in zip(names, dtypes, strict=True)
        ]

    def _outer(self, name: str) -> tuple[int, ...]:
        return outer_strides(self.problem, name, self.strides[name])

    def _bounded(self, *blocks: tuple[str, int, int]) -> tuple[Any, ...]:
        """A descriptor for each `(name, rows, columns)`, as `kernels.bounded` explains, and then all their steps."""
        descriptors, steps = [], []
        for name, rows, columns in blocks:
            strides = self._outer(name)
            unit = math.gcd(*strides) or 8
            row = strides[1] or unit  # with one row, any stride will do
            shape = (_ANY_SIZE, _ANY_SIZE, bounded.ROWS.value, self.problem.shape_of(name)[-1])
            descriptors.append(
                Tiles(name, self.problem.dtype, shape, (bounded.WRAP - row, unit, row, 1), (1, 1, rows, columns))
            )
            steps.append(bounded.Steps(strides[0] // unit, row // unit, strides[2] // unit))
        return *descriptors, tuple(steps)
