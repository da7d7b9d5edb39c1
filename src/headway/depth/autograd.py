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

from headway.depth import ops
from headway.runtime.operator import define_composite, refuse_tangents, save, saved


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, eps: float, stacked: bool, hand_back: bool, used: Tensor | None, queries: Tensor, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        run = ops.forward if used is None else ops.padded_forward
        *results, records = run(list(sources), queries, eps, stacked, used)
        save(ctx, used, queries, records, results[0] if len(queries) == 1 else None, *sources)
        ctx.set_materialize_grads(False)
        ctx.stacked, ctx.half = stacked, len(results) // 2
        return (*results, *(x.view_as(x) for x in sources if hand_back))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_tangents(ops.TITLE, *grads)
        used, queries, records, out, *sources = saved(ctx)
        douts, dlses, carried = map(list, (grads[: ctx.half], grads[ctx.half : 2 * ctx.half], grads[2 * ctx.half :]))
        run = ops.backward if used is None else ops.padded_backward
        *dsources, dqueries = run(sources, queries, records, out, douts, dlses, carried, ctx.stacked, used)
        return (None, None, None, None, dqueries, *dsources)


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
        hidden, records, *sums = ops.merge_forward(out, lse, running, update, query, gain, eps, norm_eps)
        save(ctx, out, query, gain, sums[0] if sums else running, records)
        ctx.set_materialize_grads(False)
        ctx.adds, ctx.norm = update is not None, norm_eps is not None
        return (hidden, *sums) if sums or running is None else (hidden, running.view_as(running))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dhidden: Tensor | None, carried: Tensor | None = None) -> tuple[Tensor | None, ...]:
        refuse_tangents(ops.TITLE, dhidden, carried)
        out, query, gain, running, records = saved(ctx)
        dout, dlse, drunning, dquery, dgain = None, None, carried, None, None
        if dhidden is not None:
            dout, *rest = ops.merge_backward(out, query, gain, running, records, dhidden, carried, ctx.norm)
            if gain is not None:
                dgain = rest.pop()
            if query is not None:
                dlse, drunning, dquery = rest
        return dout, dlse, drunning, drunning if ctx.adds else None, dquery, dgain, None, None


def _attend(
    sources: Sequence[Tensor], queries: Tensor, eps: float, stacked: bool, hand_back: bool, used: Tensor | None = None
) -> list[Tensor]:
    return list(_Attend.apply(eps, stacked, hand_back, used, queries, *sources))


# Dynamo would trace a Function's backward with every gradient present, filling whole planes with zeros. It does not
# look inside an operator. This one gives the outputs, the LSEs and, with `hand_back`, the sources.
attend = define_composite(
    "depth_attend(Tensor[] sources, Tensor queries, float eps, bool stacked, bool hand_back,"
    " Tensor? used=None) -> Tensor[]",
    _attend,
    title=ops.TITLE,
)
# It gives the hidden state and, if there is one, the running sum.
merge = define_composite(
    "depth_merge(Tensor out, Tensor? lse, Tensor? running, Tensor? update, Tensor? query, Tensor? gain,"
    " float eps, float? norm_eps) -> Tensor[]",
    lambda *arguments: list(_Merge.apply(*arguments)),
    title=ops.TITLE,
)
