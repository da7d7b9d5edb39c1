"""The seven functions of flash-attn 2.

Tensors are `[B, L, H, D]`, or `[T, H, D]` when packed. A causal mask aligns bottom-right, -1 is no limit in
`window_size`, and the LSE of a row that sees no key is +inf.
"""

from typing import Any

import torch
from torch import Tensor

from headway import api
from headway.compat import _pages
from headway.compat._arguments import WindowSize, count, longest, scoring, training, unpack
from headway.decode.append import ops
from headway.runtime.operator import intercepted, refuse_tangents

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _training(dropout_p: float, deterministic: bool, return_attn_probs: bool) -> dict[str, Any]:
    dropout_p = float(dropout_p)
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {dropout_p}")
    if return_attn_probs and dropout_p:
        raise NotImplementedError("return_attn_probs needs dropout_p=0, since headway never stores the dropout mask")
    return {"dropout": dropout_p, **training(deterministic, return_attn_probs)}


def _flash_lse(lse: Tensor) -> Tensor:
    return lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)


def _with_probs(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return out, _flash_lse(lse), out.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The output `[B, Lq, H, Dv]`, or with `return_attn_probs` also the LSE `[B, H, Lq]` and an empty tensor."""
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = api.attention(q, k, v, **options, **_training(dropout_p, deterministic, return_attn_probs))
    return _with_probs(*result) if return_attn_probs else result


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` over qkv `[B, L, 3, H, D]`."""
    q, k, v = unpack("qkv", qkv, "B", "L")
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *tail)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` over kv `[B, Lk, 2, Hkv, D]`."""
    k, v = unpack("kv", kv, "B", "L")
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *tail)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over packed sequences. The LSE is `[H, Tq]`.

    With `block_table`, k and v are pages `[pages, page_size, Hkv, D]`, and `cu_seqlens_k` gives only their lengths.
    """
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training(dropout_p, deterministic, return_attn_probs)
    hints = {"max_seqlen_q": longest(max_seqlen_q), "max_seqlen_k": longest(max_seqlen_k)}
    if block_table is None:
        result = api.attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **hints, **options)
    else:
        result = _pages.attend(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, hints | options)
    return _with_probs(*result) if return_attn_probs else result


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` over qkv `[T, 3, H, D]`."""
    q, k, v = unpack("qkv", qkv, "T")
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *tail)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` over kv `[Tk, 2, Hkv, D]`."""
    k, v = unpack("kv", kv, "T")
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *tail)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write k and v to the caches at `cache_seqlens`, in place, and attend to all that they hold. There is no gradient.

    The rotary tables `[positions, rotary_dim / 2]` turn k to its places in the cache, and q to `cache_seqlens` onwards
    (or all of q to `cache_seqlens`, with no causal mask or window). Sequence `b` has the cache entry
    `cache_batch_idx[b]` from row `cache_leftpad[b]`, or else the pages `block_table[b]`. `num_splits` is a hint that
    headway does not need.

    A sequence with no room or no page for its new keys raises an error if the values that say so are on the host. If
    they are on a GPU, its output is NaN. Either way nothing of it is written. A key that is seen, but that the cache
    does not hold, likewise gives an error or NaN.
    """
    options = scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    count("num_splits", num_splits)
    starts = None if isinstance(cache_seqlens, int) else cache_seqlens
    places = cache_batch_idx, cache_leftpad, block_table
    step = ops.Step(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, starts, *places, alibi_slopes)
    ops.check(step)
    refuse_tangents(ops.TITLE, *step)
    q_step = int(options["causal"] or options["window"] is not None)
    readable = q.is_cpu and not intercepted(*step)
    if starts is None or readable:
        step = step._replace(cache_seqlens=_starts_on_the_host(step, cache_seqlens, q_step))
    if readable:
        ops.check_places(step, options["window"] and options["window"][0])
    decode = _decode_without_grad if torch.is_grad_enabled() else _decode  # entering no_grad takes microseconds
    out, lse = decode(step, bool(rotary_interleaved), q_step, options)
    return (out, _flash_lse(lse)) if return_softmax_lse else out


def _decode(step: ops.Step, interleaved: bool, q_step: int, options: dict[str, Any]) -> Any:
    q, k_cache, v_cache, k, _, _, _, lengths, cache_batch_idx, cache_leftpad, _, _ = step
    table = ops.table_of(step)
    if k is not None:
        q, lengths = ops.append(step, table, interleaved, q_step)
    if cache_leftpad is None:
        return api.paged_attention(q, k_cache, v_cache, lengths, block_table=table, return_lse=True, **options)
    spoilt = (lengths > k_cache.shape[1]) | ((cache_leftpad < 0) & (lengths > 0))
    if cache_batch_idx is None:
        k, v = k_cache[: len(q)], v_cache[: len(q)]
    else:
        entries = cache_batch_idx.clamp(0, len(k_cache) - 1)
        k, v, spoilt = k_cache[entries], v_cache[entries], spoilt | ((entries != cache_batch_idx) & (lengths > 0))
    out, lse = _attend_past_padding(q, k, v, cache_leftpad, lengths, options)
    return out.masked_fill(spoilt[:, None, None, None], torch.nan), lse.masked_fill(spoilt[:, None, None], torch.nan)


_decode_without_grad = torch.no_grad()(_decode)


def _starts_on_the_host(step: ops.Step, given: int | Tensor | None, q_step: int) -> Tensor:
    """`cache_seqlens` as a tensor, once the lengths that the host can see are known to fit."""
    if step.k is not None and given is None:
        raise ValueError("k and v need cache_seqlens, which says where they go")
    given = ops.limit_of(step) if given is None else given
    ops.check_room(step, given.tolist() if isinstance(given, Tensor) else [given], q_step)
    if isinstance(given, Tensor):
        return given
    return torch.full(step.q.shape[:1], given, dtype=torch.int32, device=step.q.device)


def _attend_past_padding(
    q: Tensor, k: Tensor, v: Tensor, padding: Tensor, lengths: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The cache as packed sequences that start after their padding, which is then never read."""
    (batch, queries), size = q.shape[:2], k.shape[1]
    entries, padding = torch.arange(batch + 1, device=q.device), padding.clamp(0, size)
    lengths = (lengths.clamp(max=size) - padding).clamp(min=0)
    positional = options["causal"] or options["window"] is not None or options["alibi_slopes"] is not None
    with torch.autocast(q.device.type, enabled=False):
        out, lse = api.attention_varlen(
            q.flatten(0, 1),
            k.flatten(0, 1),
            v.flatten(0, 1),
            entries * queries,
            entries * size + torch.nn.functional.pad(padding, (0, 1)),
            max_seqlen_q=queries,
            max_seqlen_k=size,
            kv_lengths=lengths,
            q_offset=lengths - queries if positional else None,
            return_lse=True,
            **options,
        )
    return out.unflatten(0, (batch, queries)), lse.unflatten(1, (batch, queries)).transpose(0, 1)
