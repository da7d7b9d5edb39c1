"""The trace of the dense backward's preprocess, which takes the rows of all heads end to end and visits no keys."""

from collections.abc import Sequence
from typing import Any

import torch

from headway.blocks.views import flat_row_pointers
from headway.tracing.base import Trace
from headway.tracing.blocks import Block
from headway.tracing.cards import balance, describe_card
from headway.tracing.dense import view
from headway.tracing.dense_call import DenseCall
from headway.tracing.machine import Machine, arguments, kernel_name
from headway.tracing.model import Patch, Program, Sheet, Tile, Totals
from headway.tracing.numbers import Values
from headway.tracing.values import run_program

_ON_A_SHEET = 16


class DeltaTrace(Trace):
    def __init__(self, call: DenseCall) -> None:
        launch, problem, plan = call.launch(), call.problem, call.plan
        args = arguments(launch)
        self._call, self._rows, self._count = call, args["ROWS"], args["count"]
        self.problem, self.card, self.grid = str(call), describe_card(call.card), launch.grid[:1]
        self.kernel = f"{kernel_name(launch)}, tiles of {self._rows} rows"
        self.notes = [*call.notes, "This pass visits no keys. Rows past the end of a head are the next head's."]

        (programs,), masked, sms = self.grid, int(self._count % self._rows > 0), call.card.sms
        flops = 2 * programs * self._rows * plan.v_width
        moved = self._count * (2 * problem.v_dim * problem.dtype.itemsize + 4)
        moved += 0 if args["SUMS"] is None else 4 * programs * self._rows * plan.width
        even = balance(programs, programs, 1, self._count_tiles, sms)
        wasted = flops - 2 * self._count * problem.v_dim
        self.totals = Totals(programs, programs - masked, masked, 0, flops, wasted, moved, programs / sms, even)

    def values(self, id: int) -> Values:
        return run_program(self._call, self.program(id))

    def _count_tiles(self, ids: Sequence[int]) -> list[int]:
        return [1] * len(ids)

    def _list(self, ids: Sequence[int]) -> list[Program]:
        problem, firsts = self._call.problem, Block(torch.tensor(ids) * self._rows)

        def locate(where: tuple[int, ...]) -> Any:
            return Machine({}).call(flat_row_pointers, where, firsts, problem.heads, problem.q_size).data.tolist()

        # A view with a stride of 1 along one axis gives the position on that axis.
        blank = view(self._call, "out")._replace(entry=0, head=0, row=0)
        places = (locate(blank._replace(**{axis: 1})) for axis in ("entry", "head", "row"))
        tensors = (locate(view(self._call, name)) for name in ("out", "dout"))
        programs = []
        for id, entry, head, row, out, dout in zip(ids, *places, *tensors, strict=True):
            patch = self._patch(id)
            rows, offsets = (row, row + patch.y[1] - patch.y[0]), {"out": out, "dout": dout, "delta": patch.y[0]}
            tile = Tile(rows, (0, 0), patch.masked, {}, {})
            programs.append(Program(id, entry, head, {"rows": list(rows)}, offsets, [tile]))
        return programs

    def _patch(self, id: int) -> Patch:
        first, end = id * self._rows, (id + 1) * self._rows
        return Patch((first, min(end, self._count)), (0, self._call.problem.v_dim), end > self._count, id)

    def patches(self, program: Program, tile: Tile) -> list[Patch]:
        return [self._patch(program.id)]

    def sheet_number(self, program: Program) -> int:
        return program.id // _ON_A_SHEET

    def sheet(self, number: int) -> Sheet:
        ids, dim = range(self.grid[0])[number * _ON_A_SHEET :][:_ON_A_SHEET], self._call.problem.v_dim
        patches = [self._patch(id) for id in ids]
        caption, rows = f"The output, for programs {ids[0]} to {ids[-1]}", (patches[0].y[0], patches[-1].y[1])
        return Sheet(caption, "rows of all heads", "columns", rows, dim, (self._rows, dim), patches, shared=True)
