"""The backward operators' own gradients, from the reference, some tokens at a time."""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from headway.depth import ops, reference
from headway.runtime.derivatives import Point, Term, define_derivative
from headway.runtime.operator import save, saved

# Values in one piece of the tensors that have tokens.
_PIECE = 2**24


def _by_tokens(
    point: list[Any], directions: Sequence[list[Any]], weights: int, value: Callable[..., Tensor]
) -> Iterator[Term]:
    """The point begins with so many `weights`, and rows `[..., D]`. Terms see the others as `[tokens, D or 1]`."""
    tokens, dim = math.prod(point[weights].shape[:-1]), point[weights].shape[-1]
    for tensors in (point, *directions):
        tensors[:] = [None if x is None else x.contiguous() for x in tensors]

    def cut(at: slice, i: int, x: Tensor) -> Tensor:
        return x if i < weights else x.view(tokens, -1)[at]

    step = max(1, _PIECE // (dim * len(point)))
    return (Term(functools.partial(cut, slice(i, i + step)), value) for i in range(0, tokens, step))


def _attend_value(eps: float, queries: Tensor, *planes: Any) -> Tensor:
    """`planes` are the sources, the outputs' gradients and the LSEs'."""
    count = len(planes) - 2 * len(queries)
    out, lse = reference.attend(torch.stack(planes[:count]), queries, eps)
    pairs = zip((*out.unbind(), *lse[..., None].unbind()), planes[count:], strict=True)
    return sum(((x * gradient).sum() for x, gradient in pairs if gradient is not None), out.new_zeros(()))


def _merge_value(eps: float, norm_eps: float | None, query: Any, gain: Any, out: Any, *rows: Any) -> Any:
    lse, running, dhidden = rows
    hidden = out if query is None else reference.merge(out, lse[:, 0], running, query, eps)
    return ((hidden if norm_eps is None else reference.rms_norm(hidden, gain, norm_eps)) * dhidden).sum()


_attend_derivative = define_derivative(
    "depth_derivative",
    "float eps",
    lambda point, directions, *eps: _by_tokens(point, directions, 1, functools.partial(_attend_value, *eps)),
    title=ops.TITLE,
)
_merge_derivative = define_derivative(
    "depth_merge_derivative",
    "float eps, float? norm_eps",
    lambda point, directions, *eps: _by_tokens(point, directions, 2, functools.partial(_merge_value, *eps)),
    title=ops.TITLE,
)


def save_backward(ctx: Any, arguments: Sequence[Any], results: Any) -> None:
    sources, queries, _, _, douts, dlses, _, ctx.stacked, _, ctx.eps, _ = arguments
    save(ctx, queries, *sources, *douts, *dlses)
    ctx.set_materialize_grads(False)


def _unstacked(x: Tensor | None, count: int) -> list[Tensor | None]:
    return [None] * count if x is None else list(x.unbind())


def differentiate_backward(ctx: Any, *directions: Tensor | None) -> tuple[Any, ...]:
    """The records and the output count as functions of the sources and the queries, and get no gradient."""
    (queries, *planes), (*of_sources, of_queries) = saved(ctx), directions
    dcarried = [x if need else None for x, need in zip(of_sources, ctx.needs[6], strict=False)]
    count, asked = len(planes[0] if ctx.stacked else of_sources), len(queries)
    wanted = [*ctx.needs[0], *ctx.needs[4], *ctx.needs[5]]
    if ctx.stacked:
        sizes = count, asked, asked
        planes = [plane for x, n in zip(planes, sizes, strict=True) for plane in _unstacked(x, n)]
        wanted = [want for want, n in zip(wanted, sizes, strict=True) for _ in range(n)]
        of_sources = _unstacked(of_sources[0], count)
    direction = [of_queries, *of_sources, *[None] * 2 * asked]
    dqueries, *found = _attend_derivative([queries, *planes], [direction], [ctx.needs[1], *wanted], [ctx.eps])
    parts: list[Any] = [found[:count], found[count:-asked], found[-asked:]]
    if ctx.stacked:
        parts = [None if part[0] is None else [torch.stack(part)] for part in parts]
    return parts[0], dqueries, None, None, parts[1], parts[2], dcarried


# Where the point's query, gain, output, LSE, running sum and gradient are among `merge_backward`'s arguments.
_merge_point = operator.itemgetter(1, 2, 0, 8, 3, 5)


def save_merge_backward(ctx: Any, arguments: Sequence[Any], results: Any) -> None:
    save(ctx, *_merge_point(arguments))
    ctx.eps = arguments[9:11]
    ctx.set_materialize_grads(False)


def differentiate_merge_backward(ctx: Any, *directions: Tensor | None) -> Point:
    query, gain, *_ = point = saved(ctx)
    names = ["out", *["lse", "running", "query"] * (query is not None), *["gain"] * (gain is not None)]
    of = dict(zip(names, directions, strict=True))
    direction = [*map(of.get, ("query", "gain", "out", "lse", "running")), None]
    results = _merge_derivative(point, [direction], list(_merge_point(ctx.needs)), ctx.eps)
    dquery, dgain, dout, dlse, drunning, ddhidden = results
    return dout, dquery, dgain, drunning, None, ddhidden, of["running"] if ctx.needs[6] else None, None, dlse
