"""The seven functions of flash-attn 2.

Tensors are `[B, L, H, D]`, or `[T, H, D]` when packed. A causal mask aligns bottom-right, -1 is no limit in
`window_size`, and the LSE of a row that sees no key is +inf.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import headway
from headway.compat import _kvcache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_WindowSize = Sequence[int] | Tensor


def _window(window_size: Any) -> tuple[int | None, int | None] | None:
    sides = window_size.tolist() if isinstance(window_size, Tensor) else window_size
    try:
        left, right = sides
        if left < 0 and right < 0:
            return None
        return None if left < 0 else left.__index__(), None if right < 0 else right.__index__()
    except (TypeError, ValueError, AttributeError):
        raise TypeError(f"window_size must be a pair of ints, with -1 for no limit, got {window_size!r}") from None


def _scoring(softmax_scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Any) -> dict[str, Any]:
    """The options that `attention` and `paged_attention` share."""
    if softmax_scale is not None:
        softmax_scale = float(softmax_scale)
        if not -1e38 < softmax_scale < 1e38:
            raise ValueError(f"softmax_scale must be finite in float32, got {softmax_scale}")
    if softcap and not 1e-37 < softcap < 1e38:
        raise ValueError(f"softcap must be positive and finite in float32, or 0 for none, got {softcap}")
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": _window(window_size),
        "softcap": float(softcap) if softcap else None,
        "alibi_slopes": alibi_slopes,
    }


def _training(dropout_p: float, deterministic: bool, return_attn_probs: bool) -> dict[str, Any]:
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, got {dropout_p}")
    if return_attn_probs and dropout_p:
        raise NotImplementedError("return_attn_probs needs dropout_p=0, since headway never stores the dropout mask")
    return {
        "dropout": dropout_p,
        "deterministic": True if deterministic else None,
        "return_lse": bool(return_attn_probs),
    }


def _flash_lse(lse: Tensor) -> Tensor:
    return lse.nan_to_num(nan=torch.nan, posinf=torch.inf, neginf=torch.inf)


def _with_probs(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return out, _flash_lse(lse), out.new_empty(0)


def _unpack(name: str, x: Any, *axes: str) -> tuple[Tensor, ...]:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.ndim != len(axes) + 3 or x.shape[-3] != len(name):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}, {len(name)}, H, D], got {list(x.shape)}")
    return x.unbind(-3)


def _hint(length: Any) -> Any:
    """Callers pass tensors too. One on a GPU is not worth waiting for, since no result depends on it."""
    if isinstance(length, Tensor):
        return int(length) if length.is_cpu and not torch.compiler.is_compiling() else None
    return length


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """The output `[B, Lq, H, Dv]`, or with `return_attn_probs` also the LSE `[B, H, Lq]` and an empty tensor."""
    scoring = _scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    result = headway.attention(q, k, v, **scoring, **_training(dropout_p, deterministic, return_attn_probs))
    return _with_probs(*result) if return_attn_probs else result


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` over qkv `[B, L, 3, H, D]`."""
    q, k, v = _unpack("qkv", qkv, "B", "L")
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_func(q, k, v, *tail)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` over kv `[B, Lk, 2, Hkv, D]`."""
    k, v = _unpack("kv", kv, "B", "L")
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
    window_size: _WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over packed sequences. The LSE is `[H, Tq]`.

    With `block_table`, k and v are pages `[pages, page_size, Hkv, D]`, and `cu_seqlens_k` gives only their lengths.
    """
    options = _scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training(dropout_p, deterministic, return_attn_probs)
    hints = {"max_seqlen_q": _hint(max_seqlen_q), "max_seqlen_k": _hint(max_seqlen_k)}
    if block_table is not None:
        k, v, cu_seqlens_k = _gather_pages(k, v, block_table, cu_seqlens_k, hints["max_seqlen_k"])
    result = headway.attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **hints, **options)
    return _with_probs(*result) if return_attn_probs else result


def _gather_pages(
    k: Tensor, v: Tensor, table: Tensor, cu_seqlens: Tensor, longest: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The sequences' keys and values end to end, in room for `longest` each, and their bounds there."""
    for name, x, axes in (("k", k, 4), ("v", v, 4), ("block_table", table, 2), ("cu_seqlens_k", cu_seqlens, 1)):
        if not isinstance(x, Tensor) or x.ndim != axes or x.device != k.device:
            raise ValueError(f"with a block_table, {name} must be a tensor of {axes} axes on k's device")
    if table.dtype not in (torch.int32, torch.int64) or len(table) != len(cu_seqlens) - 1:
        raise ValueError(f"block_table must be an int tensor with a row for each of {len(cu_seqlens) - 1} sequences")
    if k.shape[:2] != v.shape[:2]:
        raise ValueError(f"v must have k's pages, {list(k.shape[:2])}, got {list(v.shape[:2])}")
    (pages, page_size), (batch, width) = k.shape[:2], table.shape
    room = width * page_size if longest is None else min(longest, width * page_size)
    # Raises at once on a CPU, and stops a GPU at this point of its stream, as an index out of range does.
    torch._assert_async((cu_seqlens.diff() <= room).all(), "a sequence is longer than max_seqlen_k or block_table")
    bounds = cu_seqlens - cu_seqlens[:1]
    tokens = torch.arange(batch * room, device=k.device)
    b = torch.searchsorted(bounds[1:-1], tokens, right=True)
    position = (tokens - bounds[b]).clamp(max=room - 1)
    page, row = table[b, position // page_size].clamp(0, pages - 1), position % page_size
    return k[page, row], v[page, row], bounds


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` over qkv `[T, 3, H, D]`."""
    q, k, v = _unpack("qkv", qkv, "T")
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
    window_size: _WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` over kv `[Tk, 2, Hkv, D]`."""
    k, v = _unpack("kv", kv, "T")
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
    window_size: _WindowSize = (-1, -1),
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

    A sequence with no room for its new keys raises an error if its length is on the host. If that is on a GPU, its
    output is NaN. Either way nothing of it is written.
    """
    options = _scoring(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if not isinstance(num_splits, int) or num_splits < 0:
        raise ValueError(f"num_splits must be an int, 0 or more, got {num_splits!r}")
    starts = None if isinstance(cache_seqlens, int) else cache_seqlens
    places = cache_batch_idx, cache_leftpad, block_table
    step = _kvcache.Step(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, starts, *places, alibi_slopes)
    _kvcache.check(step)
    q_step = int(options["causal"] or options["window"] is not None)
    if starts is None or (starts.is_cpu and not torch.compiler.is_compiling()):
        step = step._replace(cache_seqlens=_starts_on_the_host(step, cache_seqlens, q_step))
    decode = _decode_without_grad if torch.is_grad_enabled() else _decode  # entering no_grad takes microseconds
    out, lse = decode(step, bool(rotary_interleaved), q_step, options)
    return (out, _flash_lse(lse)) if return_softmax_lse else out


def _decode(step: _kvcache.Step, interleaved: bool, q_step: int, options: dict[str, Any]) -> Any:
    q, k_cache, v_cache, k, _, _, _, lengths, cache_batch_idx, cache_leftpad, block_table, _ = step
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if k is not None:
        q, lengths = _kvcache.append(step, table, interleaved, q_step)
    if cache_leftpad is None:
        return headway.paged_attention(q, k_cache, v_cache, lengths, block_table=table, return_lse=True, **options)
    k, v = (x[: len(q)] if cache_batch_idx is None else x[cache_batch_idx] for x in (k_cache, v_cache))
    return _attend_past_padding(q, k, v, cache_leftpad, lengths, options)


_decode_without_grad = torch.no_grad()(_decode)


def _starts_on_the_host(step: _kvcache.Step, given: int | Tensor | None, q_step: int) -> Tensor:
    """`cache_seqlens` as a tensor, once the lengths that the host can see are known to fit."""
    limit, (batch, queries), tokens = _kvcache.limit_of(step), step.q.shape[:2], 0
    if step.k is not None:
        if given is None:
            raise ValueError("k and v need cache_seqlens, which says where they go")
        tokens = step.k.shape[1]
    given = limit if given is None else given
    for start in given.tolist() if isinstance(given, Tensor) else [given]:
        if not 0 <= start <= limit - tokens:
            room = "the cache" if step.rotary_cos is None else "the cache and rotary_cos"
            raise ValueError(f"cache_seqlens is {start} with {tokens} new keys, but {room} can take {limit} in all")
        if step.rotary_cos is not None and start + (queries - 1) * q_step >= len(step.rotary_cos):
            raise ValueError(f"rotary_cos has {len(step.rotary_cos)} rows, too few for {queries} queries from {start}")
    return given if isinstance(given, Tensor) else torch.full((batch,), given, dtype=torch.int32, device=step.q.device)


def _attend_past_padding(
    q: Tensor, k: Tensor, v: Tensor, padding: Tensor, lengths: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The cache as packed sequences that start after their padding, which is then never read."""
    (batch, queries), size = q.shape[:2], k.shape[1]
    entries, padding = torch.arange(batch + 1, device=q.device), padding.clamp(0, size)
    lengths = (lengths.clamp(max=size) - padding).clamp(min=0)
    positional = options["causal"] or options["window"] is not None or options["alibi_slopes"] is not None
    with torch.autocast(q.device.type, enabled=False):
        out, lse = headway.attention_varlen(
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
