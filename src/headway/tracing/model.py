"""What a trace holds, whichever kernel it is of."""

from typing import Any, NamedTuple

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
