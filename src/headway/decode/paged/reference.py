"""Paged attention in plain PyTorch, on any device: the definition that the kernel follows.

Keys are gathered in pieces, so memory does not grow with a sequence's length.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from headway.call.custom.reference import Modified
from headway.call.problem import FP8
from headway.call.scores import Place, modify
from headway.decode.paged.problem import Problem
from headway.decode.paged.tokens import Tokens

# Scores, or gathered values, in one piece.
_PIECE = 2**24
# The keys in a piece of a batch-invariant call.
_FIXED_PIECE = 256


def _bshd(layout: str, x: Tensor) -> Tensor:
    return x[None] if layout == "thd" else x if layout == "bshd" else x.transpose(1, 2)


def _on_host(problem: Problem) -> bool:
    """Anywhere else, reading a tensor's values would wait for the device."""
    return problem.device.type == "cpu"


def _blocks(problem: Problem, rows: Tensor) -> Sequence[Tensor]:
    """The indices `[lines, rows]` of tokens that are served together. Each line lies in one sequence."""
    tokens = torch.arange(len(rows), device=problem.device)
    if problem.batch_invariant:  # every product then has one shape, and so one order of summing
        return torch.split(tokens[:, None], 1)
    if not problem.packed:
        return [tokens.view(problem.entries, -1)]
    if not _on_host(problem):
        return [tokens[:, None]]
    return tokens[None].tensor_split(tokens[rows == 0][1:], 1)


def _gather(
    problem: Problem, cache: Tensor, table: Tensor | None, lines: Tensor, keys: Tensor, needed: Tensor
) -> Tensor:
    """`[lines, Hkv, keys, D]`, with zeros for keys that are not `needed`, and for those on no page of the cache."""
    cache, keys = _bshd(problem.options.layout, cache), keys.clamp(max=problem.capacity - 1)
    if problem.pages == 0:
        cache = cache.new_zeros(1, *cache.shape[1:])
    pages = lines[:, None] if table is None else table[lines[:, None], keys // problem.page_size].long()
    live = needed & (pages >= 0) & (pages < problem.pages)
    stored = cache.view(torch.uint8) if cache.dtype in FP8 else cache
    values = stored[pages * live, keys % problem.page_size].view(cache.dtype).to(problem.lse_dtype)
    return values.where(live[..., None, None], 0).transpose(1, 2)


def _products(q: Tensor, k: Tensor) -> Tensor:
    """In pieces of a head. Some BLAS libraries add one term after another, which rounds too often for large scores."""
    return functools.reduce(torch.add, map(torch.matmul, q.split(64, -1), k.mT.split(64, -2)))


def _seen(at: Tokens, keys: Tensor, drafts: Tensor | None) -> Tensor:
    """`at` has the axes `[lines, 1, rows, 1]`."""
    seen = keys < at.end
    if drafts is not None and (count := drafts.shape[1]):
        column = keys - (at.position - at.row)
        drafted = drafts[at.sequence, at.row.clamp(max=count - 1), column.clamp(0, count - 1)] & (keys < at.reach)
        seen = drafted.where((at.row < count) & (column >= 0) & (column < count), seen)
    return seen & (at.start <= keys)


def _attend(problem: Problem, tensors: dict[str, Tensor], q: Tensor, at: Tokens) -> tuple[Tensor, Tensor]:
    """The output `[lines, rows, H, Dv]` and the LSE `[lines, rows, H]` of one block."""
    (lines, rows), sequences, device = at.row.shape, at.sequence[:, 0], problem.device

    def descaled(x: Tensor, name: str) -> Tensor:
        if (descale := tensors.get(f"{name}_descale")) is None:
            return x
        return x * descale.expand(problem.sequences, problem.kv_heads)[sequences, :, None, None]

    def by_kv_head(x: Tensor) -> Tensor:
        return x.reshape(lines, problem.kv_heads, -1, x.shape[-1])

    def by_head(x: Tensor) -> Tensor:
        return x.view(lines, problem.heads, rows, -1)

    q, at = descaled(by_kv_head(q.transpose(1, 2)), "q"), Tokens(*(x[:, None, :, None] for x in at))
    heads = torch.arange(problem.heads, device=device)[None, :, None, None]
    row_max = q.new_full((lines, problem.heads, rows, 1), -torch.inf)
    if "sinks" in tensors:
        row_max = torch.maximum(row_max, tensors["sinks"][heads])
    row_sum, acc = (row_max > -torch.inf).to(q.dtype), q.new_zeros(lines, problem.heads, rows, problem.v_dim)
    low, high = (int(at.start.min()), int(at.reach.max())) if _on_host(problem) else (0, problem.capacity)
    width = max(problem.heads * rows, problem.kv_heads * max(problem.dim, problem.v_dim))
    step = max(16, _PIECE // (lines * width))
    if problem.batch_invariant:
        step, low, high = _FIXED_PIECE, low - low % _FIXED_PIECE, high + -high % _FIXED_PIECE
    for first in range(low, high, step):
        keys = torch.arange(first, min(first + step, high), device=device)
        seen = _seen(at, keys, tensors.get("draft_mask"))
        where = tensors.get("block_table"), sequences, keys, seen.any(2)[:, 0]
        k, v = (descaled(_gather(problem, tensors[f"{name}_cache"], *where), name) for name in "kv")
        place = Place(at.sequence, heads, at.row, keys[None, None, None])
        s, seen, _ = modify(problem, tensors, by_head(_products(q, k)) * problem.scale, seen, place, at.position)
        if problem.custom is not None:
            own = Modified(problem.custom, tensors, s, seen, place._replace(row=at.position))
            s, seen = own.scores, own.seen
        s = s.where(seen, -torch.inf)
        new_max = torch.maximum(row_max, s.amax(-1, keepdim=True))
        finite = new_max.where(new_max != -torch.inf, 0)
        p, rescale = (s - finite).exp(), (row_max - finite).exp()
        acc = acc * rescale + by_head(by_kv_head(p) @ v)
        row_max, row_sum = new_max, row_sum * rescale + p.sum(-1, keepdim=True)
    out = (acc / row_sum).where((at.start < at.reach) & (row_sum != 0), 0)
    return out.transpose(1, 2), (row_max + row_sum.log())[..., 0].mT


def attend(problem: Problem, tensors: dict[str, Tensor], out: Tensor, lse: Tensor) -> None:
    """Write the results into `out` and `lse`."""
    out, lse = _bshd(problem.q_layout, out), lse.view(problem.entries, problem.heads, -1).mT
    with torch.no_grad(), torch.autocast(problem.device.type, enabled=False):
        if problem.sequences == 0:
            out.zero_()
            lse[:] = tensors.get("sinks", -torch.inf)
            return
        q, tokens = _bshd(problem.q_layout, tensors["q"]).flatten(0, 1), Tokens.of(problem, tensors)
        q, spoilt = q.to(problem.lse_dtype), tokens.spoilt(problem, tensors.get("block_table"))
        for block in _blocks(problem, tokens.row):
            outs, lses = _attend(problem, tensors, q[block], tokens.pick(block))
            where = block // problem.q_size, block % problem.q_size
            out[where] = outs.masked_fill(spoilt[block, None, None], torch.nan).to(out.dtype)
            lse[where] = lses.masked_fill(spoilt[block, None], torch.nan)
