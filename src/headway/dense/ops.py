"""Dense attention as PyTorch sees it: two operators, and their gradient.

Whatever traces or intercepts a call gets the operators. A plain eager call goes around the dispatcher, which would
double its host time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from headway.dense import passes
from headway.dense.problem import NO_INDICES, Indices, Options, Problem, describe

_SETTINGS = (
    "Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? q_lengths, Tensor? kv_lengths, Tensor? q_offset, "
    "str layout, SymInt? left, SymInt? right, SymInt? offset, float? scale, str? backend, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k"
)
_INDICES = len(Indices._fields)


def _split(settings: tuple[Any, ...]) -> tuple[Indices, Options]:
    return Indices(*settings[:_INDICES]), Options(*settings[_INDICES:])


@torch.library.custom_op(
    "headway::attention_forward",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor)",
)
def attention_forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    indices, options = _split(settings)
    return passes.forward(describe(q, k, v, indices, options), q, k, v, indices)


@torch.library.custom_op(
    "headway::attention_backward",
    mutates_args=(),
    schema=(
        f"(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? dlse, {_SETTINGS})"
        " -> (Tensor, Tensor, Tensor)"
    ),
)
def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dlse: Tensor | None, *settings: Any
) -> tuple[Tensor, Tensor, Tensor]:
    indices, options = _split(settings)
    return passes.backward(describe(q, k, v, indices, options), dout, q, k, v, out, lse, dlse, indices)


@attention_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    problem = describe(q, k, v, *_split(settings), symbolic=True)
    return q.new_empty(problem.shape_of("out")), q.new_empty(problem.lse_shape, dtype=problem.lse_dtype)


@attention_backward.register_fake
def _(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3 : 3 + _INDICES])
    ctx.options = inputs[3 + _INDICES :]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k, v, out, lse, *indices = ctx.saved_tensors
    dout = torch.zeros_like(out) if dout is None else dout
    gradients = attention_backward(dout, q, k, v, out, lse, dlse, *indices, *ctx.options)
    return *gradients, *[None] * (_INDICES + len(ctx.options))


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
    """`call` is `(problem, indices, return_lse)`. Autograd takes a microsecond over each argument and result."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: tuple[Problem, Indices, bool]) -> Any:
        problem, indices, return_lse = call
        out, lse = passes.forward(problem, q, k, v, indices)
        ctx.save_for_backward(q, k, v, out, lse, *(() if indices is NO_INDICES else indices))
        ctx.problem = problem
        if not return_lse:
            return out
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse, *saved = ctx.saved_tensors
        indices = Indices(*saved) if saved else NO_INDICES
        problem, dout = ctx.problem, torch.zeros_like(out) if dout is None else dout
        # Under create_graph the operator makes a second derivative an error, and not a silent zero.
        if torch.is_grad_enabled() or intercepted(dout):
            return *attention_backward(dout, q, k, v, out, lse, dlse, *indices, *problem.options), None
        return *passes.backward(problem, dout, q, k, v, out, lse, dlse, indices), None


# `Function.apply` wraps this in checks for torch.func, which `attend` has made already.
_apply = super(torch.autograd.Function, _Attention).apply


def attend(q: Tensor, k: Tensor, v: Tensor, indices: Indices, options: Options, return_lse: bool) -> Any:
    if intercepted(q, k, v) or forward_ad._current_level >= 0:
        _refuse_transforms(q, k, v)
        describe(q, k, v, indices, options, symbolic=True)
        results = attention_forward(q, k, v, *indices, *options)
    else:
        problem = describe(q, k, v, indices, options)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            return _apply(q, k, v, (problem, indices, return_lse))
        results = passes.forward(problem, q, k, v, indices)
    return results if return_lse else results[0]
