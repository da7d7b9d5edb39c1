"""Derivatives beyond the first, in reverse mode, from a definition in PyTorch that is taken a piece at a time.

A backward pass is the gradient of one number, `f = <dout, out> + <dlse, lse>`. Its *point* `x` holds the forward's
inputs and those gradients. With *directions* `t1 ... tn` that are shaped like the point, let

    D(x; t1 ... tn) = the gradient by x of f's derivative along t1, then t2, and so on.

Given gradients `t` for a backward's results, its own backward is `D(x; t)`. Given gradients `u` for the results of `D`,
those of `x` are `D(x; t1 ... tn, u)`. Derivatives commute, so those of `ti` are `D` with `u` in the place of `ti`. One
operator therefore serves every order. `f` is a sum of terms, and autograd holds the graph of just one at a time.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.runtime.operator import define_operator, save, saved
from headway.runtime.vmap import Fold, define_vmap

# None is an input that the call lacks, or in a direction, zeros.
Point = Sequence[Tensor | None]


class Term(NamedTuple):
    """`cut(i, x)` is the view that the term reads of a tensor like the point's `i`th, and `value` takes those views."""

    cut: Callable[[int, Tensor], Tensor]
    value: Callable[..., Tensor]


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _add_term(term: Term, point: Point, directions: Sequence[Point], totals: Point) -> None:
    steps = [{i: term.cut(i, x) for i, x in enumerate(step) if x is not None} for step in (*directions, totals)]
    leaves = {i: term.cut(i, x).detach().to(_wide(x)) for i, x in enumerate(point) if x is not None}
    for i in set().union(*steps):
        leaves[i].requires_grad_()
    value = term.value(*map(leaves.get, range(len(point))))
    pairs = [(value, torch.ones_like(value))]
    for step in steps:
        pairs = [(x, seed.to(x.dtype)) for x, seed in pairs if x.requires_grad]
        if not pairs:
            return
        (outputs, seeds), inputs = zip(*pairs, strict=True), [leaves[i] for i in step]
        gradients = torch.autograd.grad(outputs, inputs, seeds, create_graph=step is not steps[-1], allow_unused=True)
        pairs = [(x, y) for x, y in zip(gradients, step.values(), strict=True) if x is not None]
    for x, total in pairs:
        total += x


def _apart(items: Sequence[Any], size: int) -> list[list[Any]]:
    return [list(items[i : i + size]) for i in range(0, len(items), size)]


def _zeros(point: Point, directions: Point, wanted: Sequence[bool], *_: Any) -> list[Tensor]:
    """The results, each of them empty unless it is `wanted`."""
    first = next(x for x in point if x is not None)
    return [
        x.new_zeros(x.shape) if want and x is not None else first.new_zeros(0)
        for x, want in zip(point, wanted, strict=True)
    ]


def define_derivative(
    name: str, constants: str, terms: Callable[..., Iterable[Term]], *, title: str, fold: Fold | None = None
) -> Callable[..., list[Tensor | None]]:
    """Register `D` as `headway::<name>`, whose schema ends in the `constants`.

    `terms(point, directions, *constants)` are those of `f`. It may replace the tensors in those lists by others that
    give the same results. What is returned is `D` itself, as a function of `(point, directions, wanted, constants)`
    that gives None for each result that is not wanted, or is zero for lack of a direction.
    """

    def run(point: list[Tensor | None], directions: Point, wanted: Sequence[bool], *constants: Any) -> list[Tensor]:
        results, each = _zeros(point, directions, wanted), _apart(directions, len(point))
        # An operator runs with autograd switched off. Leaving inference mode switches it on again.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(results[0].device.type, enabled=False):
            totals = [
                torch.zeros_like(x, dtype=_wide(x)) if want else None for x, want in zip(results, wanted, strict=True)
            ]
            point, *each = ([None if x is None else x.detach() for x in tensors] for tensors in (point, *each))
            for term in terms(point, each, *constants):
                _add_term(term, point, each, totals)
        return [x if total is None else x.copy_(total) for x, total in zip(results, totals, strict=True)]

    def derivative(
        point: Point, directions: Sequence[Point], wanted: list[bool], constants: Any
    ) -> list[Tensor | None]:
        if not any(wanted) or any(all(x is None for x in direction) for direction in directions):
            return [None] * len(point)
        results = operator.registered(list(point), [x for each in directions for x in each], wanted, *constants)
        return [x if want else None for x, want in zip(results, wanted, strict=True)]

    def keep(ctx: Any, arguments: Sequence[Any], results: Any) -> None:
        point, directions, ctx.wanted, *constants = arguments
        save(ctx, *point, *directions, *(x if isinstance(x, Tensor) else None for x in constants))
        ctx.values = [None if isinstance(x, Tensor) else x for x in constants]
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Point, Point]:
        tensors, count = saved(ctx), len(ctx.values)
        constants = [value if x is None else x for x, value in zip(tensors[-count:], ctx.values, strict=True)]
        point, *directions = _apart(tensors[:-count], len(gradients))
        new = [x if want else None for x, want in zip(gradients, ctx.wanted, strict=True)]
        by_direction: list[Tensor | None] = []
        for i, wanted in enumerate(_apart(ctx.needs[1], len(point))):
            by_direction += derivative(point, [*directions[:i], new, *directions[i + 1 :]], wanted, constants)
        return derivative(point, [*directions, new], ctx.needs[0], constants), by_direction

    schema = f"{name}(Tensor?[] point, Tensor?[] directions, bool[] wanted, {constants}) -> Tensor[]"
    operator = define_operator(schema, run, _zeros, title=title, save=keep, backward=backward)
    define_vmap(operator, fold)
    return derivative
