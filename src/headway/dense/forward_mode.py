"""Dense attention's forward-mode derivatives. `tx` is the tangent of `x`.

One pass gives the results and their tangents along those of q, k and v. All else is a case of `D`, which
`runtime/derivatives.py` describes: its gradients by `dout` and `dlse` are the results' tangents along its direction.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headway.call.arguments import FIELDS, LEARNED, Extras, schema_of
from headway.call.problem import FP8, describe
from headway.dense import folding, ops, passes
from headway.runtime.operator import Tangents, define_operator, save, saved
from headway.runtime.private_torch import old_vmap_active
from headway.runtime.vmap import define_vmap


def _forward(q: Tensor, k: Tensor, v: Tensor, tq: Tensor, tk: Tensor, tv: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    extras, options = ops.split(settings)
    return passes.tangents(describe(q, k, v, extras, options), q, k, v, tq, tk, tv, extras)


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    problem = ops.traced_problem(q, k, v, *rest[3:])
    return *problem.fake_results(q), *problem.fake_results(q)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    extras, ctx.options = ops.split(inputs[6:])
    ops.check_differentiable(inputs[0], extras)
    save(ctx, *inputs[:6], *output[:2], *extras)
    ctx.set_materialize_grads(False)


def _sum(x: Tensor | None, y: Tensor | None) -> Tensor | None:
    return y if x is None else x if y is None else x + y


def _differentiate(ctx: Any, dout: Any, dlse: Any, dtout: Any, dtlse: Any) -> tuple[Tensor | None, ...]:
    """A loss that reads only the results takes one backward pass, as it would with no tangents."""
    q, k, v, tq, tk, tv, out, lse, *given = saved(ctx)
    extras, learned, none = Extras(*given), ops.learned_of(ctx.needs[6:]), [None] * len(LEARNED)

    def backward(dout: Tensor | None, dlse: Tensor | None, wanted: Sequence[bool]) -> list[Tensor | None]:
        if dout is None and dlse is None:
            return [None, None, None, *none]
        dout = torch.zeros_like(out) if dout is None else dout
        results = ops.attention_backward(dout, q, k, v, out, lse, dlse, wanted, *extras, *ctx.options)
        return [x if want else None for x, want in zip(results, (True, True, True, *wanted), strict=True)]

    gradients = backward(dout, dlse, learned)
    of_tangents: Tangents = [None, None, None]
    if dtout is not None or dtlse is not None:
        dtout, wanted = torch.zeros_like(out) if dtout is None else dtout, [*ctx.needs[:3], *learned, False, False]
        more = ops.derivative(q, k, v, dtout, dtlse, extras, ctx.options, [tq, tk, tv, *none, None, None], wanted)
        gradients = [*map(_sum, gradients, more)]
        if any(ctx.needs[3:6]):
            of_tangents = backward(dtout, dtlse, [False] * len(LEARNED))
    return *gradients[:3], *of_tangents[:3], *ops.by_field(gradients[3:])


_operator = define_operator(
    "attention_tangents(Tensor q, Tensor k, Tensor v, Tensor tq, Tensor tk, Tensor tv,"
    f" {schema_of(FIELDS)}) -> (Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
    title=f"the tangent of {ops.TITLE}",
    flops=lambda q, k, v, *rest: ops.flops(3, 3, q, k, v, *rest[3:]),
    save=_save,
    backward=_differentiate,
)
define_vmap(_operator, folding.tangents)


def _of_learned(tangents: Tangents) -> Any:
    """From the tangents of all settings."""
    for name, x in zip(FIELDS, tangents, strict=True):
        if x is not None and name not in LEARNED:
            raise NotImplementedError(f"{name} has no forward-mode derivative: detach it, or pass what varies as bias")
    return ops.learned_of(tangents)


def through_forward(arguments: Sequence[Any], tangents: Tangents) -> tuple[Sequence[Tensor], Tangents]:
    q, k, v, *settings = arguments
    if q.dtype in FP8:
        raise NotImplementedError(f"{ops.TITLE} has no forward-mode derivative for fp8 inputs")
    learned, pairs = _of_learned(tangents[3:]), zip((q, k, v), tangents, strict=False)
    found: list[Tensor | None] = [None, None]
    if all(x is None for x in tangents[:3]):
        results = ops.attention_forward(*arguments)
    else:
        given = [torch.zeros_like(x) if tx is None else tx.to(x.dtype) for x, tx in pairs]
        out, lse, *found = _operator.registered(q, k, v, *given, *settings)
        # The older vmap would map these along with the tangents, and cannot make a dual of a mapped tensor.
        results = ops.attention_forward(*arguments) if old_vmap_active() else (out, lse)
    if any(x is not None for x in learned):
        direction, wanted = [None, None, None, *learned, None, None], [False] * (3 + len(LEARNED)) + [True, True]
        dout, dlse = map(torch.zeros_like, results)
        found = [*map(_sum, found, ops.derivative(q, k, v, dout, dlse, *ops.split(settings), direction, wanted)[-2:])]
    return results, found


def _through_backward(arguments: Sequence[Any], tangents: Tangents) -> tuple[Sequence[Tensor], Tangents]:
    """The output and the LSE count as functions of q, k and v, so their tangents are within those."""
    dout, q, k, v, _, _, dlse, wanted, *settings = arguments
    if ops.split(settings)[1].untaped:
        raise NotImplementedError("headway.functional has no forward-mode derivative")
    direction = [*tangents[1:4], *_of_learned(tangents[8:]), tangents[0], tangents[6]]
    found = ops.derivative(q, k, v, dout, dlse, *ops.split(settings), direction, [True] * 3 + [*wanted, False, False])
    return ops.attention_backward(*arguments), found[:-2]


ops.forward_operator.forward_mode = through_forward
ops.backward_operator.forward_mode = _through_backward
