"""The operators' gradients.

Many calls read one source, and autograd would sum their gradients with a kernel for each. So a call can hand its
sources back, as views for the next call to use. What later calls give those views then reaches this call's backward
kernel, which adds its own share on the way through. The running sum of phase 2 travels the same way.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from headway.depth.ops import library


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, eps: float, stacked: bool, hand_back: bool, queries: Tensor, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        *results, records = torch.ops.headway.depth_forward(list(sources), queries, eps, stacked)
        ctx.save_for_backward(queries, records, results[0] if len(queries) == 1 else None, *sources)
        ctx.set_materialize_grads(False)
        ctx.stacked, ctx.half = stacked, len(results) // 2
        return (*results, *(x.view_as(x) for x in sources if hand_back))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        queries, records, out, *sources = ctx.saved_tensors
        douts, dlses, carried = grads[: ctx.half], grads[ctx.half : 2 * ctx.half], grads[2 * ctx.half :]
        *dsources, dqueries = torch.ops.headway.depth_backward(
            sources, queries, records, out, list(douts), list(dlses), list(carried), ctx.stacked
        )
        return (None, None, None, dqueries, *dsources)


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        lse: Tensor | None,
        running: Tensor | None,
        update: Tensor | None,
        query: Tensor | None,
        gain: Tensor | None,
        eps: float,
        norm_eps: float | None,
    ) -> tuple[Tensor, ...]:
        hidden, records, *sums = torch.ops.headway.depth_merge_forward(
            out, lse, running, update, query, gain, eps, norm_eps
        )
        ctx.save_for_backward(out, query, gain, sums[0] if sums else running, records)
        ctx.set_materialize_grads(False)
        ctx.adds, ctx.norm = update is not None, norm_eps is not None
        return (hidden, *sums) if sums or running is None else (hidden, running.view_as(running))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dhidden: Tensor | None, carried: Tensor | None = None) -> tuple[Tensor | None, ...]:
        out, query, gain, running, records = ctx.saved_tensors
        dout, dlse, drunning, dquery, dgain = None, None, carried, None, None
        if dhidden is not None:
            dout, *rest = torch.ops.headway.depth_merge_backward(
                out, query, gain, running, records, dhidden, carried, ctx.norm
            )
            if gain is not None:
                dgain = rest.pop()
            if query is not None:
                dlse, drunning, dquery = rest
        return dout, dlse, drunning, drunning if ctx.adds else None, dquery, dgain, None, None


def _attend(sources: Sequence[Tensor], queries: Tensor, eps: float, stacked: bool, hand_back: bool) -> list[Tensor]:
    return list(_Attend.apply(eps, stacked, hand_back, queries, *sources))


def _merge(*args: Any) -> list[Tensor]:
    return list(_Merge.apply(*args))


# Dynamo would trace a Function's backward with every gradient present, filling whole planes with zeros. It does not
# look inside an operator, and the stage after it runs the Function under the real autograd engine.
library.define("depth_attend(Tensor[] sources, Tensor queries, float eps, bool stacked, bool hand_back) -> Tensor[]")
library.impl("depth_attend", _attend, "CompositeImplicitAutograd")
library.define(
    "depth_merge(Tensor out, Tensor? lse, Tensor? running, Tensor? update, Tensor? query, Tensor? gain,"
    " float eps, float? norm_eps) -> Tensor[]"
)
library.impl("depth_merge", _merge, "CompositeImplicitAutograd")


def attend(sources: Sequence[Tensor], queries: Tensor, eps: float, stacked: bool, hand_back: bool) -> list[Tensor]:
    """The outputs, the LSEs and, with `hand_back`, the sources."""
    call = torch.ops.headway.depth_attend if torch.compiler.is_compiling() else _attend
    return list(call(list(sources), queries, eps, stacked, hand_back))


def merge(*args: Any) -> list[Tensor]:
    """The hidden state and, if there is one, the running sum. The arguments are those of `_Merge.forward`."""
    call = torch.ops.headway.depth_merge if torch.compiler.is_compiling() else _merge
    return list(call(*args))
