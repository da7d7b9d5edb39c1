"""The traces of `mla_decode`: the runs that split the batch's keys, and the merge of their splits.

`kernels/schedule.py` runs for all runs at once, with the arguments of the kernels' own launches.
"""

import abc
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.decode.latent import plan, reference
from headway.decode.latent.formats import BLOCK
from headway.decode.latent.kernels import schedule
from headway.decode.latent.launches import decode_launches
from headway.decode.latent.problem import Problem
from headway.runtime.card import Card
from headway.runtime.sizes import cdiv
from headway.tracing.base import Trace
from headway.tracing.blocks import Block, spread
from headway.tracing.cards import balance, describe_card
from headway.tracing.machine import Machine, arguments, kernel_name
from headway.tracing.model import Patch, Program, Sheet, Tile, Totals

MOST_SEQUENCES = _MOST_ROWS = 2**14
_MOST_DRAWN = 128


class Segments(NamedTuple):
    """Every run's share of every sequence that it reaches, in the order of the runs."""

    run: Tensor
    sequence: Tensor
    length: Tensor
    first: Tensor
    stop: Tensor
    slot: Tensor

    def rows(self, chosen: Any) -> list[list[int]]:
        return torch.stack([column[chosen] for column in self], 1).tolist()


def _choose_plan(problem: Problem, card: Card, backend: str | None) -> plan.Plan:
    if backend not in (None, *plan.KERNELS):
        raise ValueError(f"backend must be None or one of {plan.KERNELS}, which run kernels, got {backend!r}")
    if problem.batch * problem.rows == 0:
        raise ValueError("q is empty, so no kernel runs and there is nothing to trace")
    if problem.rows > _MOST_ROWS:
        raise ValueError(f"a trace takes at most {_MOST_ROWS} heads times queries, got {problem.rows}")
    for name in [backend] if backend else plan.KERNELS:
        if (reason := plan.refusal(problem, card, name)) is None:
            return plan.plan_decode(problem, card, name)
    raise ValueError(f"backend={name!r} cannot serve this call: {reason}")


class _Split(Trace):
    """What the two traces share: the launches, and how the batch is split."""

    def __init__(self, problem: Problem, buffers: dict[str, Tensor], card: Card, backend: str | None) -> None:
        self._problem, self._plan, self._sms = problem, _choose_plan(problem, card, backend), card.sms
        reference.check_keys(problem, buffers["kv_lengths"], buffers.get("places"))
        self._launches, self._machine = decode_launches(problem, self._plan), Machine(buffers)
        args = arguments(self._launches[0])
        names = ("queries", "cache", "batch", "results")
        self._queries, self._cache, self._batch, self._results = (self._machine.value(args[name]) for name in names)
        self._form, self._cut = args["FORM"], args["CUT"]
        self._lanes = Block(torch.arange(self._cut.lanes)[:, None])  # runs lie along the other axis
        self._segments = self._find_segments()
        self._row_bytes = problem.latent * problem.dtype.itemsize + 8

        shortest, longest = (int(length) for length in self._segments.length.aminmax())
        keys = f"{longest}" if shortest == longest else f"{shortest} to {longest}"
        form = str(problem.dtype).removeprefix("torch.") if self._form.format == "plain" else self._form.format
        self.problem = f"mla_decode: batch {problem.batch}, heads {problem.heads}, queries {problem.queries}, "
        self.problem += f"{keys} keys, {form} cache" + ", batch invariant" * problem.batch_invariant
        self.card = describe_card(card)
        self._describe()

    @abc.abstractmethod
    def _describe(self) -> None:
        """Set the kernel, the grid, the notes and the totals."""

    def _find_segments(self) -> Segments:
        call, runs, cut = self._machine.call, self._plan.runs, self._cut
        run = call(schedule.find_run, self._batch, Block(torch.arange(runs)), Block(runs), self._lanes, cut)
        sequence, done, found = run.sequence, Block(0), []
        while (going := (done < run.count).data).any():
            segment = call(schedule.find_segment, self._batch, self._results, run, sequence, done, cut)
            found.append(torch.stack([x.data.expand(runs) for x in (run.number, *segment)])[:, going])
            sequence, done = sequence + 1, self._machine.where(going, done + segment.stop - segment.first, done)
        segments = torch.cat(found, 1)
        return Segments(*segments[:, segments[0].argsort(stable=True)])

    def _full_tiles(self, length: Any, first_row: Any) -> Any:
        """How many of a sequence's tiles hide no key from a tile of rows. The first row sees least."""
        hidden = self._machine.call(schedule.keys_hidden, self._queries, Block(first_row)).data
        return (length - hidden).clamp(min=0) // self._cut.keys

    def _keys(self, first: int, stop: int, length: int) -> tuple[int, int]:
        return first * self._cut.keys, min(stop * self._cut.keys, length)

    def patches(self, program: Program, tile: Tile) -> list[Patch]:
        sequence: int = tile.place.get("batch", program.batch or 0)
        end = max(1, cdiv(tile.k[1], self._cut.keys)) * self._cut.keys
        return [Patch((sequence, sequence + 1), (tile.k[0], end), tile.masked)]

    def sheet(self, number: int) -> Sheet:
        batch, size, patches = self._problem.batch, self._cut.keys, []
        every = cdiv(batch, _MOST_DRAWN)
        drawn = self._segments.sequence % every == 0
        fulls = self._full_tiles(self._segments.length[drawn], 0).tolist()
        for (run, sequence, _, first, stop, _), full in zip(self._segments.rows(drawn), fulls, strict=True):
            edge, y = max(first, min(full, stop)), (sequence, min(sequence + every, batch))
            for start, end, masked in ((first, edge, False), (edge, stop, True)):
                if start < end:
                    patches.append(Patch(y, (start * size, end * size), masked, run))
        caption = "The batch's keys, by run" + (f", in one sequence of {every}" * (every > 1))
        width = int(self._segments.stop.max()) * size
        return Sheet(caption, "sequences", "keys", (0, batch), width, (1, size), patches, shared=True)


class DecodeTrace(_Split):
    def _describe(self) -> None:
        problem, cut, segments, launch = self._problem, self._cut, self._segments, self._launches[0]
        self.kernel = f"{kernel_name(launch)}, tiles of {cut.rows} rows x {cut.keys} keys, {self._plan.runs} runs"
        self.grid, self._row_tiles = launch.grid[:1], launch.grid[0] // self._plan.runs
        self.notes = [
            f"Sequences that are split: {len(segments.sequence[segments.slot >= 0].unique())}. A row is one head of "
            "one query. The kernel compares every key with its limit, and a tile counts as masked if that hides any."
        ]
        counts = segments.stop - segments.first
        self._run_tiles = torch.zeros(self._plan.runs, dtype=torch.int64).index_add_(0, segments.run, counts)
        visited, full = int(counts.sum()) * self._row_tiles, 0
        for row in range(0, problem.rows, cut.rows):
            full += int((self._full_tiles(segments.length, row) - segments.first).clamp(min=0).minimum(counts).sum())

        lengths = segments.length[segments.first == 0]
        hidden = self._machine.call(schedule.keys_hidden, self._queries, Block(torch.arange(problem.rows))).data
        seen = sum(int((lengths - count).clamp(min=0).sum()) for count in hidden[:: problem.heads]) * problem.heads
        each, width = 2 * (2 * problem.latent + problem.rope), problem.latent + problem.rope
        flops = visited * cut.rows * cut.keys * each
        token = sum(view.shape[-1] * view.dtype.itemsize for view in problem.storage.views)
        token += width // BLOCK if problem.storage.format == "mxfp4" else 0
        moved = int(lengths.sum()) * token * self._row_tiles
        moved += len(counts) * problem.rows * (width * problem.dtype.itemsize + self._row_bytes)
        skipped = problem.batch * max(1, cdiv(problem.capacity, cut.keys)) * self._row_tiles - visited
        (programs,), wasted = self.grid, flops - seen * each
        even = balance(programs, visited, int(self._run_tiles.max()), self._count_tiles, self._sms)
        self.totals = Totals(programs, full, visited - full, skipped, flops, wasted, moved, programs / self._sms, even)

    def _count_tiles(self, ids: Sequence[int]) -> list[int]:
        return self._run_tiles[torch.tensor(ids, dtype=torch.int64) // self._row_tiles].tolist()

    def _list(self, ids: Sequence[int]) -> list[Program]:
        call, cut = self._machine.call, self._cut
        programs: list[Program] = []
        runs, row_tiles = zip(*(divmod(id, self._row_tiles) for id in ids), strict=True)
        starts, ends = (torch.searchsorted(self._segments.run, torch.tensor(runs) + i).tolist() for i in (0, 1))
        visits = []
        for id, run, row_tile, start, end in zip(ids, runs, row_tiles, starts, ends, strict=True):
            rows = [row_tile * cut.rows, min((row_tile + 1) * cut.rows, self._problem.rows)]
            own = self._segments.rows(slice(start, end))
            slots = {str(sequence): slot for _, sequence, *_, slot in own if slot >= 0}
            details = {"rows": rows, "run": run, "parts": slots}
            visits += [
                (len(programs), rows[0], sequence, length, tile)
                for _, sequence, length, first, stop, _ in own
                for tile in range(first, stop)
            ]
            programs.append(Program(id, own[0][1] if own else None, rows[0] % self._problem.heads, details, {}, []))

        _, row, sequence, length, tile = torch.tensor(visits, dtype=torch.int64).reshape(-1, 5).T
        keys = Block(tile * cut.keys)
        pages = call(schedule.look_up, self._batch, Block(sequence), keys, Block(length), self._form)
        q = call(schedule.locate_queries, self._queries.latent._replace(data=0), Block(sequence), Block(row))
        cache = call(schedule.locate, self._cache.latent._replace(data=0), pages, keys, self._form)
        stored = (pages >= 0) & (pages < self._cache.pages)
        found = (x.tolist() for x in (q.data, cache.data, stored.data, tile >= self._full_tiles(length, row)))
        for (i, _, entry, keys_in, n), q_at, cache_at, there, masked in zip(visits, *found, strict=True):
            offsets = {"q": q_at} | ({"cache": cache_at} if there else {})
            first, end = programs[i].details["rows"]
            programs[i].tiles.append(
                Tile((first, end), self._keys(n, n + 1, keys_in), masked, offsets, {"batch": entry})
            )
        return [
            program._replace(offsets=program.tiles[0].offsets) if program.tiles else program for program in programs
        ]


class MergeTrace(_Split):
    def _describe(self) -> None:
        problem, launch = self._problem, self._launches[1]
        self.kernel, self.grid = kernel_name(launch), launch.grid[:2]
        self.notes = ["A tile is one part of a split sequence. The sequence's workers divide its rows between them."]
        self._machine.grid = self.grid
        self._machine.position = (torch.arange(self.grid[0]), 0)
        share = self._machine.call(schedule.find_share, self._batch, Block(self._plan.runs), self._lanes, self._cut)
        self._parts = torch.where(share.workers.data > 0, share.splits.data, 0)

        parts = self._segments.sequence[self._segments.slot >= 0]
        programs, visited = self.grid[0] * self.grid[1], int(self._parts.sum()) * self.grid[1]
        flops = 2 * len(parts) * problem.rows * problem.latent
        moved = (len(parts) + len(parts.unique())) * problem.rows * self._row_bytes
        even = balance(programs, visited, int(self._parts.max()), self._count_tiles, self._sms)
        self.totals = Totals(programs, visited, 0, 0, flops, 0, moved, programs / self._sms, even)

    def _count_tiles(self, ids: Sequence[int]) -> list[int]:
        return self._parts[torch.tensor(ids, dtype=torch.int64) % self.grid[0]].tolist()

    @functools.cached_property
    def _keys_in_slot(self) -> dict[int, tuple[int, int]]:
        parts = self._segments.rows(self._segments.slot >= 0)
        return {slot: self._keys(first, stop, length) for _, _, length, first, stop, slot in parts}

    def _list(self, ids: Sequence[int]) -> list[Program]:
        call, rows, programs = self._machine.call, (0, self._problem.rows), []

        def start(index: Block) -> Any:
            return call(schedule.locate_output, self._queries, 0, index, 0, self._problem.latent).data.tolist()

        self._machine.position = (torch.tensor(ids) % self.grid[0], torch.tensor(ids) // self.grid[0])
        shares = call(schedule.find_share, self._batch, Block(self._plan.runs), self._lanes, self._cut)
        columns = [x.data.tolist() for x in shares]
        share_of, split = spread(torch.tensor(self._count_tiles(ids)))
        slots = call(schedule.slot_of, self._results, schedule.Share(*(x[share_of] for x in shares)), Block(split))
        for id, out, sequence, _, _, worker, workers in zip(ids, start(shares.sequence), *columns, strict=True):
            details = {"worker": worker, "workers": workers}
            idle = Program(id, None, None, {}, {}, [])
            programs.append(Program(id, sequence, None, details, {"out": out}, []) if workers > 0 else idle)
        for i, slot, at in zip(share_of.tolist(), slots.data.tolist(), start(slots), strict=True):
            programs[i].tiles.append(Tile(rows, self._keys_in_slot[slot], False, {"parts": at}, {"slot": slot}))
        return programs
