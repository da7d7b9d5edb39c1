"""A call's tensors and options as the kernels take them. Buffers are named as `headway.functional`'s arguments are."""

from collections.abc import Mapping
from typing import Any

import torch

from headway.blocks.tiles import Batch, Features, Order
from headway.blocks.views import View, Widths
from headway.call.arguments import FAR, INDICES
from headway.call.custom.source import mods_of
from headway.call.problem import FP8, Problem
from headway.call.stacking import always_stacks, stacked, stacked_strides
from headway.call.strides import outer_strides
from headway.dense.common.splits import Split
from headway.dense.launch import scores
from headway.dense.launch.scores import BiasLayout
from headway.dense.tilings import Plan, Tiling
from headway.runtime.arguments import Long, Pointer
from headway.runtime.launch import Launch

Strides = dict[str, tuple[int, ...]]

LSE, DELTA, SUMS = Pointer("lse", torch.float32, 4), Pointer("delta", torch.float32, 4), Pointer("sums", torch.float32)
BIAS_SPLITS = Pointer("dbias_splits", torch.float32)


def taken(dynamic_schedule: bool) -> tuple[Pointer, int]:
    """The counters from which a persistent kernel's programs take their work tiles, and whether they do."""
    return Pointer("taken" if dynamic_schedule else None, torch.int32, 4), int(dynamic_schedule)


class Operands:
    """For tensors with the given strides, all of which a kernel can address. Those of a "mask" of bools may be any.

    `copies` name the scratch that stands in for some of them.
    """

    def __init__(
        self,
        problem: Problem,
        plan: Plan,
        strides: Strides,
        bias: BiasLayout | None = None,
        copies: Mapping[str, str] = {},
    ) -> None:
        if plan.stacked and always_stacks(problem):
            problem, strides = (
                stacked(problem),
                {name: x if name == "mask" else stacked_strides(problem, name, x) for name, x in strides.items()},
            )
        self.problem, self.plan, self.strides, self.bias, self.copies = problem, plan, strides, bias, copies
        self.widths = Widths(problem.dim, plan.width, problem.v_dim, plan.v_width)
        self.features = scores.features(problem, bias, plan.native_fp8)

    def is_forward(self, tiling: Tiling) -> bool:
        return self.plan.forward is not None and tiling.kernel == self.plan.forward.kernel

    def features_of(self, tiling: Tiling) -> Features:
        """The sinks join a split forward's rows only once those are whole."""
        problem, features = self.problem, self.features._replace(overlap=self.plan.overlap)
        if tiling.on_hopper and problem.dtype != torch.float32:
            features = scores.on_hopper(problem, features, self.bias if tiling.bias_tiles else None)
        elif not self.is_forward(tiling):
            features = features._replace(guard_rows=problem.custom is not None)
        if self.is_forward(tiling):
            features = features._replace(max_score=problem.max_score, tangents="tout" in self.strides)
        return features if tiling.splits == 1 else features._replace(split=True, sinks=False)

    def lse_of(self, splits: int) -> Any:
        """Where a forward leaves its LSE, with each row's largest score or the LSE's tangent."""
        if splits > 1:
            return Pointer("lse_splits", torch.float32, 4)
        second = "max_score" if self.problem.max_score else "tlse" if "tout" in self.strides else None
        return (LSE, Pointer(second, torch.float32, 4)) if second else LSE

    def split_columns(self, tiling: Tiling) -> dict[str, int]:
        """Of each result that a split leaves."""
        plan = self.plan
        if tiling.by_keys:
            return {"dk_splits": plan.width, "dv_splits": plan.v_width}
        return {"out_splits": plan.v_width, "lse_splits": 2} if self.is_forward(tiling) else {"dq_splits": plan.width}

    def split(self, tiling: Tiling) -> Split:
        problem = self.problem
        heads, size = (problem.kv_heads, problem.kv_size) if tiling.by_keys else (problem.heads, problem.q_size)
        size = tiling.remainder * tiling.block or size
        results = (Pointer(name, torch.float32) for name in [*self.split_columns(tiling), None][:2])
        counts = tiling.splits, tiling.teams, tiling.rounds, int(tiling.remainder > 0)
        return Split(*counts, size, problem.entries * heads * size, *results)

    def work(self, tiling: Tiling) -> tuple[Batch, Order, float]:
        problem, options = self.problem, self.problem.options
        indices = [(name, problem.extra(name)) for name in INDICES]
        pointers = [Pointer(None, torch.int32, 4) if x is None else Pointer(name, x[1], 4) for name, x in indices]
        given = [int(x is not None) for _, x in indices[2:]]
        score_args = scores.score_args(problem, self.features, self.bias, by_keys=tiling.by_keys)
        offset = options.offset or 0
        low = -2 * FAR if options.left is None else offset - options.left
        high = 2 * FAR if options.right is None else offset + options.right
        align_ends = int(options.offset is None and not given[2])
        sizes = (problem.sequences, problem.heads, problem.heads // problem.kv_heads, problem.q_size, problem.kv_size)
        batch = Batch(*sizes, Long(low), Long(high), align_ends, *pointers, *[*given, score_args])
        first, split = (tiling.first,) * tiling.persistent, self.split(tiling) if tiling.splits > 1 else ()
        return batch, Order(tiling.batch_heads, first, tiling.tiles, tiling.tail, split), problem.scale

    def buffer(self, name: str) -> str:
        return self.copies.get(name, name)

    def outer(self, name: str) -> tuple[int, ...]:
        return outer_strides(self.problem, name, self.strides[name])

    def views(self, *names: str) -> list[View]:
        dtypes = (torch.uint8 if dtype in FP8 else dtype for dtype in map(self.problem.dtype_of, names))
        return [
            View(Pointer(self.buffer(name), dtype), *(Long(x, 16 // dtype.itemsize) for x in self.outer(name)))
            for name, dtype in zip(names, dtypes, strict=True)
        ]

    def launch(self, kernel: Any, tiling: Tiling, *args: Any, own_gain: bool = False, **options: int) -> Launch:
        """A kernel whose last argument is its features. One that scores takes the score function before them."""
        features = self.features_of(tiling)
        if "MODS" in kernel.arg_names:
            args += (mods_of(self.problem, own_gain=own_gain),)
        # Fused into one FMA, scaling and subtracting the maximum would not leave exactly 0 of the largest score.
        options["enable_fp_fusion"] = not features.scaled
        options["launch_pdl"] = features.overlap
        return Launch(kernel, self.problem.device, (tiling.programs,), (*args, features), **options)
