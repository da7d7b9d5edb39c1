"""An operator's arguments as one flat list. Some of them are lists, and none of those holds another."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any


class Nesting:
    """`lengths` has each list's, and None for any other argument."""

    def __init__(self, lengths: Sequence[int | None]) -> None:
        self.lengths = lengths

    def rebuild(self, flat: Iterable[Any]) -> list[Any]:
        items = iter(flat)
        return [next(items) if n is None else list(itertools.islice(items, n)) for n in self.lengths]


def flatten(arguments: Sequence[Any]) -> tuple[list[Any], Nesting]:
    flat = [item for x in arguments for item in (x if isinstance(x, list) else (x,))]
    return flat, Nesting([len(x) if isinstance(x, list) else None for x in arguments])
