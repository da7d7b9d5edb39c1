"""The public calls of dense attention."""

from typing import Any

import torch
from torch import Tensor

from headway.dense import ops, passes
from headway.dense.plan import Plan
from headway.dense.problem import NO_INDICES, Indices, Options, check_flag, check_options, describe, meta

Window = tuple[int | None, int | None]


def padded_settings(
    causal: bool,
    window: Window | None,
    q_offset: int | Tensor | None,
    q_lengths: Tensor | None,
    kv_lengths: Tensor | None,
    scale: float | None,
    layout: str,
    backend: str | None,
) -> tuple[Indices, Options]:
    if layout not in ("bshd", "bhsd"):
        raise ValueError(f"layout must be 'bshd' or 'bhsd', got {layout!r}")
    options = check_options(layout, causal, window, q_offset, scale, backend)
    if q_lengths is None and kv_lengths is None and q_offset is None:
        return NO_INDICES, options
    return Indices(None, None, q_lengths, kv_lengths, q_offset if isinstance(q_offset, Tensor) else None), options


def packed_settings(
    cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: int | None, max_seqlen_k: int | None, *settings: Any
) -> tuple[Indices, Options]:
    causal, window, q_offset, q_lengths, kv_lengths, scale, backend = settings
    meta("cu_seqlens_q", cu_seqlens_q)
    meta("cu_seqlens_k", cu_seqlens_k)
    options = check_options("thd", causal, window, q_offset, scale, backend, max_seqlen_q, max_seqlen_k)
    offsets = q_offset if isinstance(q_offset, Tensor) else None
    return Indices(cu_seqlens_q, cu_seqlens_k, q_lengths, kv_lengths, offsets), options


def _autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Cast as autocast does for `scaled_dot_product_attention`. What it would not cast is left to the checks."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(q, Tensor):
        return q, k, v
    device = q.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return q, k, v
    dtype, eligible = torch.get_autocast_dtype(device), (torch.float16, torch.bfloat16, torch.float32)
    q, k, v = (x.to(dtype) if isinstance(x, Tensor) and x.dtype in eligible else x for x in (q, k, v))
    return q, k, v


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    scale: float | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """softmax(scale * q k^T) v, with gradients for q, k and v.

    Args:
        q: `[B, Lq, H, D]`, with any strides.
        k: `[B, Lk, Hkv, D]`. Query head `h` uses KV head `h // (H // Hkv)`.
        v: `[B, Lk, Hkv, Dv]`.
        causal: a query sees only the keys up to its position.
        window: `(left, right)`, how many keys it sees on either side of its position. None is no limit.
        q_offset: query `i` stands at key position `i + q_offset`. An int, or an int tensor `[B]`. The default is
            `Lk - Lq`, and 0 is PyTorch's alignment. With lengths and `Lq != Lk` there is no default.
        q_lengths: an int tensor `[B]`. Later rows are hidden, whatever they hold.
        kv_lengths: the same for keys. Lengths never move the diagonal.
        scale: by default `D ** -0.5`.
        layout: "bshd", or "bhsd" to swap the middle axes of q, k, v and the output.
        return_lse: also return each row's log-sum-exp, float32 `[B, H, Lq]` and differentiable.
        backend: "hopper", "triton" or "reference". By default the fastest that can serve the call.

    Returns:
        The output `[B, Lq, H, Dv]`, or with `return_lse` the pair `(out, lse)`. A row that sees no key has output 0,
        LSE -inf and no gradient.
    """
    check_flag("return_lse", return_lse)
    settings = padded_settings(causal, window, q_offset, q_lengths, kv_lengths, scale, layout, backend)
    return ops.attend(*_autocast(q, k, v), *settings, return_lse)


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """`attention` over sequences packed end to end.

    q is `[Tq, H, D]`, k and v are `[Tk, Hkv, D]`, and the LSE is `[H, Tq]`. Sequence `b` has the rows from
    `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]`, and likewise for keys. Rows outside every sequence get output and
    gradients of 0. Positions and lengths count within a sequence, and `q_offset` defaults to its keys less its rows.
    `max_seqlen_q` and `max_seqlen_k` are hints to the plan: a wrong one cannot make a result wrong.
    """
    check_flag("return_lse", return_lse)
    common = causal, window, q_offset, q_lengths, kv_lengths, scale, backend
    settings = packed_settings(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *common)
    return ops.attend(*_autocast(q, k, v), *settings, return_lse)


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: Window | None = None,
    q_offset: int | Tensor | None = None,
    q_lengths: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    scale: float | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    backend: str | None = None,
) -> Plan:
    """The plan that `attention` would follow for these arguments. It compiles and runs nothing. Print it to read it."""
    check_flag("return_lse", return_lse)
    settings = padded_settings(causal, window, q_offset, q_lengths, kv_lengths, scale, layout, backend)
    return passes.plan_for(describe(*_autocast(q, k, v), *settings))
