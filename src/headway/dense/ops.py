"""Dense attention as PyTorch sees it: two operators, and their gradient.

Whatever traces or intercepts a call gets the operators. A plain eager call goes around the dispatcher, which would
double its host time.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from headway.dense import passes
from headway.dense.options import NO_EXTRAS, Extras, Options
from headway.dense.problem import FP8, Problem, describe

_SETTINGS = "".join(f"Tensor? {name}, " for name in Extras._fields) + (
    "str layout, SymInt? left, SymInt? right, SymInt? offset, float? scale, str? backend, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k, float? softcap, float dropout, ScalarType? out_dtype, "
    "bool? deterministic, str? plan, SymInt? mask_rows, SymInt? mask_keys, bool output_only"
)
_EXTRAS = len(Extras._fields)
_BIAS, _SINKS = (Extras._fields.index(name) for name in ("bias", "sinks"))
NO_FP8_BACKWARD = "there is no backward for fp8 inputs: use torch.no_grad(), or 16-bit q, k and v"


def _split(settings: tuple[Any, ...]) -> tuple[Extras, Options]:
    return Extras(*settings[:_EXTRAS]), Options(*settings[_EXTRAS:])


def _room(extras: Extras, wanted: Sequence[bool]) -> list[Tensor | None]:
    """Buffers for the gradients of the bias and the sinks, where each is `wanted`."""
    pairs = zip((extras.bias, extras.sinks), wanted, strict=True)
    return [
        torch.empty_like(x, memory_format=torch.contiguous_format) if want and x is not None else None
        for x, want in pairs
    ]


@torch.library.custom_op(
    "headway::attention_forward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor)",
)
def attention_forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    extras, options = _split(settings)
    return passes.forward(describe(q, k, v, extras, options), q, k, v, extras)


@torch.library.custom_op(
    "headway::attention_backward",
    mutates_args=(),
    schema=(
        "(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? dlse, bool[] wanted, "
        f"{_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
)
def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None, *rest: Any
) -> tuple[Tensor, ...]:
    """The gradients of q, k, v, the bias and the sinks. Each of the last two is empty unless it is `wanted`."""
    extras, options = _split(rest[1:])
    room, problem = _room(extras, rest[0]), describe(q, k, v, extras, options)
    gradients = passes.backward(problem, dout, q, k, v, out, lse, dlse, extras, (None, None, None, *room))
    return *gradients, *(lse.new_empty(0) if x is None else x for x in room)


@attention_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    problem = describe(q, k, v, *_split(settings), symbolic=True)
    out = q.new_empty(problem.shape_of("out"), dtype=problem.dtype_of("out"))
    return out, q.new_empty(problem.lse_shape, dtype=problem.lse_dtype)


@attention_backward.register_fake
def _(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    room = _room(_split(rest[2:])[0], rest[1])
    return *(x.new_empty(x.shape) for x in (q, k, v)), *(lse.new_empty(0) if x is None else x for x in room)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3 : 3 + _EXTRAS])
    ctx.options = inputs[3 + _EXTRAS :]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, *extras = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    wanted = [ctx.needs_input_grad[3 + at] for at in (_BIAS, _SINKS)]
    *gradients, dbias, dsinks = attention_backward(dout, q, k, v, out, lse, dlse, wanted, *extras, *ctx.options)
    others = Extras(bias=dbias if wanted[0] else None, sinks=dsinks if wanted[1] else None)
    return *gradients, *others, *[None] * len(ctx.options)


def _refuse(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError("headway's attention has no second derivative")


attention_forward.register_autograd(_differentiate, setup_context=_save)
attention_backward.register_autograd(_refuse)


def intercepted(*tensors: Any) -> bool:
    """Whether something traces, transforms or overrides operators on these tensors."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    for x in tensors:
        if type(x) is not Tensor and type(x) is not torch.nn.Parameter:
            return True
    return torch._C._are_functorch_transforms_active() or tensors[0].is_meta


def _refuse_transforms(*tensors: Any) -> None:
    """Forward-mode derivatives would pass these operators by, and come out as zero."""
    if torch.compiler.is_compiling():
        return
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError("headway's attention does not support torch.func transforms")
    if any(isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tensors):
        raise NotImplementedError("headway's attention has no forward-mode derivative")


class _Attention(torch.autograd.Function):
    """`call` is `(problem, extras, return_lse)`. Autograd takes a microsecond over each argument and result.

    So the bias and the sinks follow, as `learned`, only in a call that has extras.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: tuple[Problem, Extras, bool], *learned: Any) -> Any:
        problem, extras, return_lse = call
        out, lse = passes.forward(problem, q, k, v, extras)
        ctx.save_for_backward(q, k, v, out, lse, *(extras if learned else ()))
        ctx.problem = problem
        if not return_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *saved = ctx.saved_tensors
        usual = not saved and dlse is None and not torch.is_grad_enabled()
        if (
            usual
            and dout is not None
            and not intercepted(dout)
            and (results := passes.plain(ctx.problem, q, k, v, out, dout, lse))
        ):
            return results[0], results[1], results[2], None
        problem, dout = ctx.problem, torch.zeros_like(out) if dout is None else dout
        extras, wanted = (Extras(*saved), ctx.needs_input_grad[4:]) if saved else (NO_EXTRAS, ())
        # Under create_graph the operator makes a second derivative an error, and not a silent zero.
        if torch.is_grad_enabled() or intercepted(dout):
            both = wanted or (False, False)
            gradients = attention_backward(dout, q, k, v, out, lse, dlse, both, *extras, *problem.options)
            return *gradients[:3], None, *(x if want else None for x, want in zip(gradients[3:], wanted, strict=False))
        if not saved:
            return *passes.backward(problem, dout, q, k, v, out, lse, dlse, extras), None
        room = _room(extras, wanted)
        return *passes.backward(problem, dout, q, k, v, out, lse, dlse, extras, (None, None, None, *room)), None, *room


# `Function.apply` wraps this in checks for torch.func, which `attend` has made already.
_apply = super(torch.autograd.Function, _Attention).apply


def _needs_gradient(problem: Problem, tensors: Sequence[Tensor], extras: Extras) -> bool:
    if not torch.is_grad_enabled() or not (tensors[0].requires_grad or any(x.requires_grad for x in tensors)):
        return False
    if problem.dtype in FP8:
        raise NotImplementedError(NO_FP8_BACKWARD)
    if extras.alibi_slopes is not None and extras.alibi_slopes.requires_grad:
        raise NotImplementedError("alibi_slopes has no gradient: detach it, or pass learned distances as bias")
    return True


@functools.lru_cache(1024)
def _transposed(problem: Problem) -> Problem:
    return problem._replace(transposed=True)


def attend(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: Options, return_lse: bool, transposed: bool = False
) -> Any:
    tensors = (q, k, v) if extras is NO_EXTRAS else (q, k, v, *[x for x in extras if x is not None])
    traced = intercepted(*tensors) or forward_ad._current_level >= 0
    if traced:
        _refuse_transforms(*tensors)
    problem = describe(q, k, v, extras, options, symbolic=traced)
    differentiable = _needs_gradient(problem, tensors, extras)
    if problem.dtype in FP8 and not return_lse:
        options = options._replace(output_only=True)
        problem = problem._replace(options=options)
    if options.dropout and extras.dropout_seed is None:
        extras = extras._replace(dropout_seed=torch.randint(2**63 - 1, (1,), device=q.device))
        problem = describe(q, k, v, extras, options, symbolic=traced)
    if transposed and not traced:
        problem = _transposed(problem)
    if traced:
        results = attention_forward(q, k, v, *extras, *options)
    elif not differentiable:
        results = passes.forward(problem, q, k, v, extras)
    elif extras is NO_EXTRAS:
        return _apply(q, k, v, (problem, extras, return_lse))
    else:
        return _apply(q, k, v, (problem, extras, return_lse), extras.bias, extras.sinks)
    return results if return_lse else results[0]
