"""From a problem and a card to kernels and tiles. No tile depends on the token count, so a new one compiles nothing."""

import functools
from typing import Literal, NamedTuple

import torch

from headway.device.card import Card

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


def padded(n: int) -> int:
    """The power of two at or above `n`."""
    return 1 << (n - 1).bit_length()


def _clamp(n: int, low: int, high: int) -> int:
    return max(low, min(n, high))


def _whole_rows(dim: int, stages: int = 1, warps_per_sm: int = 0) -> Tile:
    """Sixteen values of each plane to a thread, in at least four warps."""
    width = padded(dim)
    tokens = _clamp(2048 // width, 1, 32)
    warps = _clamp(tokens * width // 512, 4, 16)
    return Tile(tokens, width, warps, stages, warps_per_sm // warps)


def _stages(card: Card, stage_bytes: int, most: int) -> int:
    return _clamp(card.shared_bytes * 3 // 4 // stage_bytes + 1, 1, most)


@functools.cache
def plan_forward(shape: Shape, card: Card) -> Plan:
    sources, queries, width = padded(shape.sources), padded(shape.queries), padded(shape.dim)
    size = shape.dtype.itemsize
    if shape.queries == 1:
        return Plan("single", _whole_rows(shape.dim, _stages(card, max(width, 2048) * size, 3)))
    if sources <= 8 and sources * width <= 16384:
        return Plan("resident", Tile(1, width, _clamp(width // 512, 1, 16)))
    queries = max(16, queries)
    logits = Tile(64, _clamp(width, 16, 256 // size), 4, 3, queries=queries)
    return Plan(
        "mix",
        Tile(1, _clamp(width, 16, 8192 // size // max(queries, sources)), 4, 3, 0, max(16, sources), queries),
        logits,
    )


def _pairs(shape: Shape) -> tuple[int, int, int]:
    """Tokens, sources and queries for a tile whose rows and columns both reach the 16 that a product needs."""
    sources, queries = padded(shape.sources), padded(shape.queries)
    tokens = _clamp(16 // sources, 1, _clamp(64 // queries, 1, 4))
    return tokens, max(sources, 16 // tokens), max(queries, 16 // tokens)


@functools.cache
def plan_backward(shape: Shape, card: Card, carried: bool) -> Plan:
    width, size = max(16, padded(shape.dim)), shape.dtype.itemsize
    if shape.queries == 1:
        stage_bytes = max(width, 2048) * size * (1 + carried)
        return Plan("single", _whole_rows(shape.dim, _stages(card, stage_bytes, 3), 16))
    tokens, sources, queries = _pairs(shape)
    rows = tokens * (sources * (1 + carried) + queries)
    widest = 16384 // size // max(16, tokens * sources, queries)
    while widest * rows * size > card.shared_bytes // 3:
        widest //= 2
    if width <= widest:
        return Plan(
            "tiles", Tile(tokens, width, _clamp(width // 64, 4, 8), 3, 1 if width > 256 else 2, sources, queries)
        )
    main = Tile(tokens, widest // 2, 4, 3, 2, sources, queries)
    first = Tile(tokens, 256 // size, 2, 3, 0, sources, queries)
    return Plan("tiles", main, first if shape.sources > 1 else None)


@functools.cache
def plan_merge_forward(dim: int) -> Tile:
    return _whole_rows(dim)


@functools.cache
def plan_merge_backward(dim: int, dtype: torch.dtype, card: Card) -> Tile:
    return _whole_rows(dim, 1, 16)
