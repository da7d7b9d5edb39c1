"""Take a FlashAttention call, with any mix of padded, packed and paged tensors, to the operator that serves it.

`options` are that operator's keywords. The results are the output and the LSE, which may be None unless asked for.
"""

from typing import Any

import torch
from torch import Tensor

from headway import api
from headway.compat import _chunks, _latent, _places
from headway.compat._places import Places, by_tokens, even_bounds
from headway.runtime.symbolic import smaller

Results = tuple[Tensor, Any]


def _offset(q: Tensor, k: Tensor, at: Places, options: dict[str, Any]) -> Tensor | None:
    """Lengths move FlashAttention's diagonal, and not headway's."""
    moved = at.seqused_q is not None or (at.seqused_k is not None and at.page_table is None)
    return at.keys(q, k) - at.rows(q) if moved and (options["causal"] or options["window"] is not None) else None


def _run(q: Tensor, k: Tensor, v: Tensor, at: Places, options: dict[str, Any]) -> Results:
    options = options | {"q_lengths": at.seqused_q, "q_offset": _offset(q, k, at, options)}
    if at.page_table is not None:
        options.pop("deterministic", None)  # which speaks only of gradients
        if at.cu_seqlens_q is not None:
            options |= {"cu_seqlens_q": at.cu_seqlens_q, "max_seqlen_q": at.max_seqlen_q}
        result = api.paged_attention(q, k, v, at.keys(q, k), block_table=at.page_table, **options)
    elif at.cu_seqlens_q is None:
        result = api.attention(q, k, v, kv_lengths=at.seqused_k, **options)
    else:
        options |= {"kv_lengths": at.seqused_k, "max_seqlen_q": at.max_seqlen_q, "max_seqlen_k": at.max_seqlen_k}
        result = api.attention_varlen(q, k, v, at.cu_seqlens_q, at.cu_seqlens_k, **options)
    return result if options["return_lse"] else (result, None)


def _run_packed(q: Tensor, k: Tensor, v: Tensor, at: Places, options: dict[str, Any], chunk: int) -> Results:
    """With whichever side is padded seen as packed."""
    shape, padded = q.shape[:-2], at.cu_seqlens_q is None
    if padded:
        q, at = q.flatten(0, 1), at._replace(cu_seqlens_q=even_bounds(q), max_seqlen_q=shape[1])
    if at.page_table is None and at.cu_seqlens_k is None:
        k, v, at = k.flatten(0, 1), v.flatten(0, 1), at._replace(cu_seqlens_k=even_bounds(k), max_seqlen_k=k.shape[1])
    if chunk:
        chunk = smaller(chunk, 2**32)  # which is longer than any sequence, and keeps its multiples within 64 bits
        if at.page_table is not None and (k.shape[1] == 0 or chunk % k.shape[1]):
            k, v, at = by_tokens(k, v, at)
        at, options = _chunks.split(q, k, at, options, chunk, shape[-1])
    out, lse = _run(q, k, v, at, options)
    if not padded:
        return out, lse
    return out.unflatten(0, shape), None if lse is None else lse.unflatten(1, shape).transpose(0, 1).contiguous()


def run(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, at: Places, options: dict[str, Any], chunk: int) -> Results:
    """For a checked call."""
    if qv is not None:
        if _latent.decodes(q, qv, at):
            return _latent.attend(q, k, v, qv, at, options)  # type: ignore[no-any-return]
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    if chunk or (at.page_table is None and (at.cu_seqlens_q is None) != (at.cu_seqlens_k is None)):
        return _run_packed(q, k, v, at, options, chunk)
    return _run(q, k, v, at, options)


def attend(q: Any, k: Any, v: Any, qv: Any, at: Places, options: dict[str, Any], chunk: int = 0) -> Results:
    """`run`, after the checks. A call that dense attention takes as it stands is left to that operator's own."""
    dense = at.page_table is None and (at.cu_seqlens_q is None) == (at.cu_seqlens_k is None)
    if not dense or chunk or qv is not None or at.seqused_q is not None or at.seqused_k is not None:
        _places.check(q, k, v, qv, at, options)
    if qv is not None:
        _latent.check(q, k, qv, at, options, chunk)
    return run(q, k, v, qv, at, options, chunk)
