"""Dense attention in plain PyTorch, on any device: the definition that the kernels follow.

Rows go in pieces, so memory is linear in length. Both passes write into the buffers that they are given.
"""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from headway.dense.problem import FAR, Problem

# Scores in one piece.
_PIECE = 2**24


def key_ranges(problem: Problem, buffers: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The half-open range of keys that each row sees, as two tensors `[entries, q_size]`."""
    options, count = problem.options, problem.sequences
    rows = torch.arange(problem.q_size, device=problem.device).expand(problem.entries, -1)
    if count == 0:
        return torch.zeros_like(rows), torch.zeros_like(rows)

    if problem.packed:
        cu_q = buffers["cu_seqlens_q"].long().clamp(0, problem.q_size)
        cu_k = buffers["cu_seqlens_k"].long().clamp(0, problem.kv_size)
        sequence = (torch.searchsorted(cu_q, rows.contiguous(), right=True) - 1).clamp(0, count - 1)
        rows, first_key = rows - cu_q[sequence], cu_k[sequence]
        q_size, kv_size = cu_q.diff().clamp(min=0)[sequence], cu_k.diff().clamp(min=0)[sequence]
    else:
        sequence, first_key = torch.arange(count, device=problem.device)[:, None], torch.zeros_like(rows)
        q_size, kv_size = torch.full_like(rows, problem.q_size), torch.full_like(rows, problem.kv_size)

    def length(name: str, size: Tensor) -> Tensor:
        return torch.minimum(buffers[name][sequence].clamp(min=0), size) if name in buffers else size

    if "q_offset" in buffers:
        position = rows + buffers["q_offset"][sequence].long().clamp(-FAR, FAR)
    else:
        position = rows + (kv_size - q_size if options.offset is None else options.offset)
    start = torch.zeros_like(rows) if options.left is None else (position - options.left).clamp(min=0)
    end = torch.where((rows >= 0) & (rows < length("q_lengths", q_size)), length("kv_lengths", kv_size), 0)
    if options.right is not None:
        end = torch.minimum(end, position + options.right + 1).clamp(min=0)
    return first_key + torch.minimum(start, end), first_key + end


def _pieces(problem: Problem, buffers: Mapping[str, Tensor]) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some rows, the keys that they may need, and which they see, as bools `[B, 1, 1, rows, keys]`."""
    start, end = key_ranges(problem, buffers)
    step = max(1, min(1024, _PIECE // max(1, problem.entries * problem.heads * problem.kv_size)))
    for first in range(0, problem.q_size if problem.entries else 0, step):
        rows, low, high = slice(first, first + step), 0, problem.kv_size
        if problem.device.type == "cpu":  # elsewhere, reading these would wait for the device
            low, high = int(start[:, rows].min()), int(end[:, rows].max())
        keys = torch.arange(low, high, device=problem.device)
        yield rows, slice(low, high), ((start[:, rows, None] <= keys) & (keys < end[:, rows, None]))[:, None, None]


def _grouped(problem: Problem, x: Tensor) -> Tensor:
    """A view `[B, Hkv, group, L, D]`. Keys and values have a group of 1."""
    x = x[None] if problem.packed else x
    x = x if problem.options.layout == "bhsd" else x.transpose(1, 2)
    return torch.unflatten(x, 1, (problem.kv_heads, -1))


def _by_row(problem: Problem, x: Tensor) -> Tensor:
    return x.view(problem.entries, problem.kv_heads, problem.heads // problem.kv_heads, problem.q_size, 1)


def _weighted_sum(weights: Tensor, seen: Tensor, x: Tensor) -> Tensor:
    """`weights @ x`, where a NaN or Inf in `x` spoils only the rows that see it."""
    finite = x.isfinite()
    if x.device.type == "cpu" and finite.all():
        return weights @ x
    spoiled = seen.to(x.dtype) @ (~finite).to(x.dtype) > 0
    return (weights @ x.where(finite, 0)).masked_fill(spoiled, torch.nan)


def forward(problem: Problem, buffers: Mapping[str, Tensor]) -> None:
    with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        q, k, v = (_grouped(problem, buffers[name]).to(problem.lse_dtype) for name in ("q", "k", "v"))
        out, lse = _grouped(problem, buffers["out"]), _by_row(problem, buffers["lse"])
        for rows, keys, seen in _pieces(problem, buffers):
            s = (q[..., rows, :] @ k[..., keys, :].mT * problem.scale).where(seen, -torch.inf)
            out[..., rows, :] = _weighted_sum(s.softmax(-1).where(seen, 0), seen, v[..., keys, :])
            lse[..., rows, :] = s.logsumexp(-1, keepdim=True)


def backward(problem: Problem, buffers: Mapping[str, Tensor]) -> None:
    with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        names = ("q", "k", "v", "out", "dout")
        q, k, v, out, dout = (_grouped(problem, buffers[name]).to(problem.lse_dtype) for name in names)
        lse, delta = _by_row(problem, buffers["lse"]), (out * dout).sum(-1, keepdim=True)
        if "dlse" in buffers:
            delta -= _by_row(problem, buffers["dlse"])
        dq, dk, dv = _grouped(problem, buffers["dq"]), torch.zeros_like(k), torch.zeros_like(v)
        for rows, keys, seen in _pieces(problem, buffers):
            s = q[..., rows, :] @ k[..., keys, :].mT * problem.scale
            p = (s - lse[..., rows, :]).exp().where(seen, 0)
            ds = (p * (dout[..., rows, :] @ v[..., keys, :].mT - delta[..., rows, :])).where(seen, 0) * problem.scale
            dq[..., rows, :] = _weighted_sum(ds, seen, k[..., keys, :])
            dk[..., keys, :] += _weighted_sum(ds.mT, seen.mT, q[..., rows, :]).sum(2, keepdim=True)
            dv[..., keys, :] += _weighted_sum(p.mT, seen.mT, dout[..., rows, :]).sum(2, keepdim=True)
        _grouped(problem, buffers["dk"]).copy_(dk)
        _grouped(problem, buffers["dv"]).copy_(dv)
