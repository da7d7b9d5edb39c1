"""Dense attention's derivatives beyond the first: the reference's pieces, in a form that autograd can follow."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from headway.call.arguments import LEARNED, Extras, Options, present
from headway.call.problem import Problem, describe
from headway.dense import reference
from headway.dense.reference import Piece
from headway.runtime.derivatives import Term

POINT = ("q", "k", "v", *LEARNED, "dout", "dlse")
_BY_ROW, _BY_KEY = ("q", "dout", "dlse"), ("k", "v")
# Autograd keeps some dozens of tensors of a piece's scores. With fewer rows, a piece's keys would cost more than those.
_SCORES, _ROWS = 2**20, 32


def _arranged(problem: Problem, name: str, x: Tensor) -> Tensor:
    """A view `[B, Hkv, group or 1, L, D or 1]`."""
    return reference.by_row(problem, x.contiguous()) if name == "dlse" else reference.grouped(problem, x)


def _cut(problem: Problem, piece: Piece, i: int, x: Tensor) -> Tensor:
    name = POINT[i]
    return x if name in LEARNED else _arranged(problem, name, x)[..., piece.keys if name in _BY_KEY else piece.rows, :]


def _clean(problem: Problem, points: Sequence[list[Tensor | None]], names: Sequence[str]) -> Tensor:
    """Put 0 for each NaN or Inf in the tensors of these names, and tell which rows or keys had one.

    In a product, it would spread to those that are hidden from it.
    """
    spoiled = []
    for point in points:
        for i in map(POINT.index, names):
            if (x := point[i]) is not None:
                spoiled.append(~_arranged(problem, POINT[i], x).isfinite().all(-1, keepdim=True))
                point[i] = x.nan_to_num(0, 0, 0)
    return functools.reduce(torch.logical_or, spoiled)


def _value(
    problem: Problem, extras: Mapping[str, Tensor], piece: Piece, spoiled: Tensor, *views: Tensor | None
) -> Tensor:
    x = {**extras, **{name: view for name, view in zip(POINT, views, strict=True) if view is not None}}
    products = x["q"] @ x["k"].mT + torch.where(spoiled, torch.nan, 0)
    # What is hidden may be large enough to overflow, and so is dropped before the cap as well as after it.
    s, seen, _ = reference.scores_of(problem, x, piece, products.where(reference.by_group(problem, piece.seen), 0))
    if "sinks" in x:
        s = torch.cat([s, reference.sinks_of(problem, x).expand(*s.shape[:-1], 1)], -1)
    if s.shape[-1] == 0:
        return s.sum()
    # From the row's largest score, so that a huge bias does not round the logarithm of the sum away.
    largest = s.detach().amax(-1, keepdim=True)
    live = largest != -torch.inf
    s = (s - largest).where(live, 0)
    p = reference.dropper(problem, x, piece)(s.softmax(-1)[..., : products.shape[-1]].where(seen, 0))
    value = (p @ x["v"] * x["dout"]).sum()
    if "dlse" in x:
        value = value + ((s.logsumexp(-1, keepdim=True) + largest).where(live, 0) * x["dlse"]).sum()
    return value


def _sinks_alone(*views: Tensor | None) -> Tensor:
    x = {name: view for name, view in zip(POINT, views, strict=True) if view is not None}
    return (x["sinks"][:, None].nan_to_num(neginf=0) * x["dlse"]).sum()


def terms(
    point: list[Tensor | None], directions: Sequence[list[Tensor | None]], extras: Extras, options: Options
) -> Iterator[Term]:
    """`extras` lacks those that are in the point."""
    x = {name: each for name, each in zip(POINT, point, strict=True) if each is not None}
    problem = describe(x["q"], x["k"], x["v"], extras._replace(**{name: x.get(name) for name in LEARNED}), options)
    if 0 in problem.limits and "sinks" in x and "dlse" in x:  # there is no piece, and each row's LSE is its sink
        yield Term(lambda _, whole: whole, _sinks_alone)
    rows, keys = (_clean(problem, [point, *directions], names) for names in (_BY_ROW, _BY_KEY))
    given = present(extras)
    for piece in reference.pieces(problem, given, _SCORES, _ROWS):
        spoiled = rows[..., piece.rows, :] | keys[..., piece.keys, :].mT
        yield Term(functools.partial(_cut, problem, piece), functools.partial(_value, problem, given, piece, spoiled))
