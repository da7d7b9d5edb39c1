"""Dense attention as PyTorch sees it: its operators, and one gradient for them and for eager calls."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from headway.call.arguments import FIELDS, LEARNED, NO_EXTRAS, Extras, Options, schema_of
from headway.call.problem import FP8, Problem, describe
from headway.dense import folding, higher, passes
from headway.runtime.derivatives import define_derivative
from headway.runtime.operator import define_operator, intercepted, refuse_tangents, refuse_unseen_tangents, save, saved
from headway.runtime.private_torch import dual_level, old_vmap_active
from headway.runtime.vmap import define_vmap

_EXTRAS = len(Extras._fields)
learned_of = operator.itemgetter(*map(Extras._fields.index, LEARNED))
_CONSTANTS = [name for name in Extras._fields if FIELDS[name].changes_scores and name not in LEARNED]
TITLE = "headway's attention"
CUSTOM_TITLE = f"{TITLE} with score_mod or return_max_score"
NO_FP8_BACKWARD = "there is no backward for fp8 inputs: use torch.no_grad(), or 16-bit q, k and v"


def split(settings: Sequence[Any]) -> tuple[Extras, Options]:
    return Extras(*settings[:_EXTRAS]), Options(*settings[_EXTRAS:])


def room_for(extras: Extras, wanted: Sequence[bool]) -> list[Tensor | None]:
    """Buffers for the gradients of the `LEARNED` extras, where each is `wanted`."""
    pairs = zip(learned_of(extras), wanted, strict=True)
    return [
        torch.empty_like(x, memory_format=torch.contiguous_format) if want and x is not None else None
        for x, want in pairs
    ]


def _forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    extras, options = split(settings)
    return passes.forward(describe(q, k, v, extras, options), q, k, v, extras)


def _backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> Any:
    """The gradients of q, k, v, the bias and the sinks. Each of the last two is empty unless it is `wanted`."""
    dlse, wanted, (extras, options) = rest[0], rest[1], split(rest[2:])
    room, problem = room_for(extras, wanted), describe(q, k, v, extras, options)
    gradients = passes.backward(problem, dout, q, k, v, out, lse, dlse, extras, (None, None, None, *room))
    return *gradients, *(lse.new_empty(0) if x is None else x for x in room)


def _fake_backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> Any:
    room = room_for(split(rest[2:])[0], rest[1])
    return *(x.new_empty(x.shape) for x in (q, k, v)), *(lse.new_empty(0) if x is None else x for x in room)


def traced_problem(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> Problem:
    return describe(q, k, v, *split(settings), symbolic=True)


def flops(wide_as_q: int, wide_as_v: int, q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> int:
    """Of so many products over each pair of a row and a key in one sequence, hidden ones too, as PyTorch counts.

    A packed call's boundaries are read, if they have values.
    """
    problem, extras = traced_problem(q, k, v, *settings), split(settings)[0]
    cu_q, cu_k, longest = extras.cu_seqlens_q, extras.cu_seqlens_k, problem.options.max_seqlen_k
    if type(cu_q) is Tensor and type(cu_k) is Tensor and not cu_q.is_meta:
        pairs = sum(map(operator.mul, cu_q.diff().tolist(), cu_k.diff().tolist()))
    else:
        pairs = problem.entries * problem.q_size * (problem.kv_size if longest is None else longest)
    return 2 * problem.heads * pairs * (wide_as_q * problem.dim + wide_as_v * problem.v_dim)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
    """The gradients of `_Attention`'s arguments. `ctx.call` has no problem if the forward was the operator."""
    q, k, v, out, lse, *given = saved(ctx)
    (problem, options, wanted), dout = ctx.call, torch.zeros_like(out) if dout is None else dout
    extras = Extras(*given) if given else NO_EXTRAS
    # The operator has a gradient of its own, and takes tangents and batched gradients. An unpack hook may have
    # turned any saved tensor into a wrapper.
    again = torch.is_grad_enabled() or dual_level() >= 0 or old_vmap_active()
    if problem is None or again or intercepted(dout, q, k, v, out, lse, dlse, *given):
        both = wanted or [False] * len(LEARNED)
        gradients = attention_backward(dout, q, k, v, out, lse, dlse, both, *extras, *options)
        return *gradients[:3], None, *(x if want else None for x, want in zip(gradients[3:], wanted, strict=False))
    if not given and dlse is None and (results := passes.plain(problem, q, k, v, out, dout, lse)):
        return results[0], results[1], results[2], None
    room = room_for(extras, wanted) if True in wanted else [None] * len(wanted)
    return *passes.backward(problem, dout, q, k, v, out, lse, dlse, extras, (None, None, None, *room)), None, *room


class _Attention(torch.autograd.Function):
    """`call` is `(problem, extras, return_lse)`. Autograd takes a microsecond over each argument and result.

    So the bias and the sinks follow, as `learned`, only in a call that has extras.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: tuple[Problem, Extras, bool], *learned: Any) -> Any:
        problem, extras, return_lse = call
        out, lse = passes.forward(problem, q, k, v, extras)
        save(ctx, q, k, v, out, lse, *(extras if learned else ()))
        ctx.call = problem, problem.options, ctx.needs_input_grad[4:] if learned else ()
        if not return_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    backward = staticmethod(_differentiate)


# `Function.apply` wraps this in checks for torch.func, which `attend` has made already.
_apply = super(torch.autograd.Function, _Attention).apply


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    extras, options = split(inputs[3:])
    check_differentiable(inputs[0], extras)  # under a transform, `attend` does not see all that needs a gradient
    save(ctx, *inputs[:3], *output, *extras)
    ctx.call = None, options, learned_of(ctx.needs[3:])
    ctx.set_materialize_grads(False)


def by_field(learned: Sequence[Tensor | None]) -> Iterable[Tensor | None]:
    return map(dict(zip(LEARNED, learned, strict=True)).get, FIELDS)


def _differentiate_operator(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    dq, dk, dv, _, *learned = _differentiate(ctx, dout, dlse)
    return dq, dk, dv, *by_field(learned)


def _save_backward(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
    (dout, q, k, v, _, _, dlse, ctx.wanted), (extras, ctx.options) = inputs[:8], split(inputs[8:])
    if ctx.options.untaped:  # a trace may have lost the `no_grad` around it
        ctx.mark_non_differentiable(*output)
    save(ctx, dout, q, k, v, dlse, *extras)
    ctx.set_materialize_grads(False)


def _differentiate_backward(ctx: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
    """The output and the LSE count as functions of q, k and v, so what would be their gradients is within those."""
    dout, q, k, v, dlse, *given = saved(ctx)
    direction = [x if found else None for x, found in zip(directions, (True, True, True, *ctx.wanted), strict=True)]
    wanted = [*ctx.needs[1:4], *learned_of(ctx.needs[8:]), ctx.needs[0], ctx.needs[6]]
    results = derivative(q, k, v, dout, dlse, Extras(*given), ctx.options, [*direction, None, None], wanted)
    dq, dk, dv, *learned, ddout, ddlse = results
    return ddout, dq, dk, dv, None, None, ddlse, None, *by_field(learned)


forward_operator = define_operator(
    f"attention_forward(Tensor q, Tensor k, Tensor v, {schema_of(FIELDS)}) -> (Tensor, Tensor)",
    _forward,
    lambda q, *rest: traced_problem(q, *rest).fake_results(q),
    title=TITLE,
    flops=functools.partial(flops, 1, 1),
    save=_save,
    backward=_differentiate_operator,
)
backward_operator = define_operator(
    "attention_backward(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? dlse, bool[] wanted,"
    f" {schema_of(FIELDS)}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
    title=TITLE,
    # The scores again, dQ and dK are as wide as q. dP and dV are as wide as v.
    flops=lambda dout, q, k, v, *rest: flops(3, 2, q, k, v, *rest[4:]),
    save=_save_backward,
    backward=_differentiate_backward,
)
attention_forward, attention_backward = forward_operator.registered, backward_operator.registered
define_vmap(forward_operator, folding.forward)
define_vmap(backward_operator, folding.backward)
_derivative = define_derivative(
    "attention_derivative",
    schema_of(FIELDS),
    lambda point, directions, *settings: higher.terms(point, directions, *split(settings)),
    title=f"a second derivative of {TITLE}",
    fold=folding.derivative,
)


def derivative(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dout: Tensor,
    dlse: Tensor | None,
    extras: Extras,
    options: Options,
    direction: Sequence[Tensor | None],
    wanted: list[bool],
) -> list[Tensor | None]:
    """`D` along one direction. That, `wanted` and the results are in the order of `higher.POINT`."""
    point, constants = [q, k, v, *learned_of(extras), dout, dlse], extras._replace(**dict.fromkeys(LEARNED))
    return _derivative(point, [direction], wanted, (*constants, *options))


def check_differentiable(q: Tensor, extras: Extras) -> None:
    if q.dtype in FP8:
        raise NotImplementedError(NO_FP8_BACKWARD)
    for name in _CONSTANTS:
        if (x := getattr(extras, name)) is not None and x.requires_grad:
            raise NotImplementedError(f"{name} has no gradient: detach it, or pass what is learned as bias")


@functools.lru_cache(1024)
def _transposed(problem: Problem) -> Problem:
    return problem._replace(transposed=True)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    options: Options,
    return_lse: bool,
    transposed: bool = False,
    through: Callable[..., Any] | None = None,
) -> Any:
    """What the call goes `through` takes the arguments of `attention_forward`, and may give a third result."""
    tensors = (q, k, v) if extras is NO_EXTRAS else (q, k, v, *[x for x in extras if x is not None])
    traced = intercepted(*tensors) or dual_level() >= 0 or through is not None
    if traced:
        if through is not None:
            refuse_tangents(CUSTOM_TITLE, *tensors)
        elif transposed:  # the operator's results are contiguous
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            return attend(q, k, v, extras, options._replace(layout="bshd"), False).transpose(1, 2)
        refuse_unseen_tangents(TITLE, *tensors)
    problem = describe(q, k, v, extras, options, symbolic=traced)
    differentiable = torch.is_grad_enabled() and (q.requires_grad or any(x.requires_grad for x in tensors))
    if differentiable and (extras is not NO_EXTRAS or problem.dtype in FP8):
        check_differentiable(q, extras)
    if problem.dtype in FP8 and not return_lse:
        options = options._replace(output_only=True)
        problem = problem._replace(options=options)
    if options.dropout and extras.dropout_seed is None:
        extras = extras._replace(dropout_seed=torch.randint(2**63 - 1, (1,), device=q.device))
        problem = describe(q, k, v, extras, options, symbolic=traced)
    if transposed:
        problem = _transposed(problem)
    if traced:
        results = (attention_forward if through is None else through)(q, k, v, *extras, *options)
        if len(results) > 2 and not return_lse:
            return results[0], results[2]
    elif not differentiable:
        results = passes.forward(problem, q, k, v, extras)
    elif extras is NO_EXTRAS:
        return _apply(q, k, v, (problem, extras, return_lse))
    else:
        return _apply(q, k, v, (problem, extras, return_lse), *learned_of(extras))
    return results if return_lse else results[0]
