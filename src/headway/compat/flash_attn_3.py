"""The six functions of FlashAttention 3's `flash_attn_interface`.

Tensors are `[B, L, H, D]`, or `[T, H, D]` when packed. A causal mask aligns bottom-right, -1 is no limit in
`window_size`, and the LSE of a row that sees no key is -inf. Descales are float32 `[B, Hkv]`. `num_splits`, `pack_gqa`,
`sm_margin` and `scheduler_metadata` say how FlashAttention should divide its work, which headway's plan decides.
"""

from typing import Any

import torch
from torch import Tensor

from headway.call.arguments import INTS
from headway.call.checks import check_types, fill
from headway.call.problem import DTYPES
from headway.compat import _routes, _steps
from headway.compat._arguments import WindowSize, check_tuning, count, longest, scoring, training, unpack
from headway.compat._places import Places, expect
from headway.dense.merge import merge_attention

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """The output `[B, Lq, H, Dv]`, or with `return_attn_probs` also the LSE `[B, H, Lq]`.

    The product of `qv` `[B, Lq, H, Dv]` with v is added to the scores, and the default scale then counts both head
    sizes. With `attention_chunk`, the keys are cut into chunks of so many, and a row sees only its own.
    """
    scores = softmax_scale, causal, qv, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    tail = num_splits, pack_gqa, deterministic, sm_margin, return_attn_probs
    return flash_attn_varlen_func(q, k, v, None, None, None, None, None, None, *scores, *tail)


def _split_heads(qkv: Tensor, heads: int | None) -> tuple[Tensor, ...]:
    if heads is None or count("num_heads_q", heads, least=1) >= qkv.shape[2] or (qkv.shape[2] - heads) % 2:
        raise ValueError(
            f"num_heads_q must leave k and v equal shares of the {qkv.shape[2]} heads in qkv [B, L, H + 2 Hkv, D], "
            f"got {heads}"
        )
    kv_heads = (qkv.shape[2] - heads) // 2
    return tuple(qkv.split([heads, kv_heads, kv_heads], 2))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` over qkv `[B, L, 3, H, D]`, or `[B, L, H + 2 Hkv, D]` with H as `num_heads_q`."""
    check_types(qkv=qkv)
    q, k, v = _split_heads(qkv, num_heads_q) if qkv.ndim == 4 else unpack("qkv", qkv, "B", "L")
    if num_heads_q not in (None, q.shape[2]):
        raise ValueError(f"num_heads_q is {num_heads_q}, but qkv has {q.shape[2]} heads")
    scores = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap
    return flash_attn_func(q, k, v, *scores, 1, None, deterministic, sm_margin, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` over packed sequences, with the LSE `[H, Tq]`. A side whose bounds are None is padded.

    `seqused_q` and `seqused_k` end each sequence early, and its last used row then meets its last used key.
    """
    check_tuning(num_splits, pack_gqa, sm_margin)
    options = scoring(softmax_scale, causal, window_size, softcap) | training(deterministic, return_attn_probs)
    options |= {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    at = Places(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, None, longest(max_seqlen_q), longest(max_seqlen_k))
    results = _routes.attend(q, k, v, qv, at, options, count("attention_chunk", attention_chunk))
    return results if return_attn_probs else results[0]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write k and v to the caches at `cache_seqlens`, in place, and attend to all that they hold. There is no gradient.

    Sequence `b` has the pages `page_table[b]`, or else entry `b` of the cache, from its key `cache_leftpad[b]` on.
    `cache_batch_idx[b]` takes the place of `b` in both. `cu_seqlens_q` packs q and qv, and `cu_seqlens_k_new` k and v.
    The rotary tables turn k from `rotary_seqlens` onwards, which defaults to `cache_seqlens`. They turn q likewise
    under a causal mask, a window or chunks, and else all of q to that first position. Callers choose `num_splits=1`
    for bits that do not depend on the batch, so it means `batch_invariant`.

    With `return_softmax_lse` there are four results: the output, the LSE, and two empty tensors for the splits'.

    A sequence with no room or no page for its new keys raises an error if the values that say so are on the host. If
    they are on a GPU, its output is NaN. Either way nothing of it is written.
    """
    check_tuning(num_splits, pack_gqa, sm_margin)
    if scheduler_metadata is not None:
        check_types(scheduler_metadata=scheduler_metadata)
    options = scoring(softmax_scale, causal, window_size, softcap)
    options |= {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    options |= {"batch_invariant": bool(num_splits == 1), "return_lse": bool(return_softmax_lse)}
    if (max_seqlen_q := longest(max_seqlen_q)) is not None:
        count("max_seqlen_q", max_seqlen_q)
    places = cache_seqlens, cache_batch_idx, cache_leftpad, page_table, cu_seqlens_q, cu_seqlens_k_new, rotary_seqlens
    step = _steps.Step(q, k_cache, v_cache, k, v, qv, rotary_cos, rotary_sin, *places)
    chunk = count("attention_chunk", attention_chunk)
    out, lse = _steps.attend(step, options, max_seqlen_q, chunk, bool(rotary_interleaved))
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE `[B, L, H]` over all splits, from `[splits, B, L, H, D]` and `[splits, B, L, H]`."""
    check_types(out_partial=out_partial, lse_partial=lse_partial)
    expect("out_partial", out_partial, out_partial, DTYPES[:3], "splits", "B", "L", "H", "D")
    expect("lse_partial", lse_partial, out_partial, (torch.float32,), *out_partial.shape[:-1])
    if out_partial.shape[0] == 0:
        raise ValueError("out_partial must hold at least one split")
    if (dtype := out_dtype or out_partial.dtype) not in DTYPES[:3]:
        raise TypeError(f"out_dtype must be float16, bfloat16 or float32, got {out_dtype}")
    expect("out", out, out_partial, (dtype,), *out_partial.shape[1:])
    direct = out if dtype == out_partial.dtype else None
    merged, lse = merge_attention(out_partial.unbind(), lse_partial.mT.unbind(), out=direct)
    return merged.to(dtype) if out is direct else fill("out", out, merged.to(dtype)), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor, since headway's kernels divide their work from the lengths as they run."""
    check_tuning(num_splits, pack_gqa, sm_margin)
    check_types(cache_seqlens=cache_seqlens)
    expect("cache_seqlens", cache_seqlens, cache_seqlens, INTS, count("batch_size", batch_size))
    return cache_seqlens.new_empty(0, dtype=torch.int32)
