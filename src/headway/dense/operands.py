"""A call's tensors and options as the kernels take them. Buffers are named as `headway.functional`'s arguments are."""

from typing import Any

import torch

from headway.dense import launch_terms
from headway.dense.kernels.parts import Split
from headway.dense.kernels.tiles import Batch, Features, Order
from headway.dense.kernels.views import View, Widths
from headway.dense.launch_terms import BiasLayout
from headway.dense.options import FAR, INDICES
from headway.dense.plan import Plan
from headway.dense.problem import FP8, Problem
from headway.dense.strides import outer_strides
from headway.dense.tilings import Tiling
from headway.device.arguments import Long, Pointer
from headway.device.launch import Launch

Strides = dict[str, tuple[int, ...]]

LSE, DELTA, SUMS = Pointer("lse", torch.float32, 4), Pointer("delta", torch.float32, 4), Pointer("sums", torch.float32)


def taken(contested: bool) -> tuple[Pointer, int]:
    """The counters from which a persistent kernel's programs take their items, and whether they do."""
    return Pointer("taken" if contested else None, torch.int32, 4), int(contested)


class Operands:
    """For tensors with the given strides, all of which a kernel can address."""

    def __init__(self, problem: Problem, plan: Plan, strides: Strides, bias: BiasLayout | None = None) -> None:
        self.problem, self.plan, self.strides, self.bias = problem, plan, strides, bias
        self.widths = Widths(problem.dim, plan.width, problem.v_dim, plan.v_width)
        self.features = launch_terms.features(problem, bias, plan.native_fp8)

    def features_of(self, tiling: Tiling) -> Features:
        """The sinks join a split forward's rows only once those are whole."""
        features = self.features._replace(overlap=self.plan.overlap)
        if tiling.on_hopper:
            features = launch_terms.on_hopper(self.problem, features, self.bias if tiling.bias_tiles else None)
        return features if tiling.splits == 1 else features._replace(split=True, sinks=False)

    def parts(self, tiling: Tiling) -> tuple[int, dict[str, int]]:
        """The rows in each part of a split kernel's results, and the columns of each result."""
        problem, plan = self.problem, self.plan
        if tiling.by_keys:
            columns = {"dk_parts": plan.width, "dv_parts": plan.v_width}
            return problem.entries * problem.kv_heads * problem.kv_size, columns
        columns = {"dq_parts": plan.width}
        if tiling is plan.forward:
            columns = {"out_parts": plan.v_width, "lse_parts": 2 if self.features.bias else 1}
        return problem.entries * problem.heads * problem.q_size, columns

    def split(self, tiling: Tiling) -> Split:
        count, columns = self.parts(tiling)
        first, second = (Pointer(name, torch.float32) for name in [*columns, None][:2])
        return Split(tiling.splits, tiling.teams, tiling.rounds, count, first, second)

    def work(self, tiling: Tiling) -> tuple[Batch, Order, float]:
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
        split = self.split(tiling) if tiling.splits > 1 else ()
        return batch, Order(tiling.lanes, tiling.tiles, tiling.tail, split), problem.scale

    def outer(self, name: str) -> tuple[int, ...]:
        return outer_strides(self.problem, name, self.strides[name])

    def views(self, *names: str) -> list[View]:
        dtypes = (torch.uint8 if dtype in FP8 else dtype for dtype in map(self.problem.dtype_of, names))
        return [
            View(Pointer(name, dtype), *(Long(stride, 16 // dtype.itemsize) for stride in self.outer(name)))
            for name, dtype in zip(names, dtypes, strict=True)
        ]

    def launch(self, kernel: Any, tiling: Tiling, *args: Any, **options: int) -> Launch:
        """A kernel whose last argument is its features."""
        features = self.features_of(tiling)
        # Fused into one FMA, scaling and subtracting the top would no longer leave exactly 0 of the largest score.
        options["enable_fp_fusion"] = not features.scaled
        options["launch_pdl"] = features.overlap
        return Launch(kernel, self.problem.device, (tiling.programs,), (*args, features), **options)
