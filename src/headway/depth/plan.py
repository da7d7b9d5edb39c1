"""From a problem and a card to kernels and tiles. No tile depends on the token count, so a new one compiles nothing."""

import functools
from typing import Literal, NamedTuple

import torch

from headway.runtime.card import Card
from headway.runtime.sizes import padded

MAX_SOURCES = 64
MAX_QUERIES = 64
MAX_DIM = 16384


class Shape(NamedTuple):
    """What the tiles depend on."""

    sources: int
    queries: int
    dim: int
    dtype: torch.dtype


class Tile(NamedTuple):
    """A program takes `tokens` x `width` values of each plane at a time.

    `sources` and `queries` are the padded counts of a tensor-core kernel, and `per_sm` the programs that a persistent
    kernel starts on each SM.
    """

    tokens: int
    width: int
    warps: int
    stages: int = 1
    per_sm: int = 0
    sources: int = 0
    queries: int = 0


class Plan(NamedTuple):
    """`main` writes the results. `first`, if any, is an earlier pass that takes the sums over whole rows."""

    kernel: Literal["single", "resident", "mix", "tiles"]
    main: Tile
    first: Tile | None = None


def _clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def _whole_rows(dim: int, least: int) -> Tile:
    """At least `least` values of each plane, 16 to a thread. Wide rows get 32, since each warp slows a row's sum."""
    width = padded(dim)
    tokens = _clamp(least // width, 1, 32)
    return Tile(tokens, width, _clamp(tokens * width // 512, 1, max(8, width // 1024)))


def _streamed(tile: Tile, planes: int, dtype: torch.dtype, card: Card, warps_per_sm: int) -> Tile:
    """Two tiles of each plane in flight, or four for a program that is alone on its SM, as shared memory allows."""
    per_sm = max(1, warps_per_sm // tile.warps) if tile.tokens * tile.width <= 512 * tile.warps else 1
    stage_bytes = per_sm * planes * tile.tokens * tile.width * dtype.itemsize
    return tile._replace(
        per_sm=per_sm, stages=_clamp(1 + card.shared_bytes * 3 // 4 // stage_bytes, 1, 3 if per_sm > 1 else 5)
    )


@functools.lru_cache(1024)
def plan_forward(shape: Shape, card: Card) -> Plan:
    sources, queries, width = padded(shape.sources), padded(shape.queries), padded(shape.dim)
    if queries == 1:
        return Plan("single", _streamed(_whole_rows(shape.dim, 512), 1, shape.dtype, card, 16))
    if sources <= 8 and sources * width <= 16384:
        return Plan("resident", Tile(1, width, _clamp(width // 512, 1, 16)))
    sources, queries, size = max(16, sources), max(16, queries), shape.dtype.itemsize
    logits = Tile(64, _clamp(width, 16, 8192 // size // max(32, queries)), 4, 3, queries=queries)
    run = _clamp(width, 16, 16384 // size // max(sources, queries))
    return Plan("mix", Tile(1, run, 4, 3, sources=sources, queries=queries), logits)


def _pairs(shape: Shape) -> tuple[int, int, int]:
    """Tokens, sources and queries for a tile whose rows and columns both reach the 16 that a product needs."""
    sources, queries = padded(shape.sources), padded(shape.queries)
    tokens = _clamp(16 // sources, 1, _clamp(64 // queries, 1, 8))
    return tokens, max(sources, 16 // tokens), max(queries, 16 // tokens)


@functools.lru_cache(1024)
def plan_backward(shape: Shape, card: Card, carried: bool) -> Plan:
    if shape.queries == 1:
        return Plan("single", _streamed(_whole_rows(shape.dim, 2048), 1 + carried, shape.dtype, card, 16))
    width, size = max(16, padded(shape.dim)), shape.dtype.itemsize
    tokens, sources, queries = _pairs(shape)
    rows, columns = tokens * sources, tokens * queries
    # Registers bound the accumulators. Shared memory holds the tiles in flight, the queries, and dv on its way out.
    stages = 3 if rows * queries <= 1024 else 2
    column_bytes = size * ((stages - 1) * (rows * (1 + carried) + columns) + rows) + 4 * max(16, queries)
    if size == 4:  # for products on the FMA units, Triton 3.8 takes about as much again as one tile of the gradients
        column_bytes += size * columns
    if shape.dtype == torch.float16:  # whose sources meet the slopes in float32
        column_bytes += 4 * rows
    room = card.shared_bytes - 8 * rows * ((stages - 1) * queries + columns) - (8 << 10)  # less the small matrices
    widest = min(16384 // size // max(rows, queries), padded(room // column_bytes + 1) // 2)
    main = Tile(tokens, min(width, widest), 8, stages, 1, sources, queries)
    if main.width < widest:
        main = main._replace(warps=4, per_sm=2)
    if width <= widest or shape.sources == 1:
        return Plan("tiles", main)
    return Plan("tiles", main, Tile(tokens, 256 // size, 2, 3, sources=sources, queries=queries))


@functools.lru_cache(1024)
def plan_merge_forward(dim: int) -> Tile:
    return _whole_rows(dim, 2048)


@functools.lru_cache(1024)
def plan_merge_backward(dim: int, dtype: torch.dtype, card: Card) -> Tile:
    return _streamed(_whole_rows(dim, 2048), 4, dtype, card, 8)
