"""What a trace holds, whichever kernel it is of."""

import abc
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from headway.tracing.values import Values

Range = tuple[int, int]
"""Half open."""


class TooLarge(ValueError):
    """There is too much to list."""


class Tile(NamedTuple):
    """One step of a program. `offsets` are of the elements that it first reads, and `place` says what else varies."""

    q: Range
    k: Range
    masked: bool
    offsets: dict[str, int]
    place: dict[str, Any]


class Program(NamedTuple):
    """`offsets` are of its own tiles, and of row 0 of the heads that it streams. `details` has the range it owns."""

    id: int
    batch: int | None
    head: int | None
    details: dict[str, Any]
    offsets: dict[str, int]
    tiles: list[Tile]

    def to_json(self) -> dict[str, Any]:
        names = dict.fromkeys(name for tile in self.tiles for name in tile.offsets)
        return {
            "id": self.id,
            "batch": self.batch,
            "head": self.head,
            **self.details,
            "offsets": self.offsets,
            "tiles": [{"q": list(t.q), "k": list(t.k), "masked": t.masked, **t.place} for t in self.tiles],
            "tile_offsets": {name: [tile.offsets.get(name) for tile in self.tiles] for name in names},
        }


class Totals(NamedTuple):
    """Over the whole grid. `docs/trace.md` defines each."""

    programs: int
    full: int
    masked: int
    skipped: int
    flops: int
    wasted_flops: int
    bytes: int
    waves: float
    balance: float


class Patch(NamedTuple):
    """A rectangle of tiles on a sheet. Neighbours that belong to different programs have different `owner`s."""

    y: Range
    x: Range
    masked: bool
    owner: int = 0


class Sheet(NamedTuple):
    """A plane to draw tiles on, such as one head's scores. A tile's height and width are `cell`.

    It is `shared` if the point is which program takes what. `band` is `(low, high, rows, keys)`: each of the first
    `rows` rows `i` sees those of the first `keys` keys that lie from `i + low` to `i + high`.
    """

    caption: str
    y_label: str
    x_label: str
    y: Range
    width: int
    cell: tuple[int, int]
    patches: list[Patch]
    shared: bool = False
    band: tuple[int, ...] | None = None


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

    def values(self, id: int) -> "Values":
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
        from headway.tracing.text import overview

        return overview(self)
