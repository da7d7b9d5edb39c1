"""Attention over depth: check the arguments, and choose between the kernels and the reference."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from headway.call.checks import check_flag
from headway.depth import autograd, reference
from headway.depth.plan import MAX_DIM, MAX_QUERIES, MAX_SOURCES
from headway.runtime.backends import choose
from headway.runtime.card import Card
from headway.runtime.private_torch import mark_constant

Tensors = tuple[Tensor, ...]

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class Norm(NamedTuple):
    """An RMSNorm over the last axis, for phase 2 to apply to its result."""

    gain: Tensor | None
    eps: float


def _choose_kernels(
    backend: str | None, device: torch.device, dtype: torch.dtype, dim: int, sources: int, queries: int
) -> bool:
    def refusal(card: Card | None, _: str) -> str | None:
        if card is None:
            return f"it needs an NVIDIA GPU, or TRITON_INTERPRET=1, and the tensors are on {device}"
        if 0 < card.arch < 80:
            return f"it needs sm_80 or later, and {device} is sm_{card.arch}"
        if dtype not in _KERNEL_DTYPES:
            return f"it takes float16, bfloat16 and float32, not {dtype}"
        limits = (("sources", sources, MAX_SOURCES), ("queries", queries, MAX_QUERIES), ("values a row", dim, MAX_DIM))
        return next((f"it takes at most {most} {what}, not {n}" for what, n, most in limits if n > most), None)

    return choose("attention over depth", backend, ["triton"], device, refusal) is not None


mark_constant(_choose_kernels)


def _uses_kernels(backend: str | None, like: Tensor, sources: int = 1, queries: int = 1) -> bool:
    # Under dynamic shapes, `range` pins a size that the kernels are compiled for.
    dim, sources, queries = (len(range(n)) for n in (like.shape[-1], sources, queries))
    return _choose_kernels(backend, like.device, like.dtype, dim, sources, queries)


def _check_eps(name: str, eps: float) -> None:
    if not isinstance(eps, int | float) or not eps >= 0:
        raise ValueError(f"{name} must be a number that is not negative, not {eps!r}")


def _check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(x).__name__}")
    if not x.is_floating_point() or x.dtype.itemsize < 2:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, not {x.dtype}")


def _check_rows(name: str, x: Tensor, leading: str = "") -> None:
    _check_tensor(name, x)
    if x.ndim < 1 + bool(leading) or x.shape[-1] == 0:
        raise ValueError(f"{name} must be [{leading}..., D] with D at least 1, not {list(x.shape)}")


def _check_device(name: str, x: Tensor, like_name: str, like: Tensor) -> None:
    _check_tensor(name, x)
    if x.device != like.device:
        raise ValueError(f"{name} is on device {x.device}, but {like_name} is on {like.device}")


def _check_same(name: str, x: Tensor, like_name: str, like: Tensor) -> None:
    _check_device(name, x, like_name, like)
    if x.shape != like.shape:
        raise ValueError(f"{name} has shape {list(x.shape)}, but {like_name} has {list(like.shape)}")
    if x.dtype != like.dtype:
        raise TypeError(f"{name} has dtype {x.dtype}, but {like_name} has {like.dtype}")


def _check_weights(name: str, x: Tensor, ndim: int, like_name: str, like: Tensor) -> None:
    """Queries and gains may stay in float32, as they do under autocast."""
    _check_device(name, x, like_name, like)
    if x.ndim != ndim or x.shape[-1] != like.shape[-1]:
        expected = f"[{'Q, ' * (ndim - 1)}{like.shape[-1]}]"
        raise ValueError(f"{name} must be {expected}, the width of {like_name}, not {list(x.shape)}")
    if x.dtype not in (like.dtype, torch.float32):
        raise TypeError(f"{name} must be float32 or {like.dtype} like {like_name}, not {x.dtype}")


def _checked_sources(sources: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """The sources as a list, of which a stack is the one item."""
    if isinstance(sources, Tensor):
        _check_rows("sources", sources, "S, ")
    elif not isinstance(sources, Sequence):
        raise TypeError(f"sources must be a tensor or a sequence of tensors, not {type(sources).__name__}")
    if len(sources) == 0:
        raise ValueError("sources is empty: attention over depth needs at least one source")
    if isinstance(sources, Tensor):
        return [sources]
    _check_rows("sources[0]", sources[0])
    for i in range(1, len(sources)):
        _check_same(f"sources[{i}]", sources[i], "sources[0]", sources[0])
    return list(sources)


def _attend(
    sources: Tensor | Sequence[Tensor], queries: Tensor, eps: float, backend: str | None, hand_back: bool
) -> tuple[Tensors, Tensors, Tensors]:
    planes, stacked = _checked_sources(sources), isinstance(sources, Tensor)
    _check_weights("queries", queries, 2, "sources", planes[0])
    if len(queries) == 0:
        raise ValueError("queries is empty: attention over depth needs at least one query")
    _check_eps("eps", eps)
    if _uses_kernels(backend, planes[0], len(sources), len(queries)):
        results, n = autograd.attend(planes, queries, float(eps), stacked, hand_back), 1 if stacked else len(queries)
        return tuple(results[:n]), tuple(results[n : 2 * n]), tuple(results[2 * n :])
    out, lse = reference.attend(planes[0] if stacked else torch.stack(planes), queries, eps)
    return ((out,), (lse,), ()) if stacked else (out.unbind(), lse.unbind(), tuple(planes))


@overload
def depth_attention(
    sources: Tensor, queries: Tensor, *, eps: float = ..., return_lse: Literal[False] = ..., backend: str | None = ...
) -> Tensor: ...
@overload
def depth_attention(
    sources: Tensor, queries: Tensor, *, eps: float = ..., return_lse: Literal[True], backend: str | None = ...
) -> tuple[Tensor, Tensor]: ...
@overload
def depth_attention(
    sources: Sequence[Tensor],
    queries: Tensor,
    *,
    eps: float = ...,
    return_lse: Literal[False] = ...,
    backend: str | None = ...,
) -> Tensors: ...
@overload
def depth_attention(
    sources: Sequence[Tensor],
    queries: Tensor,
    *,
    eps: float = ...,
    return_lse: Literal[True],
    backend: str | None = ...,
) -> tuple[Tensors, Tensors]: ...
def depth_attention(
    sources: Tensor | Sequence[Tensor],
    queries: Tensor,
    *,
    eps: float = 1e-6,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """For each token and query, a softmax over the sources (Attention Residuals, arXiv 2603.15031).

    With `v_s` a token's row of source `s` and `w` a query, `z_s = <v_s, w> * rsqrt(mean(v_s ** 2) + eps)` and the
    output is `sum_s softmax(z)_s * v_s`. The output and the LSE are both differentiable.

    Args:
        sources: `S` tensors `[..., D]` of one shape, dtype and device, or one tensor `[S, ..., D]`.
        queries: `[Q, D]`, in float32 or the sources' dtype.
        eps: keeps the logits of a source of zeros finite.
        return_lse: also return `logsumexp(z)`, in float32.
        backend: "triton", "reference", or None for the kernels on a GPU and the reference elsewhere.

    Returns:
        The output, or `(output, lse)`. Stacked sources give `[Q, ..., D]` and `[Q, ...]`. A sequence gives tuples of
        `Q` tensors, which spares autograd a stack of their gradients.
    """
    check_flag("return_lse", return_lse)
    outs, lses, _ = _attend(sources, queries, eps, backend, False)
    if isinstance(sources, Tensor):
        return (outs[0], lses[0]) if return_lse else outs[0]
    return (outs, lses) if return_lse else outs


def attend_block(
    sources: Sequence[Tensor], queries: Tensor, *, eps: float = 1e-6, backend: str | None = None
) -> tuple[Tensors, Tensors, Tensors]:
    """Phase 1: `depth_attention` for sources that later calls will read too. Returns `(outs, lses, sources)`.

    Give those calls the returned sources, which are views. This call's backward kernel then adds its share to their
    gradients as it writes them, where autograd would need another pass over each.
    """
    if isinstance(sources, Tensor):
        raise TypeError("sources must be a sequence of tensors, not one stacked tensor")
    return _attend(sources, queries, eps, backend, True)


def attend_padded_block(
    sources: Sequence[Tensor], used: Tensor, queries: Tensor, eps: float, backend: str | None
) -> tuple[Tensors, Tensors, Tensors]:
    """`attend_block` over the last `used` of checked sources. That is a host tensor, so one graph serves every count.

    The results of all calls have the same strides, and all need a gradient or none, since a graph is guarded by those.
    """
    if _uses_kernels(backend, sources[0], len(sources), len(queries)):
        results, n = autograd.attend(list(sources), queries, float(eps), False, True, used), len(queries)
        return tuple(results[:n]), tuple(results[n : 2 * n]), tuple(results[2 * n :])
    stack = torch.stack(list(sources))
    out, lse = reference.attend(stack, queries, eps, used)
    outs, lses, planes = (
        tuple(x.clone(memory_format=torch.contiguous_format) for x in each.unbind()) for each in (out, lse, stack)
    )
    return outs, lses, planes


def _check_norm(norm: Norm, out: Tensor) -> None:
    if not isinstance(norm, Norm):
        raise TypeError(f"norm must be a headway.depth.Norm, not {type(norm).__name__}")
    _check_eps("norm.eps", norm.eps)
    if norm.gain is not None:
        _check_weights("norm.gain", norm.gain, 1, "out", out)


def merge_running_sum(
    out: Tensor,
    lse: Tensor,
    running: Tensor,
    query: Tensor,
    *,
    update: Tensor | None = None,
    eps: float = 1e-6,
    norm: Norm | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Phase 2, in one kernel each way: let `query` also see `running + update`. Returns `(hidden, running + update)`.

    `out` `[..., D]` and `lse` `[...]` are phase 1's results for `query` `[D]`. With `p` the sum and `z` its logit,
    `hidden = out + sigmoid(z - lse) * (p - out)`, and then `norm` is applied if there is one. Go on with the returned
    sum, even without an update, so that its gradient is added inside the kernel.
    """
    _check_rows("out", out)
    _check_device("lse", lse, "out", out)
    if lse.shape != out.shape[:-1] or lse.dtype != torch.promote_types(out.dtype, torch.float32):
        raise ValueError(f"lse must be {list(out.shape[:-1])} as phase 1 gave it, not {lse.dtype} {list(lse.shape)}")
    _check_same("running", running, "out", out)
    if update is not None:
        _check_same("update", update, "out", out)
    _check_weights("query", query, 1, "out", out)
    _check_eps("eps", eps)
    if norm is not None:
        _check_norm(norm, out)

    if _uses_kernels(backend, out):
        gain, norm_eps = (None, None) if norm is None else (norm.gain, float(norm.eps))
        hidden, running = autograd.merge(out, lse, running, update, query, gain, float(eps), norm_eps)
        return hidden, running
    running = running if update is None else running + update
    hidden = reference.merge(out, lse, running, query, eps)
    return (hidden if norm is None else reference.rms_norm(hidden, *norm)).to(out.dtype), running


def normalize(out: Tensor, norm: Norm, *, backend: str | None = None) -> Tensor:
    """Phase 2 for a block's first sublayer, which has no running sum: just the norm."""
    _check_rows("out", out)
    _check_norm(norm, out)
    if _uses_kernels(backend, out):
        hidden: Tensor = autograd.merge(out, None, None, None, None, norm.gain, 0.0, float(norm.eps))[0]
        return hidden
    return reference.rms_norm(out, *norm)
