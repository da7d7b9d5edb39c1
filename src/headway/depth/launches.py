"""Each pass as a list of launches, described without any tensor.

Buffers go by name. A tuple of planes called `source` is the buffers `source0`, `source1` and so on.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from headway.depth.kernels.backward_single import backward_single
from headway.depth.kernels.backward_slopes import backward_slopes
from headway.depth.kernels.backward_tiles import backward_tiles
from headway.depth.kernels.forward_logits import forward_logits
from headway.depth.kernels.forward_mix import forward_mix
from headway.depth.kernels.forward_resident import forward_resident
from headway.depth.kernels.forward_single import forward_single
from headway.depth.kernels.merge_backward import merge_backward
from headway.depth.kernels.merge_forward import merge_forward
from headway.depth.kernels.sum_partials import sum_partials
from headway.depth.plan import Plan, Shape, Tile
from headway.runtime.arguments import Long, Pointer
from headway.runtime.card import Card
from headway.runtime.launch import Launch
from headway.runtime.sizes import cdiv, padded


class Sizes(NamedTuple):
    """The counts that a kernel learns at run time."""

    tokens: int
    sources: int
    queries: int


class Problem(NamedTuple):
    """One call of phase 1."""

    shape: Shape
    tokens: int
    query_dtype: torch.dtype
    device: torch.device


class Given(NamedTuple):
    """Which of a backward pass's incoming gradients exist."""

    douts: tuple[bool, ...]
    dlses: tuple[bool, ...]
    carried: tuple[bool, ...]


class Merge(NamedTuple):
    """One call of phase 2. With no `query_dtype` it only normalises, and with no `gain_dtype` its norm has no gain."""

    tokens: int
    dim: int
    dtype: torch.dtype
    query_dtype: torch.dtype | None
    norm: bool
    gain_dtype: torch.dtype | None
    device: torch.device


class Pass(NamedTuple):
    """Launches to run in order, and the shapes of the float32 scratch buffers that they need."""

    launches: list[Launch]
    scratch: dict[str, tuple[int, ...]]


def alignment(dim: int, dtype: torch.dtype) -> int:
    """What every row's address is a multiple of, and so also every plane's in a stack, whatever the token count."""
    return math.gcd(16, dim * dtype.itemsize)


def _rows(name: str | None, dim: int, dtype: torch.dtype) -> Pointer:
    return Pointer(name, dtype, alignment(dim, dtype))


def _floats(name: str) -> Pointer:
    return Pointer(name, torch.float32)


def _planes(name: str, given: Sequence[bool], dim: int, dtype: torch.dtype) -> tuple[Pointer, ...]:
    given = [*given] + [False] * (padded(len(given)) - len(given))
    return tuple(_rows(f"{name}{i}" if there else None, dim, dtype) for i, there in enumerate(given))


def _launch(kernel: Any, device: torch.device, tile: Tile, grid: tuple[int, ...], *args: Any) -> Launch:
    return Launch(kernel, device, grid, args, num_warps=tile.warps, num_stages=tile.stages)


def _shares(tokens: int, tile: Tile, card: Card, runs: int = 1) -> int:
    """How many persistent programs share the tokens, when each row is cut into `runs`."""
    return min(cdiv(tokens, tile.tokens), max(1, card.sms * tile.per_sm // runs))


def _sum(device: torch.device, totals: dict[str, torch.dtype], shares: int, size: int) -> Launch:
    pointers = tuple(Pointer(name, dtype) for name, dtype in totals.items())
    tile = Tile(256, 32, 8) if device.type == "cuda" else Tile(8, 4096, 8)  # the interpreter pays by the program
    grid = (cdiv(size, tile.width), len(totals))
    columns = Long(size, math.gcd(size, 4))
    return _launch(sum_partials, device, tile, grid, _floats("partials"), pointers, shares, columns, *tile[:2])


def forward(problem: Problem, eps: float, plan: Plan, card: Card) -> Pass:
    (count, asked, dim, dtype), tokens, query_dtype, device = problem
    sources = _planes("source", [True] * count, dim, dtype)
    outs = _planes("out", [True] * asked, dim, dtype)
    lses = _planes("lse", [True] * asked, 1, torch.float32)
    queries, records, sizes = _rows("queries", dim, query_dtype), _floats("records"), Sizes(tokens, count, asked)
    tile, first = plan.main, plan.first

    if first is None:
        args = (sources, queries, outs, lses, records, sizes, eps, dim, tile.width)
        grid = (cdiv(tokens, tile.tokens),)
        if plan.kernel == "resident":
            return Pass([_launch(forward_resident, device, tile, grid, *args)], {})
        return Pass([_launch(forward_single, device, tile, grid, *args, tile.tokens, tile.stages)], {})

    logits = (sources, queries, records, sizes, eps, dim, first.width, first.tokens, first.queries)
    mix = (sources, outs, lses, records, sizes, dim, tile.width, tile.sources, tile.queries)
    # Few tokens, as when decoding, are cut across their columns until they fill the card.
    cuts = min(cdiv(dim, tile.width), cdiv(8 * card.sms, tokens))
    launches = [
        _launch(forward_logits, device, first, (cdiv(tokens, first.tokens), count), *logits),
        _launch(forward_mix, device, tile, (tokens, cuts), *mix),
    ]
    return Pass(launches, {})


def backward(problem: Problem, given: Given, plan: Plan, card: Card) -> Pass:
    (count, asked, dim, dtype), tokens, query_dtype, device = problem
    sources, dsources = (_planes(name, [True] * count, dim, dtype) for name in ("source", "dsource"))
    douts, dlses = _planes("dout", given.douts, dim, dtype), _planes("dlse", given.dlses, 1, torch.float32)
    carried = _planes("carried", given.carried, dim, dtype) if any(given.carried) else None
    queries, records, sizes = _rows("queries", dim, query_dtype), _floats("records"), Sizes(tokens, count, asked)
    tile, first = plan.main, plan.first
    runs = cdiv(dim, tile.width)
    shares = _shares(tokens, tile, card, runs)
    launches: list[Launch] = []
    scratch: dict[str, tuple[int, ...]] = {"partials": (shares, asked, dim)}

    slopes = None
    if first is not None:
        slopes, scratch["slopes"] = _floats("slopes"), (tokens, asked + 1, count + 1)
        args = (sources, records, douts, dlses, slopes, sizes, dim, first.width, first.tokens)
        grid = (cdiv(tokens, first.tokens),)
        launches.append(_launch(backward_slopes, device, first, grid, *args, first.sources, first.queries))

    shared = (douts, dlses, carried, dsources, _floats("partials"), sizes, dim, tile.width, tile.tokens)
    if plan.kernel == "single":
        single = (sources, queries, _rows("out", dim, dtype), records, *shared, tile.stages)
        launches.append(_launch(backward_single, device, tile, (shares,), *single))
    else:
        tiles = (sources, queries, records, slopes, *shared, tile.sources, tile.queries, count == 1, tile.stages)
        launches.append(_launch(backward_tiles, device, tile, (runs, shares), *tiles))
    return Pass([*launches, _sum(device, {"dqueries": query_dtype}, shares, asked * dim)], scratch)


def _optional_rows(merge: Merge, name: str, dtype: torch.dtype | None, there: bool = True) -> Pointer | None:
    return _rows(name, merge.dim, dtype) if there and dtype is not None else None


def forward_merge(merge: Merge, adds: bool, eps: float, norm_eps: float, tile: Tile) -> Pass:
    merges = merge.query_dtype is not None
    args = (
        _rows("out", merge.dim, merge.dtype),
        _rows("lse", 1, torch.float32) if merges else None,
        _optional_rows(merge, "running", merge.dtype, merges),
        _optional_rows(merge, "update", merge.dtype, adds),
        _optional_rows(merge, "query", merge.query_dtype),
        _optional_rows(merge, "gain", merge.gain_dtype),
        _rows("hidden", merge.dim, merge.dtype),
        _optional_rows(merge, "new_running", merge.dtype, adds),
        _floats("records"),
        *(merge.tokens, eps, norm_eps, merge.dim, tile.width, tile.tokens, merge.norm),
    )
    return Pass([_launch(merge_forward, merge.device, tile, (cdiv(merge.tokens, tile.tokens),), *args)], {})


def backward_merge(merge: Merge, carried: bool, tile: Tile, card: Card) -> Pass:
    merges = merge.query_dtype is not None
    totals = {name: dtype for name, dtype in (("dquery", merge.query_dtype), ("dgain", merge.gain_dtype)) if dtype}
    shares = _shares(merge.tokens, tile, card)
    args = (
        _rows("out", merge.dim, merge.dtype),
        _optional_rows(merge, "running", merge.dtype, merges),
        _optional_rows(merge, "query", merge.query_dtype),
        _optional_rows(merge, "gain", merge.gain_dtype),
        _floats("records"),
        _rows("dhidden", merge.dim, merge.dtype),
        _optional_rows(merge, "carried", merge.dtype, carried),
        _rows("dout", merge.dim, merge.dtype),
        _floats("dlse") if merges else None,
        _optional_rows(merge, "drunning", merge.dtype, merges),
        _floats("partials") if totals else None,
        *(merge.tokens, merge.dim, tile.width, tile.tokens, merge.norm, tile.stages),
    )
    launch = _launch(merge_backward, merge.device, tile, (shares,), *args)
    if not totals:
        return Pass([launch], {})
    return Pass([launch, _sum(merge.device, totals, shares, merge.dim)], {"partials": (len(totals), shares, merge.dim)})
