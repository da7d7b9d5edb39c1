"""What the trace of any kernel can do, and the overview that it prints."""

import abc
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from headway.tracing.cards import MOST_DEALT
from headway.tracing.model import Patch, Program, Sheet, Tile, TooLarge, Totals
from headway.tracing.numbers import Values
from headway.tracing.text import in_a_line, in_full, tile_map

_FIRST_PROGRAMS = 8


class Trace(abc.ABC):
    """One launch of one kernel. Print it to read it. Programs are worked out only when they are asked for."""

    problem: str
    kernel: str
    card: str
    grid: tuple[int, ...]
    notes: list[str]
    totals: Totals
    axes = ("rows", "keys")
    """What a tile's `q` and `k` count."""
    most_listed = 200_000
    """The most that one listing holds: a tile counts for one, and a program for four."""

    @abc.abstractmethod
    def _count_tiles(self, ids: Sequence[int]) -> list[int]: ...

    @abc.abstractmethod
    def _list(self, ids: Sequence[int]) -> list[Program]: ...

    @abc.abstractmethod
    def sheet(self, number: int) -> Sheet: ...

    def sheet_number(self, program: Program) -> int:
        """The sheet that its tiles lie on."""
        return 0

    def patches(self, program: Program, tile: Tile) -> list[Patch]:
        """Where on that sheet."""
        return [Patch(tile.q, tile.k, tile.masked)]

    def runnable(self) -> "Trace":
        """The trace whose steps `values` follows: this one, unless its kernel is in Gluon."""
        return self

    def values(self, id: int) -> Values:
        """Run one program on the call's inputs, or on seeded normal values if they are meta tensors."""
        raise ValueError("values are shown for the passes of attention only")

    def fitting(self, ids: Iterable[int], most: int | None = None) -> list[int]:
        """As many of the first of these programs as one listing holds."""
        most = min(most or self.most_listed, self.most_listed)
        first = list(itertools.islice(ids, most // 4))
        for id in first:
            if not isinstance(id, int) or not 0 <= id < self.totals.programs:
                raise ValueError(f"there is no program {id!r}: they go from 0 to {self.totals.programs - 1}")
        sizes = itertools.accumulate(4 + tiles for tiles in self._count_tiles(first))
        return [id for id, size in zip(first, sizes, strict=True) if size <= most]

    def pick(self, ids: Iterable[int]) -> list[Program]:
        """The programs with these ids. Raises `TooLarge` if they are more than one listing holds."""
        asked = list(itertools.islice(ids, self.most_listed))
        fitting = self.fitting(asked)
        if asked and not fitting:
            raise TooLarge(f"program {asked[0]} alone visits more tiles than the {self.most_listed:,} that are listed")
        if len(fitting) < len(asked):
            raise TooLarge(f"too many programs to list: only the first {len(fitting):,} would fit")
        return self._list(asked) if asked else []

    def program(self, id: int) -> Program:
        return self.pick([id])[0]

    @functools.cached_property
    def programs(self) -> list[Program]:
        """All of them. A large trace raises `TooLarge`: `pick` some instead."""
        try:
            return self.pick(range(self.totals.programs))
        except TooLarge as error:
            raise TooLarge(f"{error}. Read `totals`, or choose programs with `pick(ids)`.") from None

    def to_json(self, programs: Sequence[Program] | None = None) -> dict[str, Any]:
        """With these programs, or all."""
        return {
            "problem": self.problem,
            "kernel": self.kernel,
            "card": self.card,
            "notes": list(self.notes),
            "totals": self.totals._asdict(),
            "grid": list(self.grid),
            "programs": [program.to_json() for program in (self.programs if programs is None else programs)],
        }

    def __str__(self) -> str:
        return overview(self)


def _amount(count: float, unit: str) -> str:
    power = min(int(math.log10(max(count, 1))) // 3, 6)
    return f"{count / 1000**power:.4g} {['', *'kMGTPE'][power]}{unit}"


def facts(trace: Trace) -> dict[str, str]:
    """The launch and its totals, by label."""
    totals = trace.totals
    wasted = totals.wasted_flops / max(1, totals.flops)
    bound = "at least " if totals.programs > MOST_DEALT else ""
    return {
        "kernel": trace.kernel,
        "grid": f"{list(trace.grid)}, {totals.programs:,} programs",
        "tiles": f"{totals.full:,} full, {totals.masked:,} masked, {totals.skipped:,} skipped",
        "FLOPs": f"{_amount(totals.flops, 'FLOP')}, of which {wasted:.1%} is wasted on masks and padding",
        "bytes": f"{_amount(totals.bytes, 'B')} loaded and stored, before any cache",
        "card": f"{trace.card}: {totals.waves:,.2f} waves, balance {bound}{totals.balance:.1%}",
    }


def overview(trace: Trace, picked: Sequence[Program] | None = None) -> str:
    """The totals, the tile map, and the picked programs tile by tile, or else the first few in a line each."""
    header = [trace.problem, *(f"{label:<7}{text}" for label, text in facts(trace).items()), *trace.notes]
    parts = ["\n".join(header), tile_map(trace.sheet(trace.sheet_number(picked[0]) if picked else 0))]
    if picked is not None:
        return "\n\n".join(parts + [in_full(program, trace.axes) for program in picked])
    first = trace.pick(trace.fitting(range(min(_FIRST_PROGRAMS, trace.totals.programs))))
    lines = [f"Program {program.id}: {in_a_line(program)}" for program in first]
    return "\n\n".join(parts + ["\n".join(lines)] * bool(lines))
