"""Allocate and launch, as operators that `torch.compile` can see.

Their FLOPs are those of the products that the reference would do as matrix products.
"""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from headway.depth import launches, plan
from headway.depth.launches import Given, Merge, Pass, Problem
from headway.runtime.card import Card, card_of
from headway.runtime.operator import Operator, define_operator
from headway.runtime.tensors import materialised

TITLE = "headway's attention over depth"


def _card(device: torch.device) -> Card:
    card = card_of(device)
    assert card is not None
    return card


def _empty(like: Tensor, shape: Sequence[int] | None = None, dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(like.shape if shape is None else shape, dtype=dtype or like.dtype, device=like.device)


def _readable(x: Tensor, dim: int) -> Tensor:
    """`x` itself if the kernels can read its rows of `dim` values in place, or else a copy."""
    x = materialised(x)
    if x.is_contiguous() and x.data_ptr() % launches.alignment(dim, x.dtype) == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _planes(tensors: Sequence[Tensor | None], stacked: bool, count: int) -> Sequence[Tensor | None]:
    if not stacked:
        return tensors
    return [None] * count if tensors[0] is None else tensors[0].unbind()


def _named(name: str, planes: Sequence[Tensor | None], dim: int) -> dict[str, Tensor]:
    return {f"{name}{i}": _readable(x, dim) for i, x in enumerate(planes) if x is not None}


def _run(steps: Pass, device: torch.device, buffers: dict[str, Tensor]) -> None:
    for name, shape in steps.scratch.items():
        buffers[name] = torch.empty(shape, dtype=torch.float32, device=device)
    for launch in steps.launches:
        launch(buffers)


def _problem(sources: list[Tensor], queries: Tensor, stacked: bool) -> Problem:
    first, (asked, dim) = sources[0], queries.shape
    shape = plan.Shape(first.shape[0] if stacked else len(sources), asked, dim, first.dtype)
    return Problem(shape, math.prod(first.shape[stacked:-1]), queries.dtype, first.device)


@functools.lru_cache(1024)
def _forward_pass(problem: Problem, eps: float) -> Pass:
    card = _card(problem.device)
    return launches.forward(problem, eps, plan.plan_forward(problem.shape, card), card)


@functools.lru_cache(1024)
def _backward_pass(problem: Problem, given: Given) -> Pass:
    card = _card(problem.device)
    return launches.backward(problem, given, plan.plan_backward(problem.shape, card, any(given.carried)), card)


def _allocate_forward(sources: list[Tensor], queries: Tensor, eps: float, stacked: bool, *_: object) -> list[Tensor]:
    """The outputs, the LSEs and the records. A stack is a list of one tensor, here and in the backward pass."""
    first, asked = sources[0], queries.shape[0]
    tokens, count = (first.shape[1:-1], first.shape[0]) if stacked else (first.shape[:-1], len(sources))
    leading = [(asked, *tokens)] if stacked else [tuple(tokens)] * asked
    return [
        *(_empty(first, (*shape, first.shape[-1])) for shape in leading),
        *(_empty(first, shape, torch.float32) for shape in leading),
        _empty(first, (*tokens, asked + 1, count + 1), torch.float32),
    ]


def _padding(sources: list[Tensor], used: Tensor | None) -> int:
    """How many of the first sources stand only for those to come. `used`, on the host, counts the others."""
    return len(sources) - int(used) if type(used) is Tensor else 0


def _products(sources: list[Tensor], queries: Tensor, used: Tensor | None) -> int:
    return sum(x.numel() for x in sources[_padding(sources, used) :]) * queries.shape[0]


def _forward(
    sources: list[Tensor], queries: Tensor, eps: float, stacked: bool, used: Tensor | None = None
) -> list[Tensor]:
    *results, records = _allocate_forward(sources, queries, eps, stacked)
    sources = sources[_padding(sources, used) :]  # whose records are packed at the start of their room
    problem, half = _problem(sources, queries, stacked), len(results) // 2
    count, asked, dim, _ = problem.shape
    if problem.tokens:
        buffers = {"queries": _readable(queries, dim), "records": records}
        buffers |= _named("source", _planes(sources, stacked, count), dim)
        buffers |= _named("out", _planes(results[:half], stacked, asked), dim)
        buffers |= _named("lse", _planes(results[half:], stacked, asked), 1)
        _run(_forward_pass(problem, eps), problem.device, buffers)
    return [*results, records]


def _allocate_backward(sources: list[Tensor], queries: Tensor, *_: object) -> list[Tensor]:
    """The gradients of the sources, and then of the queries."""
    return [_empty(x) for x in (*sources, queries)]


def _backward(
    sources: list[Tensor],
    queries: Tensor,
    records: Tensor,
    out: Tensor | None,
    douts: Sequence[Tensor | None],
    dlses: Sequence[Tensor | None],
    carried: Sequence[Tensor | None],
    stacked: bool,
    used: Tensor | None = None,
    eps: float = 0.0,
    learns: bool = True,
) -> list[Tensor]:
    """`eps` is for this pass's own gradient. Under vmap, the queries' gradient is right only if the call `learns`."""
    *gradients, dqueries = _allocate_backward(sources, queries)
    padding = _padding(sources, used)
    for x in gradients[:padding]:
        x.zero_()
    sources, dsources, carried = sources[padding:], gradients[padding:], carried[padding:]
    problem = _problem(sources, queries, stacked)
    count, asked, dim, _ = problem.shape
    if not problem.tokens:
        return [*gradients, dqueries.zero_()]
    douts, dlses = _planes(douts, stacked, asked), _planes(dlses, stacked, asked)
    buffers = {"queries": _readable(queries, dim), "records": _readable(records, 4), "dqueries": dqueries}
    if out is not None:
        buffers["out"] = _readable(out, dim)
    buffers |= _named("source", _planes(sources, stacked, count), dim)
    buffers |= _named("dsource", _planes(dsources, stacked, count), dim)
    buffers |= _named("dout", douts, dim) | _named("dlse", dlses, 1) | _named("carried", carried, dim)
    given = Given(*(tuple(x is not None for x in planes) for planes in (douts, dlses, carried)))
    _run(_backward_pass(problem, given), problem.device, buffers)
    return [*gradients, dqueries]


def _define_passes(name: str, capturable: bool) -> tuple[Operator, Operator]:
    return define_operator(
        f"{name}_forward(Tensor[] sources, Tensor queries, float eps, bool stacked, Tensor? used=None) -> Tensor[]",
        _forward,
        _allocate_forward,
        title=TITLE,
        flops=lambda sources, queries, eps, stacked, used=None: 4 * _products(sources, queries, used),
        capturable=capturable,
    ), define_operator(
        f"{name}_backward(Tensor[] sources, Tensor queries, Tensor records, Tensor? out,"
        " Tensor?[] douts, Tensor?[] dlses, Tensor?[] carried, bool stacked, Tensor? used=None,"
        " float eps=0.0, bool learns=True) -> Tensor[]",
        _backward,
        _allocate_backward,
        title=TITLE,
        flops=lambda sources, queries, *rest: 8 * _products(sources, queries, rest[6] if len(rest) > 6 else None),
        capturable=capturable,
    )


forward, backward = _define_passes("depth", capturable=True)
# For calls with `used`. They read it on the host, so a CUDA graph would replay one block's count for every block.
padded_forward, padded_backward = _define_passes("depth_padded", capturable=False)


def _merge(out: Tensor, query: Tensor | None, gain: Tensor | None, norm: bool) -> Merge:
    query_dtype, gain_dtype = (None if x is None else x.dtype for x in (query, gain))
    return Merge(math.prod(out.shape[:-1]), out.shape[-1], out.dtype, query_dtype, norm, gain_dtype, out.device)


def _rows(dim: int, **tensors: Tensor | None) -> dict[str, Tensor]:
    return {name: _readable(x, dim) for name, x in tensors.items() if x is not None}


@functools.lru_cache(1024)
def _merge_forward_pass(merge: Merge, adds: bool, eps: float, norm_eps: float) -> Pass:
    return launches.forward_merge(merge, adds, eps, norm_eps, plan.plan_merge_forward(merge.dim))


@functools.lru_cache(1024)
def _merge_backward_pass(merge: Merge, carried: bool) -> Pass:
    card = _card(merge.device)
    return launches.backward_merge(merge, carried, plan.plan_merge_backward(merge.dim, merge.dtype, card), card)


def _allocate_merge_forward(
    out: Tensor, lse: Tensor | None, running: Tensor | None, update: Tensor | None, *_: object
) -> list[Tensor]:
    """The hidden state, the records and, if there is an update, the new running sum."""
    results = [_empty(out), _empty(out, (*out.shape[:-1], 4), torch.float32)]
    return results if update is None else [*results, _empty(out)]


def _merge_forward(
    out: Tensor,
    lse: Tensor | None,
    running: Tensor | None,
    update: Tensor | None,
    query: Tensor | None,
    gain: Tensor | None,
    eps: float,
    norm_eps: float | None,
) -> list[Tensor]:
    results = _allocate_merge_forward(out, lse, running, update)
    merge = _merge(out, query, gain, norm_eps is not None)
    if merge.tokens:
        buffers = _rows(merge.dim, out=out, running=running, update=update, query=query, gain=gain) | _rows(1, lse=lse)
        buffers |= zip(("hidden", "records", "new_running"), results, strict=False)
        _run(_merge_forward_pass(merge, update is not None, eps, norm_eps or 0.0), merge.device, buffers)
    return results


def _merge_gradients(out: Tensor, query: Tensor | None, gain: Tensor | None, *_: object) -> dict[str, Tensor]:
    """The gradient of `out`; with a query, those of the LSE, the sum and the query; and the gain's, if there is one."""
    gradients = {"dout": _empty(out)}
    if query is not None:
        dlse = _empty(out, out.shape[:-1], torch.float32)
        gradients |= {"dlse": dlse, "drunning": _empty(out), "dquery": _empty(query)}
    return gradients if gain is None else gradients | {"dgain": _empty(gain)}


def _merge_backward(
    out: Tensor,
    query: Tensor | None,
    gain: Tensor | None,
    running: Tensor | None,
    records: Tensor,
    dhidden: Tensor,
    carried: Tensor | None,
    norm: bool,
    *_: object,
) -> list[Tensor]:
    """The schema's last arguments are for this pass's own gradient and for vmap, as in `_backward`."""
    gradients, merge = _merge_gradients(out, query, gain), _merge(out, query, gain, norm)
    if not merge.tokens:
        return [x.zero_() for x in gradients.values()]
    buffers = _rows(merge.dim, out=out, query=query, gain=gain, running=running, dhidden=dhidden, carried=carried)
    buffers |= _rows(4, records=records) | gradients
    _run(_merge_backward_pass(merge, carried is not None), merge.device, buffers)
    return list(gradients.values())


merge_forward = define_operator(
    "depth_merge_forward(Tensor out, Tensor? lse, Tensor? running, Tensor? update, Tensor? query, Tensor? gain,"
    " float eps, float? norm_eps) -> Tensor[]",
    _merge_forward,
    _allocate_merge_forward,
    title=TITLE,
    flops=lambda out, lse, *_: 0 if lse is None else 2 * out.numel(),
)
merge_backward = define_operator(
    "depth_merge_backward(Tensor out, Tensor? query, Tensor? gain, Tensor? running, Tensor records,"
    " Tensor dhidden, Tensor? carried, bool norm,"
    " Tensor? lse=None, float eps=0.0, float? norm_eps=None, bool learns=True) -> Tensor[]",
    _merge_backward,
    lambda *arguments: list(_merge_gradients(*arguments).values()),
    title=TITLE,
    flops=lambda out, query, *_: 0 if query is None else 4 * out.numel(),
)
