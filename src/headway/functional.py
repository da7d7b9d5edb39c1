"""Dense attention without autograd, for callers that keep their own tape, such as rings and other frameworks.

Both passes take the options of `headway.attention`. With `cu_seqlens_q` and `cu_seqlens_k` they are packed calls, as
`headway.attention_varlen` is. Neither follows autocast.
"""

from typing import Any

import torch
from torch import Tensor

from headway.dense import api, ops, passes
from headway.dense.problem import Indices, Options, Problem, check_tensor, describe

__all__ = ["backward", "forward"]


def _settings(
    *,
    causal: bool = False,
    window: api.Window | None = None,
    q_offset: int | Tensor | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    scale: float | None = None,
    layout: str | None = None,
    backend: str | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    **unknown: Any,
) -> tuple[Indices, Options]:
    if unknown:
        raise TypeError(f"unexpected keyword argument {next(iter(unknown))!r}")
    common = causal, window, q_offset, q_lengths, kv_lengths, scale
    if cu_seqlens_q is None and cu_seqlens_k is None and layout != "thd":
        if max_seqlen_q is not None or max_seqlen_k is not None:
            raise ValueError("max_seqlen_q and max_seqlen_k need cu_seqlens_q and cu_seqlens_k")
        return api.padded_settings(*common, "bshd" if layout is None else layout, backend)
    if layout not in (None, "thd"):
        raise ValueError(f"layout must be 'thd' or None in a call with cu_seqlens_q, got {layout!r}")
    return api.packed_settings(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *common, backend)


def _check(problem: Problem, name: str, x: Any) -> None:
    if name.endswith("lse"):
        check_tensor(name, x, problem.lse_shape, problem.lse_dtype, problem.device)
    else:
        check_tensor(name, x, problem.shape_of(name), problem.dtype, problem.device)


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
    indices, settings = _settings(**options)
    traced = ops.intercepted(q, k, v)
    problem = describe(q, k, v, indices, settings, symbolic=traced)
    _check_outputs(problem, {"out": out, "lse": lse}, {"q": q, "k": k, "v": v}, traced)
    if traced:
        return _fill((out, lse), ops.attention_forward(q, k, v, *indices, *settings))  # type: ignore[no-any-return]
    _overwrite(out, lse)
    return passes.forward(problem, q, k, v, indices, out, lse)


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
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(dq, dk, dv)`, which overwrite the buffers of those names where they are given.

    `out` and `lse` may be merged over more keys than `k` holds. The gradients are then these keys' share.
    """
    indices, settings = _settings(**options)
    traced = ops.intercepted(q, k, v)
    problem = describe(q, k, v, indices, settings, symbolic=traced)
    inputs = {"dout": dout, "out": out, "lse": lse} | ({} if dlse is None else {"dlse": dlse})
    for name, x in inputs.items():
        _check(problem, name, x)
    _check_outputs(problem, {"dq": dq, "dk": dk, "dv": dv}, inputs | {"q": q, "k": k, "v": v}, traced)
    if traced:
        gradients = ops.attention_backward(dout, q, k, v, out, lse, dlse, *indices, *settings)
        return _fill((dq, dk, dv), gradients)  # type: ignore[no-any-return]
    _overwrite(dq, dk, dv)
    return passes.backward(problem, dout, q, k, v, out, lse, dlse, indices, (dq, dk, dv))
