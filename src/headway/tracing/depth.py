"""The trace of `depth_attention`'s forward.

These kernels have no tile logic apart from their loads. So whole programs run, on memory that holds zeros, and each
load from the sources is a tile.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from headway.depth import launches, plan
from headway.runtime.card import Card
from headway.tracing.base import Trace
from headway.tracing.cards import balance, describe_card
from headway.tracing.machine import Access, Machine, kernel_name
from headway.tracing.model import Patch, Program, Sheet, Tile, Totals

_ON_A_SHEET = 8


class _Observed(NamedTuple):
    """A program, the values of the sources that it loads with and without padding, and all the bytes that it moves."""

    program: Program
    lanes: int
    values: int
    bytes: int


class DepthTrace(Trace):
    axes = ("tokens", "sources")
    most_listed = 2000

    def __init__(self, problem: launches.Problem, eps: float, pass_name: str, card: Card) -> None:
        shape = problem.shape
        steps = launches.forward(problem, eps, plan.plan_forward(shape, card), card).launches
        self._shape, self._launch, self._machine = shape, steps[0 if pass_name == "logits" else -1], Machine({})
        self.kernel, self.card = kernel_name(self._launch), describe_card(card)
        if pass_name == "logits" and len(steps) == 1:
            raise ValueError(f"this shape has no logits pass: {self.kernel} does it all, in the forward pass")
        self.grid = self._launch.grid[: 1 + (self._launch.grid[1] > 1)]
        self.problem = f"depth_attention: {problem.tokens} tokens, {shape.sources} sources, queries {shape.queries}, "
        self.problem += f"width {shape.dim}, {str(shape.dtype).removeprefix('torch.')}"
        self.notes = ["A tile is one load from the sources, and counts as masked if part of it is padding."]
        if len(steps) > 1 and pass_name == "forward":
            self.notes.append(f"{kernel_name(steps[0])} runs first: that is the logits pass.")
        self._observed: dict[int, _Observed] = {}
        self._one_source_each = all(
            {tile.k for tile in self._observe(source * self.grid[0]).program.tiles} == {(source, source + 1)}
            for source in (0, self._launch.grid[1] - 1)
        )
        # Either of two kernels does one product with each query, and a lone kernel does both.
        self.totals = self._totals(2 * shape.queries * (2 // len(steps)), card.sms)

    def _like(self, id: int) -> _Observed:
        """The program that stands for this one in the totals and on the sheets.

        Along the grid's first axis programs differ only in their tokens, of which the last may have fewer. Where the
        second axis counts the sources, they differ along it only in those.
        """
        along = id % self.grid[0]
        id = along if self._one_source_each else id
        return self._observe(id if along == self.grid[0] - 1 else id - along)

    def _count_tiles(self, ids: Sequence[int]) -> list[int]:
        return [len(self._like(id).program.tiles) for id in ids]

    def _totals(self, flops_a_value: int, sms: int) -> Totals:
        count, across = math.prod(self.grid), self.grid[0]
        kinds = [
            (self._like(first + along), alike)
            for first in range(0, count, across)
            for along, alike in ((0, across - 1), (across - 1, 1))
        ]
        visited = sum(alike * len(kind.program.tiles) for kind, alike in kinds)
        masked = sum(alike * tile.masked for kind, alike in kinds for tile in kind.program.tiles)
        flops = flops_a_value * sum(alike * kind.lanes for kind, alike in kinds)
        wasted = flops - flops_a_value * sum(alike * kind.values for kind, alike in kinds)
        moved = sum(alike * kind.bytes for kind, alike in kinds)
        even = balance(count, visited, max(len(kind.program.tiles) for kind, _ in kinds), self._count_tiles, sms)
        return Totals(count, visited - masked, masked, 0, flops, wasted, moved, count / sms, even)

    def _tile(self, access: Access) -> Tile:
        sources, dim = [int(name.removeprefix("source")) for name in access.offsets], self._shape.dim
        first, last = (int(x) for x in next(iter(access.offsets.values())).aminmax())
        masked = _live(access) < access.lanes
        tokens, columns = (first // dim, last // dim + 1), [first % dim, last % dim + 1]
        return Tile(tokens, (min(sources), max(sources) + 1), masked, {"source": first}, {"columns": columns})

    def _observe(self, id: int) -> _Observed:
        if id not in self._observed:
            accesses = self._machine.run(self._launch, id % self.grid[0], id // self.grid[0])
            loads = [access for access in accesses if any(name.startswith("source") for name in access.offsets)]
            tiles = [self._tile(access) for access in loads]
            offsets: dict[str, int] = {}
            for access in accesses:
                for name, reached in access.offsets.items():
                    offsets.setdefault(name.rstrip("0123456789"), int(reached.min()))
            program = Program(id, None, None, {"tokens": list(tiles[0].q)}, offsets, tiles)
            moved = sum(_live(access) * access.itemsize for access in accesses)
            self._observed[id] = _Observed(program, sum(x.lanes for x in loads), sum(map(_live, loads)), moved)
        return self._observed[id]

    def _list(self, ids: Sequence[int]) -> list[Program]:
        return [self._observe(id).program for id in ids]

    def patches(self, program: Program, tile: Tile) -> list[Patch]:
        (first, end), dim = tile.place["columns"], self._shape.dim
        return [Patch(tile.q, (s * dim + first, s * dim + end), tile.masked) for s in range(*tile.k)]

    def _stretches(self, program: Program) -> list[Patch]:
        """Its patches, with like neighbours joined."""
        joined: list[Patch] = []
        for patch in sorted(patch for tile in program.tiles for patch in self.patches(program, tile)):
            if joined and (joined[-1].x[1], joined[-1].masked) == (patch.x[0], patch.masked):
                patch = patch._replace(x=(joined.pop().x[0], patch.x[1]))
            joined.append(patch)
        return joined

    def sheet_number(self, program: Program) -> int:
        return program.id % self.grid[0] // _ON_A_SHEET

    def sheet(self, number: int) -> Sheet:
        along, patches = range(self.grid[0])[number * _ON_A_SHEET :][:_ON_A_SHEET], []
        first_tile = self._observe(0).program.tiles[0]
        height, (left, right) = first_tile.q[1], first_tile.place["columns"]
        stretches = functools.cache(lambda id: self._stretches(self._observe(id).program))
        for row, column in itertools.product(along, range(self._launch.grid[1])):
            like = self._like(row + column * self.grid[0]).program.id
            down, across = (row - like % self.grid[0]) * height, (column - like // self.grid[0]) * self._shape.dim
            for y, x, masked, _ in stretches(like):
                patches.append(Patch((y[0] + down, y[1] + down), (x[0] + across, x[1] + across), masked, row + column))
        tokens, width = (patches[0].y[0], max(patch.y[1] for patch in patches)), self._shape.sources * self._shape.dim
        caption = f"{self._shape.sources} sources side by side"
        return Sheet(caption, "tokens", "columns", tokens, width, (height, right - left), patches, shared=True)


def _live(access: Access) -> int:
    return sum(offsets.numel() for offsets in access.offsets.values())
