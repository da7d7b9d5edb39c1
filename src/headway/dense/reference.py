"""Dense attention in plain PyTorch, on any device: the definition that the kernels follow.

Rows go in pieces, so memory is linear in length. Both passes write into the buffers that they are given.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from headway.call import dropout
from headway.call.arguments import FAR, HUGE_LSE, MASK_TABLES
from headway.call.custom.reference import Modified
from headway.call.mask_tables import Grid, Tables, look_up, pick
from headway.call.problem import Problem
from headway.call.scores import Place, modify

# Scores in one piece.
_PIECE = 2**24


class _Rows(NamedTuple):
    """For each row, as `[entries, 1, q_size, 1]`: its sequence, its index and position there, and where that sequence's
    keys begin in the tensor. It sees the tensor's keys from `start` to `end`, where the mask and the bias allow."""

    sequence: Tensor
    row: Tensor
    position: Tensor
    first_key: Tensor
    start: Tensor
    end: Tensor


class Piece(NamedTuple):
    """Some rows, and the keys that they may need. Tensors broadcast to `[B, H, rows, keys]`."""

    rows: slice
    keys: slice
    seen: Tensor
    place: Place
    position: Tensor


def _locate_rows(problem: Problem, buffers: Mapping[str, Tensor]) -> _Rows:
    options, count = problem.options, problem.sequences
    rows = torch.arange(problem.q_size, device=problem.device).expand(problem.entries, -1)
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
        size = size.clamp(max=problem.limits[name == "kv_lengths"])
        return torch.minimum(buffers[name][sequence].clamp(min=0), size) if name in buffers else size

    queries = rows % problem.period if problem.period else rows
    if "q_offset" in buffers:
        position = queries + buffers["q_offset"][sequence].long().clamp(-FAR, FAR)
    else:
        position = queries + (kv_size - q_size if options.offset is None else options.offset)
    start = torch.zeros_like(rows) if options.left is None else (position - options.left).clamp(min=0)
    end = torch.where((rows >= 0) & (rows < length("q_lengths", q_size)), length("kv_lengths", kv_size), 0)
    if options.right is not None:
        end = torch.minimum(end, position + options.right + 1).clamp(min=0)
    columns = (sequence, rows, position, first_key, first_key + torch.minimum(start, end), first_key + end)
    return _Rows(*(x.expand_as(rows)[:, None, :, None] for x in columns))


def pieces(
    problem: Problem, buffers: Mapping[str, Tensor], scores: int | None = None, least: int = 1
) -> Iterator[Piece]:
    """Each has about so many `scores`, and at `least` so many rows. There are none if no row has a key to pair with."""
    if 0 in (problem.sequences, problem.heads, *problem.limits):
        return
    every, heads = (
        _locate_rows(problem, buffers),
        torch.arange(problem.heads, device=problem.device)[None, :, None, None],
    )
    tables = Tables(*map(buffers.get, MASK_TABLES))
    tables = tables if tables.bools is None else Tables(tables.bools.view(problem.axes("mask")))
    grid = Grid(problem.options.mask_rows or 0, problem.options.mask_keys or 0, problem.options.mask_block)
    step = max(least, min(1024, (scores or _PIECE) // (problem.entries * problem.heads * problem.kv_size)))
    for first in range(0, problem.q_size, step):
        rows, low, high = slice(first, first + step), 0, problem.kv_size
        own = _Rows(*(x[:, :, rows] for x in every))
        if problem.device.type == "cpu":  # elsewhere, reading these would wait for the device
            low, high = int(own.start.min()), int(own.end.max())
        keys = torch.arange(low, high, device=problem.device)[None, None, None]
        seen, sequence, index = (own.start <= keys) & (keys < own.end), own.sequence[:, :, :1], own.row[:1]
        if problem.packed:
            sequence, index = own.sequence, index.clamp(0, problem.limits[0] - 1)
            keys = (keys - own.first_key).clamp(0, problem.limits[1] - 1)
        if problem.masked:
            seen = seen & look_up(tables, grid, sequence, heads, index, keys)
        yield Piece(rows, slice(low, high), seen, Place(sequence, heads, index, keys), own.position)


def count_seen(problem: Problem, buffers: Mapping[str, Tensor]) -> int:
    """The pairs of a row and a key, in all heads, that positions, lengths and the mask leave."""
    return sum(int(x.seen.sum()) * (problem.heads // x.seen.shape[1]) for x in pieces(problem, buffers))


def grouped(problem: Problem, x: Tensor) -> Tensor:
    """A view `[B, Hkv, group, L, D]`. Keys and values have a group of 1."""
    x = x[None] if problem.packed else x
    x = x if problem.options.layout == "bhsd" else x.transpose(1, 2)
    return torch.unflatten(x, 1, (problem.kv_heads, x.shape[1] // problem.kv_heads))


def by_group(problem: Problem, x: Tensor) -> Tensor:
    """`[B, H or 1, ...]` as `[B, Hkv or 1, group or 1, ...]`."""
    return x[:, None] if x.shape[1] == 1 else x.unflatten(1, (problem.kv_heads, -1))


def by_row(problem: Problem, x: Tensor) -> Tensor:
    return x.view(problem.entries, problem.kv_heads, problem.heads // problem.kv_heads, problem.q_size, 1)


def sinks_of(problem: Problem, buffers: Mapping[str, Tensor]) -> Tensor:
    return buffers["sinks"].to(problem.lse_dtype).view(problem.kv_heads, problem.heads // problem.kv_heads, 1, 1)


def _descale(problem: Problem, buffers: Mapping[str, Tensor], name: str, piece: Piece) -> Tensor | float:
    if name not in buffers:
        return 1.0
    return (
        buffers[name]
        .expand(problem.sequences, problem.kv_heads)[piece.place.sequence[:, 0, :, 0]]
        .mT[:, :, None, :, None]
    )


def scores_of(
    problem: Problem, buffers: Mapping[str, Tensor], piece: Piece, products: Tensor
) -> tuple[Tensor, Tensor, Tensor | float]:
    """The scores, which of them are seen, and their derivative by the products."""
    q_descale, k_descale = (_descale(problem, buffers, name, piece) for name in ("q_descale", "k_descale"))
    slope = problem.scale * q_descale * k_descale
    s, seen, gain = modify(problem, buffers, (products * slope).flatten(1, 2), piece.seen, piece.place, piece.position)
    s, seen = by_group(problem, s), by_group(problem, seen)
    return s.where(seen, -torch.inf), seen, slope * (by_group(problem, gain) if isinstance(gain, Tensor) else gain)


def _modified(
    problem: Problem, buffers: Mapping[str, Tensor], piece: Piece, s: Tensor, seen: Tensor
) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """The same after any function of the user's, and what takes their gradient back through it."""
    if problem.custom is None:
        return s, seen, lambda ds: ds
    own = Modified(problem.custom, buffers, s.flatten(1, 2), seen.flatten(1, 2), piece.place)
    s, seen = by_group(problem, own.scores), by_group(problem, own.seen)
    return s.where(seen, -torch.inf), seen, lambda ds: by_group(problem, own.backward(ds.flatten(1, 2), buffers))


def dropper(problem: Problem, buffers: Mapping[str, Tensor], piece: Piece) -> Callable[[Tensor], Tensor]:
    if not (rate := problem.options.dropout):
        return lambda x: x
    kept = by_group(problem, dropout.kept(rate, buffers["dropout_seed"], *piece.place))
    return lambda x: (x / (1 - rate)).where(kept, 0)


def _weighted_sum(weights: Tensor, seen: Tensor, x: Tensor) -> Tensor:
    """`weights @ x`, where a NaN or Inf in `x` spoils only the rows that see it."""
    finite = x.isfinite()
    if x.device.type == "cpu" and finite.all():
        return weights @ x
    spoiled = seen.to(x.dtype) @ (~finite).to(x.dtype) > 0
    return (weights @ x.where(finite, 0)).masked_fill(spoiled, torch.nan)


def forward(problem: Problem, buffers: Mapping[str, Tensor]) -> None:
    """Given buffers for the results' tangents, "tout" and "tlse", it finds those from "tq", "tk" and "tv"."""
    with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        q, k, v = (grouped(problem, buffers[name]).to(problem.lse_dtype) for name in ("q", "k", "v"))
        out, lse = grouped(problem, buffers["out"]).zero_(), by_row(problem, buffers["lse"]).fill_(-torch.inf)
        if "sinks" in buffers:
            lse.copy_(sinks_of(problem, buffers))
        if "max_score" in buffers:
            max_score = by_row(problem, buffers["max_score"]).fill_(-torch.inf)
        if "tout" in buffers:
            tq, tk, tv = (grouped(problem, buffers[name]).to(problem.lse_dtype) for name in ("tq", "tk", "tv"))
            tout, tlse = grouped(problem, buffers["tout"]).zero_(), by_row(problem, buffers["tlse"]).zero_()
        for piece in pieces(problem, buffers):
            rows, keys, drop = piece.rows, piece.keys, dropper(problem, buffers, piece)
            s, seen, slope = scores_of(problem, buffers, piece, q[..., rows, :] @ k[..., keys, :].mT)
            s, seen, _ = _modified(problem, buffers, piece, s, seen)
            if "max_score" in buffers and keys.start < keys.stop:
                max_score[..., rows, :] = s.amax(-1, keepdim=True)
            if "sinks" in buffers:
                s = torch.cat([s, lse[..., rows, :]], -1)
            whole = s.softmax(-1)[..., : keys.stop - keys.start].where(seen, 0)
            p = drop(whole)
            out[..., rows, :] = _weighted_sum(p, seen, v[..., keys, :]) * _descale(problem, buffers, "v_descale", piece)
            lse[..., rows, :] = s.logsumexp(-1, keepdim=True)
            if "tout" in buffers:
                ts = tq[..., rows, :] @ k[..., keys, :].mT + q[..., rows, :] @ tk[..., keys, :].mT
                ts = (ts * slope).where(seen, 0)
                tlse[..., rows, :] = (whole * ts).sum(-1, keepdim=True)
                by_weights = _weighted_sum(p * (ts - tlse[..., rows, :]), seen, v[..., keys, :])
                tout[..., rows, :] = by_weights + _weighted_sum(p, seen, tv[..., keys, :])


def _weights(s: Tensor, lse: Tensor) -> Tensor:
    """A huge LSE has lost the logarithm of its sum. If it is these keys' own, they give that again."""
    own = (s.logsumexp(-1, keepdim=True) - lse).abs() <= lse.abs() * torch.finfo(lse.dtype).eps
    return s.softmax(-1).where(own & (lse.abs() >= HUGE_LSE), (s - lse).exp())


def backward(problem: Problem, buffers: Mapping[str, Tensor]) -> None:
    with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        names = ("q", "k", "v", "out", "dout")
        q, k, v, out, dout = (grouped(problem, buffers[name]).to(problem.lse_dtype) for name in names)
        lse, delta = by_row(problem, buffers["lse"]), (out * dout).where(out != 0, 0).sum(-1, keepdim=True)
        if "dlse" in buffers:
            delta -= by_row(problem, buffers["dlse"])
        dq, dk, dv = grouped(problem, buffers["dq"]).zero_(), torch.zeros_like(k), torch.zeros_like(v)
        dbias = q.new_zeros(problem.axes("bias")) if "dbias" in buffers else None
        if "sinks" in buffers:
            sinks = sinks_of(problem, buffers).expand_as(lse)
            sink_weights = _weights(sinks, lse)
        for piece in pieces(problem, buffers):
            rows, keys, drop = piece.rows, piece.keys, dropper(problem, buffers, piece)
            s, seen, slope = scores_of(problem, buffers, piece, q[..., rows, :] @ k[..., keys, :].mT)
            s, seen, back = _modified(problem, buffers, piece, s, seen)
            if "sinks" in buffers:
                p = _weights(torch.cat([s, sinks[..., rows, :]], -1), lse[..., rows, :])
                p, sink_weights[..., rows, :] = p[..., :-1].where(seen, 0), p[..., -1:]
            else:
                p = _weights(s, lse[..., rows, :]).where(seen, 0)
            ds = back(p * (drop(dout[..., rows, :] @ v[..., keys, :].mT) - delta[..., rows, :]))
            if dbias is not None:
                at = pick(dbias, *piece.place)
                shape = torch.broadcast_shapes(*(x.shape for x in at))
                dbias.index_put_(at, ds.where(seen, 0).flatten(1, 2).sum_to_size(shape), accumulate=True)
            ds = (ds * slope).where(seen, 0)
            dq[..., rows, :] = _weighted_sum(ds, seen, k[..., keys, :])
            dk[..., keys, :] += _weighted_sum(ds.mT, seen.mT, q[..., rows, :]).sum(2, keepdim=True)
            dv[..., keys, :] += _weighted_sum(drop(p).mT, seen.mT, dout[..., rows, :]).sum(2, keepdim=True)
        grouped(problem, buffers["dk"]).copy_(dk)
        grouped(problem, buffers["dv"]).copy_(dv)
        if dbias is not None:
            buffers["dbias"].copy_(dbias.view(buffers["dbias"].shape))
        if "dsinks" in buffers:
            shares = sink_weights * delta
            buffers["dsinks"].copy_(-shares.where(lse != -torch.inf, 0).sum((0, 3, 4)).flatten())
