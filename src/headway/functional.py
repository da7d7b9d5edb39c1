"""Dense attention without autograd, for callers that keep their own tape, such as rings and other frameworks.

Both passes take the options of `headway.attention`. With `cu_seqlens_q` and `cu_seqlens_k` they are packed calls, as
`headway.attention_varlen` is. Neither follows autocast.
"""

from typing import Any

import torch
from torch import Tensor

from headway.dense import ops, passes
from headway.dense.options import Extras, Options, named_settings
from headway.dense.problem import FP8, Problem, check_tensor, describe

__all__ = ["backward", "forward"]


def _settings(k: Any, keywords: dict[str, Any]) -> tuple[Extras, Options]:
    packing = tuple(
        [keywords.pop(name, None) for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
    )
    layout = keywords.pop("layout", None)
    if packing[0] is None and packing[1] is None and layout != "thd":
        if packing[2] is not None or packing[3] is not None:
            raise ValueError("max_seqlen_q and max_seqlen_k need cu_seqlens_q and cu_seqlens_k")
        extras, options = named_settings(k, keywords | {"layout": "bshd" if layout is None else layout})
    elif layout in (None, "thd"):
        extras, options = named_settings(k, keywords | {"layout": "thd"}, packing)
    else:
        raise ValueError(f"layout must be 'thd' or None in a call with cu_seqlens_q, got {layout!r}")
    if options.dropout and extras.dropout_seed is None:
        raise ValueError("dropout needs a dropout_seed here, so that the backward can be given the forward's")
    return extras, options


def _check(problem: Problem, name: str, x: Any) -> None:
    if name.endswith("lse"):
        check_tensor(name, x, problem.lse_shape, problem.lse_dtype, problem.device)
    elif name in ("dbias", "dsinks"):
        if (like := problem.extra(name[1:])) is None:
            raise ValueError(f"{name} needs {name[1:]}")
        check_tensor(name, x, *like)
    else:
        check_tensor(name, x, problem.shape_of(name), problem.dtype_of(name.removeprefix("d")), problem.device)


def _given(q: Tensor, k: Tensor, v: Tensor, extras: Extras) -> dict[str, Tensor]:
    return {"q": q, "k": k, "v": v} | {name: x for name, x in zip(Extras._fields, extras, strict=True) if x is not None}


def _check_outputs(problem: Problem, outputs: dict[str, Any], inputs: dict[str, Tensor], traced: bool) -> None:
    """Refuse the overlaps that are certain. Slices of one buffer may interleave, so others cannot be told cheaply."""
    for name, x in outputs.items():
        if x is None:
            continue
        _check(problem, name, x)
        if any(n > 1 and stride == 0 for n, stride in zip(x.shape, x.stride(), strict=True)) and x.numel():
            raise ValueError(f"{name} must not be an expanded tensor, since its elements would share memory")
        for other, y in (inputs | outputs).items():
            if not traced and other != name and y is not None and x.numel() and x.data_ptr() == y.data_ptr():
                raise ValueError(f"{name} must not share memory with {other}")


def _overwrite(*buffers: Tensor | None) -> None:
    """Kernels write behind autograd's back. Tell it, so that a graph that saved one of these raises an error."""
    torch.autograd.graph.increment_version([x for x in buffers if x is not None])


def _fill(buffers: tuple[Tensor | None, ...], results: tuple[Tensor, ...]) -> Any:
    return tuple([x if buffer is None else buffer.copy_(x) for buffer, x in zip(buffers, results, strict=True)])


@torch.no_grad()
def forward(
    q: Tensor, k: Tensor, v: Tensor, *, out: Tensor | None = None, lse: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """`(out, lse)`, written into the buffers of those names where they are given."""
    extras, settings = _settings(k, options)
    inputs = _given(q, k, v, extras)
    traced = ops.intercepted(*inputs.values())
    problem = describe(q, k, v, extras, settings, symbolic=traced)
    _check_outputs(problem, {"out": out, "lse": lse}, inputs, traced)
    if traced:
        return _fill((out, lse), ops.attention_forward(q, k, v, *extras, *settings))  # type: ignore[no-any-return]
    _overwrite(out, lse)
    return passes.forward(problem, q, k, v, extras, out, lse)


@torch.no_grad()
def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    dbias: Tensor | None = None,
    dsinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(dq, dk, dv)`, which overwrite the buffers of those names where they are given.

    The gradients of `bias` and `sinks` are found only if `dbias` and `dsinks` give them buffers of their own kind.
    `out` and `lse` may be merged over more keys than `k` holds. The gradients are then these keys' share.
    """
    extras, settings = _settings(k, options)
    given = _given(q, k, v, extras)
    traced = ops.intercepted(*given.values())
    problem = describe(q, k, v, extras, settings, symbolic=traced)
    if problem.dtype in FP8:
        raise NotImplementedError(ops.NO_FP8_BACKWARD)
    inputs = {"dout": dout, "out": out, "lse": lse} | ({} if dlse is None else {"dlse": dlse})
    for name, x in inputs.items():
        _check(problem, name, x)
    buffers = (dq, dk, dv, dbias, dsinks)
    _check_outputs(
        problem, dict(zip(("dq", "dk", "dv", "dbias", "dsinks"), buffers, strict=True)), inputs | given, traced
    )
    if traced:
        wanted = [dbias is not None, dsinks is not None]
        gradients = ops.attention_backward(dout, q, k, v, out, lse, dlse, wanted, *extras, *settings)
        return _fill(buffers, gradients)[:3]  # type: ignore[no-any-return]
    _overwrite(*buffers)
    return passes.backward(problem, dout, q, k, v, out, lse, dlse, extras, buffers)
