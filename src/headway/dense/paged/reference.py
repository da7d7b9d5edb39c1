"""Paged attention in plain PyTorch, on any device: the definition that the kernel follows.

Keys are gathered in pieces, so memory does not grow with a sequence's length.
"""

import functools

import torch
from torch import Tensor

from headway.dense.options import FAR
from headway.dense.paged.problem import FP8, Inputs, Problem

# Scores, or gathered values, in one piece.
_PIECE = 2**24


def _bshd(problem: Problem, x: Tensor) -> Tensor:
    return x if problem.options.layout == "bshd" else x.transpose(1, 2)


def _descaled(x: Tensor, descale: Tensor | None) -> Tensor:
    """`x` is `[B, Hkv, 1 or group, L, D]`."""
    return x if descale is None else x * descale[..., None, None, None]


def _ranges(problem: Problem, tensors: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """Each query's position, and the half-open range of keys that it sees, all `[B, Lq]`."""
    options, rows = problem.options, torch.arange(problem.queries, device=problem.device).expand(problem.batch, -1)
    lengths = tensors.kv_lengths.long().clamp(0, problem.capacity)[:, None]
    if tensors.q_offset is not None:
        position = rows + tensors.q_offset.long().clamp(-FAR, FAR)[:, None]
    else:
        position = rows + (lengths - problem.queries if options.offset is None else options.offset)
    start = torch.zeros_like(rows) if options.left is None else (position - options.left).clamp(min=0)
    end = lengths.expand_as(rows) if options.right is None else torch.minimum(lengths, position + options.right + 1)
    if tensors.q_lengths is not None:
        end = end * (rows < tensors.q_lengths[:, None])
    return position, start, end


def _gather(problem: Problem, cache: Tensor, table: Tensor | None, keys: Tensor, needed: Tensor) -> Tensor:
    """`[B, Hkv, 1, keys, D]`, with zeros for keys that are not `needed`, and for those on no page of the cache."""
    cache = _bshd(problem, cache)
    if problem.pages == 0:
        cache = cache.new_zeros(1, *cache.shape[1:])
    sequences = torch.arange(problem.batch, device=problem.device)[:, None]
    pages = sequences if table is None else table[:, keys // problem.page_size].long()
    live = needed & (pages >= 0) & (pages < problem.pages)
    stored = cache.view(torch.uint8) if cache.dtype in FP8 else cache
    values = stored[pages * live, keys % problem.page_size].view(cache.dtype).to(problem.lse_dtype)
    return values.where(live[..., None, None], 0).transpose(1, 2)[:, :, None]


def _products(q: Tensor, k: Tensor) -> Tensor:
    """In pieces of a head. Some BLAS libraries add one term after another, which rounds too often for large scores."""
    return functools.reduce(torch.add, map(torch.matmul, q.split(64, -1), k.mT.split(64, -2)))


def attend(problem: Problem, tensors: Inputs, out: Tensor, lse: Tensor) -> None:
    """Write the results into `out` and `lse`."""
    heads, softcap = (problem.kv_heads, problem.group), problem.options.softcap
    with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        q = _bshd(problem, tensors.q).to(problem.lse_dtype).transpose(1, 2).unflatten(1, heads)
        q = _descaled(q, tensors.q_descale)
        position, start, end = (x[:, None, None, :, None] for x in _ranges(problem, tensors))
        top = q.new_full((*q.shape[:-1], 1), -torch.inf)
        if tensors.sinks is not None:
            top = torch.maximum(top, tensors.sinks.reshape(*heads, 1, 1))
        total, acc = (top > -torch.inf).to(q.dtype), q.new_zeros(*q.shape[:-1], problem.v_dim)
        # Anywhere but on the CPU, reading these would wait for the device.
        low, high = (int(start.min()), int(end.max())) if problem.device.type == "cpu" else (0, problem.capacity)
        width = max(problem.heads * problem.queries, problem.kv_heads * max(problem.dim, problem.v_dim))
        step = max(16, _PIECE // (problem.batch * width))
        for first in range(low, high, step):
            keys = torch.arange(first, min(first + step, high), device=problem.device)
            seen = (start <= keys) & (keys < end)
            where = tensors.block_table, keys, seen.any(3)[:, 0, 0]
            k = _descaled(_gather(problem, tensors.k_cache, *where), tensors.k_descale)
            v = _descaled(_gather(problem, tensors.v_cache, *where), tensors.v_descale)
            s = _products(q.flatten(2, 3), k[:, :, 0]).unflatten(2, q.shape[2:4]) * problem.scale
            if softcap is not None:
                s = softcap * torch.tanh(s / softcap)
            if tensors.alibi_slopes is not None:
                s = s - tensors.alibi_slopes.to(s.dtype).reshape(-1, *heads, 1, 1) * (position - keys).abs()
            s = s.where(seen, -torch.inf)
            new_top = torch.maximum(top, s.amax(-1, keepdim=True))
            finite = new_top.where(new_top != -torch.inf, 0)
            p, shrink = (s - finite).exp(), (top - finite).exp()
            acc = acc * shrink + (p.flatten(2, 3) @ v[:, :, 0]).unflatten(2, q.shape[2:4])
            top, total = new_top, total * shrink + p.sum(-1, keepdim=True)
        result = (acc / total).where((start < end) & (total != 0), 0)
        _bshd(problem, out).copy_(result.flatten(1, 2).transpose(1, 2))
        lse.copy_((top + total.log()).flatten(1, 2)[..., 0])
