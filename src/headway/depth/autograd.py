"""The operators' gradients.

Many calls read one source, and autograd would sum their gradients with a kernel for each. So a call can hand its
sources back, as views for the next call to use. What later calls give those views then reaches this call's backward
kernel, which adds its own share on the way through. The running sum of phase 2 travels the same way.

Under a `torch.func` transform the operators are called as they are, with the same gradients, and hand back no views.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headway.depth import folding, higher, ops
from headway.runtime.operator import define_composite, refuse_tangents, save, saved
from headway.runtime.private_torch import old_vmap_active, transforms_active
from headway.runtime.vmap import define_vmap


def _save_attend(ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
    sources, queries, ctx.eps, ctx.stacked, used = arguments
    save(ctx, used, queries, results[-1], results[0] if queries.shape[0] == 1 else None, *sources)
    ctx.set_materialize_grads(False)
    ctx.half, ctx.learns = len(results) // 2, queries.requires_grad


def _differentiate_attend(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """From the gradients of the outputs, the LSEs and any sources handed back, to those of `_Attend`'s arguments."""
    refuse_tangents(ops.TITLE, *grads)
    used, queries, records, out, *sources = saved(ctx)
    douts, dlses, carried = map(list, (grads[: ctx.half], grads[ctx.half : 2 * ctx.half], grads[2 * ctx.half :]))
    operator = ops.backward if used is None else ops.padded_backward
    # The registered operator has a gradient of its own, and takes batched gradients.
    run = operator.registered if torch.is_grad_enabled() or old_vmap_active() else operator
    *dsources, dqueries = run(
        sources, queries, records, out, douts, dlses, carried, ctx.stacked, used, ctx.eps, ctx.learns
    )
    return (None, None, None, None, dqueries if ctx.learns else None, *dsources)


def _differentiate_attend_operator(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
    dqueries, *dsources = _differentiate_attend(ctx, *grads[:-1])[4:]
    return dsources, dqueries


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, eps: float, stacked: bool, hand_back: bool, used: Tensor | None, queries: Tensor, *sources: Tensor
    ) -> tuple[Tensor, ...]:
        arguments = list(sources), queries, eps, stacked, used
        results = (ops.forward if used is None else ops.padded_forward)(*arguments)
        _save_attend(ctx, arguments, results)
        return (*results[:-1], *(x.view_as(x) for x in sources if hand_back))

    backward = staticmethod(_differentiate_attend)


def _save_merge(ctx: Any, arguments: Sequence[Any], results: Sequence[Tensor]) -> None:
    (out, lse, running, update, query, gain, *ctx.eps), (_, records, *sums) = arguments, results
    save(ctx, out, query, gain, sums[0] if sums else running, records, lse)
    ctx.set_materialize_grads(False)
    ctx.adds = update is not None
    ctx.learns = (query is not None and query.requires_grad) or (gain is not None and gain.requires_grad)


def _differentiate_merge(ctx: Any, dhidden: Tensor | None, carried: Tensor | None = None) -> tuple[Tensor | None, ...]:
    refuse_tangents(ops.TITLE, dhidden, carried)
    out, query, gain, running, records, lse = saved(ctx)
    dout, dlse, drunning, dquery, dgain = None, None, carried, None, None
    if dhidden is not None:
        run = ops.merge_backward.registered if torch.is_grad_enabled() or old_vmap_active() else ops.merge_backward
        norm = ctx.eps[1] is not None
        dout, *rest = run(out, query, gain, running, records, dhidden, carried, norm, lse, *ctx.eps, ctx.learns)
        if gain is not None:
            dgain = rest.pop()
        if query is not None:
            dlse, drunning, dquery = rest
    return dout, dlse, drunning, drunning if ctx.adds else None, dquery, dgain, None, None


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        (hidden, _, *sums) = results = ops.merge_forward(*arguments)
        _save_merge(ctx, arguments, results)
        running = arguments[2]
        return (hidden, *sums) if sums or running is None else (hidden, running.view_as(running))

    backward = staticmethod(_differentiate_merge)


for _operator, _fold, _save, _backward in (
    (ops.forward, folding.forward, _save_attend, _differentiate_attend_operator),
    (ops.backward, folding.backward, higher.save_backward, higher.differentiate_backward),
    (
        ops.merge_forward,
        folding.merge_forward,
        _save_merge,
        lambda ctx, dhidden, _, *carried: _differentiate_merge(ctx, dhidden, *carried),
    ),
    (ops.merge_backward, folding.merge_backward, higher.save_merge_backward, higher.differentiate_merge_backward),
):
    _operator.save, _operator.backward = _save, _backward
    define_vmap(_operator, _fold)


def _attend(
    sources: Sequence[Tensor], queries: Tensor, eps: float, stacked: bool, hand_back: bool, used: Tensor | None = None
) -> list[Tensor]:
    if transforms_active():
        if used is not None:
            raise NotImplementedError(f"under a torch.func transform, {ops.TITLE} needs start() in the same graph")
        return [*ops.forward(list(sources), queries, eps, stacked, used)[:-1], *(sources if hand_back else ())]
    return list(_Attend.apply(eps, stacked, hand_back, used, queries, *sources))


def _merge(*arguments: Any) -> list[Tensor]:
    if transforms_active():
        (hidden, _, *sums), running = ops.merge_forward(*arguments), arguments[2]
        return [hidden, *sums] if sums or running is None else [hidden, running]
    return list(_Merge.apply(*arguments))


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
    _merge,
    title=ops.TITLE,
)
