"""Paged attention in plain PyTorch, on any device: the definition that the kernel follows.

Keys are gathered in pieces, so memory does not grow with a sequence's length.
"""

import functools

import torch
from torch import Tensor

from headway.call.arguments import FAR
from headway.call.pages import check_lengths, check_pages, missing_pages
from headway.call.problem import FP8
from headway.call.scores import Place, modify
from headway.decode.paged.problem import Problem

# Scores, or gathered values, in one piece.
_PIECE = 2**24


def _bshd(problem: Problem, x: Tensor) -> Tensor:
    return x if problem.options.layout == "bshd" else x.transpose(1, 2)


def _descaled(x: Tensor, descale: Tensor | None) -> Tensor:
    """`x` is `[B, Hkv, 1 or group, L, D]`."""
    return x if descale is None else x * descale[..., None, None, None]


def _ranges(problem: Problem, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's position, and the half-open range of keys that it sees, all `[B, Lq]`."""
    options, rows = problem.options, torch.arange(problem.q_size, device=problem.device).expand(problem.sequences, -1)
    lengths = tensors["kv_lengths"].long().clamp(0, problem.capacity)[:, None]
    if "q_offset" in tensors:
        position = rows + tensors["q_offset"].long().clamp(-FAR, FAR)[:, None]
    else:
        position = rows + (lengths - problem.q_size if options.offset is None else options.offset)
    start = torch.zeros_like(rows) if options.left is None else (position - options.left).clamp(min=0)
    end = lengths.expand_as(rows) if options.right is None else torch.minimum(lengths, position + options.right + 1)
    if "q_lengths" in tensors:
        end = end * (rows < tensors["q_lengths"][:, None])
    return position, start, end


def _keys_seen(problem: Problem, tensors: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The half-open range of keys that some query of each sequence sees."""
    _, start, end = _ranges(problem, tensors)
    return start[:, 0], end.amax(1)


def check_keys(problem: Problem, tensors: dict[str, Tensor]) -> None:
    """Refuse a call whose cache lacks a key. This reads the lengths and the table, so they should be on the host."""
    table = tensors.get("block_table")
    check_lengths("kv_lengths", tensors["kv_lengths"], problem.capacity, "k_cache" if table is None else "block_table")
    if table is not None:
        check_pages("block_table", table, *_keys_seen(problem, tensors), problem.pages, problem.page_size)


def _spoilt_rows(problem: Problem, tensors: dict[str, Tensor]) -> Tensor:
    """`[B, Lq]`: the rows, but for hidden ones, of the sequences that lack a key."""
    spoilt, rows = tensors["kv_lengths"].long() > problem.capacity, torch.arange(problem.q_size, device=problem.device)
    if (table := tensors.get("block_table")) is not None:
        spoilt |= missing_pages(table, *_keys_seen(problem, tensors), problem.pages, problem.page_size).any(1)
    live = rows < (tensors["q_lengths"][:, None] if "q_lengths" in tensors else problem.q_size)
    return torch.logical_and(spoilt[:, None], live)


def _gather(problem: Problem, cache: Tensor, table: Tensor | None, keys: Tensor, needed: Tensor) -> Tensor:
    """`[B, Hkv, 1, keys, D]`, with zeros for keys that are not `needed`, and for those on no page of the cache."""
    cache = _bshd(problem, cache)
    if problem.pages == 0:
        cache = cache.new_zeros(1, *cache.shape[1:])
    sequences = torch.arange(problem.sequences, device=problem.device)[:, None]
    pages = sequences if table is None else table[:, keys // problem.page_size].long()
    live = needed & (pages >= 0) & (pages < problem.pages)
    stored = cache.view(torch.uint8) if cache.dtype in FP8 else cache
    values = stored[pages * live, keys % problem.page_size].view(cache.dtype).to(problem.lse_dtype)
    return values.where(live[..., None, None], 0).transpose(1, 2)[:, :, None]


def _products(q: Tensor, k: Tensor) -> Tensor:
    """In pieces of a head. Some BLAS libraries add one term after another, which rounds too often for large scores."""
    return functools.reduce(torch.add, map(torch.matmul, q.split(64, -1), k.mT.split(64, -2)))


def attend(problem: Problem, tensors: dict[str, Tensor], out: Tensor, lse: Tensor) -> None:
    """Write the results into `out` and `lse`."""
    heads, sizes = (problem.kv_heads, problem.group), (*problem.lse_shape, 1)
    sequences, head_ids, rows, _ = torch.meshgrid(
        *(torch.arange(n, device=problem.device) for n in sizes), indexing="ij"
    )
    with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        q = _bshd(problem, tensors["q"]).to(problem.lse_dtype).transpose(1, 2).unflatten(1, heads)
        q = _descaled(q, tensors.get("q_descale"))
        position, start, end = (x[:, None, :, None] for x in _ranges(problem, tensors))
        row_max = q.new_full((*q.shape[:-1], 1), -torch.inf)
        if "sinks" in tensors:
            row_max = torch.maximum(row_max, tensors["sinks"].reshape(*heads, 1, 1))
        row_sum, acc = (row_max > -torch.inf).to(q.dtype), q.new_zeros(*q.shape[:-1], problem.v_dim)
        # Anywhere but on the CPU, reading these would wait for the device.
        low, high = (int(start.min()), int(end.max())) if problem.device.type == "cpu" else (0, problem.capacity)
        width = max(problem.heads * problem.q_size, problem.kv_heads * max(problem.dim, problem.v_dim))
        step = max(16, _PIECE // (problem.sequences * width))
        for first in range(low, high, step):
            keys = torch.arange(first, min(first + step, high), device=problem.device)
            seen = (start <= keys) & (keys < end)
            where = tensors.get("block_table"), keys, seen.any(2)[:, 0]
            k = _descaled(_gather(problem, tensors["k_cache"], *where), tensors.get("k_descale"))
            v = _descaled(_gather(problem, tensors["v_cache"], *where), tensors.get("v_descale"))
            s = _products(q.flatten(2, 3), k[:, :, 0]).unflatten(2, q.shape[2:4]).flatten(1, 2) * problem.scale
            s, seen, _ = modify(
                problem, tensors, s, seen, Place(sequences, head_ids, rows, keys[None, None, None]), position
            )
            s = s.where(seen, -torch.inf).unflatten(1, heads)
            new_max = torch.maximum(row_max, s.amax(-1, keepdim=True))
            finite = new_max.where(new_max != -torch.inf, 0)
            p, rescale = (s - finite).exp(), (row_max - finite).exp()
            acc = acc * rescale + (p.flatten(2, 3) @ v[:, :, 0]).unflatten(2, q.shape[2:4])
            row_max, row_sum = new_max, row_sum * rescale + p.sum(-1, keepdim=True)
        spoilt = _spoilt_rows(problem, tensors)[:, None, None, :, None]
        row_sum = row_sum.masked_fill(spoilt, torch.nan)
        result = (acc / row_sum).where(((start < end)[:, None] & (row_sum != 0)) | spoilt, 0)
        _bshd(problem, out).copy_(result.flatten(1, 2).transpose(1, 2))
        lse.copy_((row_max + row_sum.log()).flatten(1, 2)[..., 0])
