"""`flash_attn_varlen_func` over a block table."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from headway import api
from headway.call.arguments import INTS
from headway.call.pages import check_lengths, check_pages, missing_pages
from headway.compat._arguments import count
from headway.runtime.operator import intercepted
from headway.runtime.symbolic import smaller


def _check(q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, table: Tensor) -> None:
    tensors = {"k": (k, 4), "v": (v, 4), "q": (q, 3), "block_table": (table, 2)}
    for name, (x, axes) in (tensors | {"cu_seqlens_q": (cu_seqlens_q, 1), "cu_seqlens_k": (cu_seqlens_k, 1)}).items():
        if not isinstance(x, Tensor) or x.ndim != axes or x.device != k.device:
            raise ValueError(f"with a block_table, {name} must be a tensor of {axes} axes on k's device")
    for name, x in (("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k)):
        if x.dtype not in INTS:
            raise TypeError(f"{name} must be int32 or int64, got {x.dtype}")
    batch = cu_seqlens_k.shape[0] - 1
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise ValueError(f"cu_seqlens_q must have the shape of cu_seqlens_k, [{batch + 1}], got {len(cu_seqlens_q)}")
    if table.dtype not in INTS or table.shape[0] != batch:
        raise ValueError(f"block_table must be an int tensor with a row for each of {batch} sequences")
    if k.shape[:2] != v.shape[:2]:
        raise ValueError(f"v must have k's pages, {list(k.shape[:2])}, got {list(v.shape[:2])}")


def _gather(k: Tensor, v: Tensor, table: Tensor, first: Tensor, bounds: Tensor, room: int) -> tuple[Tensor, Tensor]:
    """The sequences end to end. The keys before the `first` that is seen may hold anything, so it stands for them."""
    pages, page_size = k.shape[:2]
    tokens = torch.arange(table.shape[0] * room, device=k.device)
    b = torch.searchsorted(bounds[1:-1], tokens, right=True)
    position = (tokens - bounds[b]).maximum(first[b]).clamp(max=table.shape[1] * page_size - 1)
    page, row = table[b, position // page_size].clamp(0, pages - 1), position % page_size
    return k[page, row], v[page, row]


def attend(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, table: Tensor, options: dict[str, Any]
) -> Any:
    """`paged_attention` with these options, which reads the pages in place, but has no dropout and no gradient.

    A call that needs either gathers its keys, into room for `max_seqlen_k` a sequence. One that has no room for its
    keys, or that sees a key outside the cache, is an error on the CPU, and else gets NaN.
    """
    _check(q, k, v, cu_seqlens_q, cu_seqlens_k, table)
    gathers = bool(options["dropout"]) or (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)))
    (pages, page_size), longest = k.shape[:2], options["max_seqlen_k"] if gathers else None
    room = table.shape[1] * page_size if pages else 0
    room = room if longest is None else smaller(count("max_seqlen_k", longest), room)
    lengths, queries = cu_seqlens_k.diff().long(), cu_seqlens_q.diff()
    left, ends = options["window"] and options["window"][0], lengths * (queries > 0)
    first = torch.zeros_like(lengths) if left is None else (lengths - queries - left).clamp(min=0)
    if table.is_cpu and not intercepted(table, cu_seqlens_q, cu_seqlens_k):
        check_pages("block_table", table, first, ends, pages, page_size)
        check_lengths("cu_seqlens_k", ends, room, "max_seqlen_k" if room == longest else "block_table")
    if not gathers:  # it always repeats bit for bit
        own = {name: x for name, x in options.items() if name not in ("dropout", "deterministic", "max_seqlen_k")}
        return api.paged_attention(q, k, v, lengths, block_table=table, cu_seqlens_q=cu_seqlens_q, **own)
    spoilt = (ends > room) | missing_pages(table, first, ends, pages, page_size).any(1)
    bounds = pad(lengths.clamp(0, room).cumsum(0), (1, 0)).to(cu_seqlens_k.dtype)
    result = api.attention_varlen(q, *_gather(k, v, table, first, bounds, room), cu_seqlens_q, bounds, **options)
    tokens = torch.arange(q.shape[0], device=q.device)
    rows = pad(spoilt, (1, 1))[torch.searchsorted(cu_seqlens_q.contiguous(), tokens, right=True)]
    if not options["return_lse"]:
        return result.masked_fill(rows[:, None, None], torch.nan)
    return result[0].masked_fill(rows[:, None, None], torch.nan), result[1].masked_fill(rows, torch.nan)
