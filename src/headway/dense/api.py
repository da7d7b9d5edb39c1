"""The public calls of dense attention."""

from typing import Any

import torch
from torch import Tensor

from headway.dense import ops, passes
from headway.dense.masks import Mask
from headway.dense.options import Window, check_flag, named_settings, settings
from headway.dense.plan import Plan, with_candidates
from headway.dense.problem import FP8, describe
from headway.device.card import card_of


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
    mask: Tensor | Mask | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    layout: str = "bshd",
    return_lse: bool = False,
    deterministic: bool | None = None,
    backend: str | None = None,
    plan: Plan | str | None = None,
) -> Any:
    """softmax(scale * q k^T) v, with gradients for q, k, v, `bias` and `sinks`.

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
        mask: bools that broadcast to `[B, H, Lq, Lk]`, True where seen, or a `Mask`. A key must meet every condition.
        scale: by default `D ** -0.5`.
        bias: added to the scores, to which it broadcasts. A value at or below its dtype's minimum hides the key.
        softcap: turns a scaled score `s` into `softcap * tanh(s / softcap)`, before the bias.
        alibi_slopes: `[H]` or `[B, H]`. A score loses its slope times the key's distance from the query's position.
        sinks: `[H]`, one more logit in each row's denominator and LSE. It is neither scaled nor capped.
        dropout: the probability that a weight is dropped. It does not change the LSE.
        dropout_seed: an int64 tensor of one element, on q's device, to use in place of PyTorch's generator.
        q_descale: for fp8 inputs, a float32 factor of q that broadcasts to `[B, Hkv]`. They have no backward.
        k_descale: the same for k.
        v_descale: the same for v.
        out_dtype: by default q's, or bfloat16 for fp8.
        layout: "bshd", or "bhsd" to swap the middle axes of q, k, v and the output.
        return_lse: also return each row's log-sum-exp, float32 `[B, H, Lq]` and differentiable.
        deterministic: make gradients bitwise repeatable. By default as `torch.use_deterministic_algorithms` says.
        backend: "hopper", "triton" or "reference". By default the fastest that can serve the call.
        plan: kernels, tiles and splits to take in place of the planner's: a plan from `explain`, or one or more of
            its `candidates` joined by "+".

    Returns:
        The output `[B, Lq, H, Dv]`, or with `return_lse` the pair `(out, lse)`. A row that sees no key has output 0,
        LSE -inf (or its sink) and no gradient.
    """
    check_flag("return_lse", return_lse)
    given: tuple[Any, ...] = (causal, window, q_offset, q_lengths, kv_lengths, mask, scale, bias, softcap, alibi_slopes)
    given += (sinks, dropout, dropout_seed, q_descale, k_descale, v_descale, out_dtype, deterministic, backend, plan)
    return ops.attend(*_autocast(q, k, v), *settings(k, layout, *given), return_lse)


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
    mask: Tensor | Mask | None = None,
    scale: float | None = None,
    bias: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    dropout_seed: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    deterministic: bool | None = None,
    backend: str | None = None,
    plan: Plan | str | None = None,
) -> Any:
    """`attention` over sequences packed end to end.

    q is `[Tq, H, D]`, k and v are `[Tk, Hkv, D]`, and the LSE is `[H, Tq]`. Sequence `b` has the rows from
    `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]`, and likewise for keys. Rows outside every sequence get output and
    gradients of 0. Positions and lengths count within a sequence, and `q_offset` defaults to its keys less its rows.
    `max_seqlen_q` and `max_seqlen_k` are hints to the plan: a wrong one cannot make a result wrong.
    `mask` and `bias` are indexed within each sequence too, and the rows and keys that they do not cover are hidden.
    """
    check_flag("return_lse", return_lse)
    given: tuple[Any, ...] = (causal, window, q_offset, q_lengths, kv_lengths, mask, scale, bias, softcap, alibi_slopes)
    given += (sinks, dropout, dropout_seed, q_descale, k_descale, v_descale, out_dtype, deterministic, backend, plan)
    given += ((cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k),)
    return ops.attend(*_autocast(q, k, v), *settings(k, "thd", *given), return_lse)


def attention_transposed(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """`attention` over `[B, H, L, D]`, with an output and gradients that are stored as `[B, L, H, D]`.

    Four views would do that too, and add half to a small call's host time.
    """
    if ops.intercepted(q, k, v):
        return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)  # type: ignore[no-any-return]
    return ops.attend(*_autocast(q, k, v), *settings(k, "bhsd", **options), False, True)  # type: ignore[no-any-return]


def explain(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: Any) -> Plan:
    """The plan that `attention` would follow for these arguments. It compiles and runs nothing. Print it to read it."""
    check_flag("return_lse", return_lse)
    problem = describe(*_autocast(q, k, v), *named_settings(k, options))
    problem = problem._replace(options=problem.options._replace(output_only=problem.dtype in FP8 and not return_lse))
    return with_candidates(passes.plan_for(problem), problem, card_of(problem.device))
