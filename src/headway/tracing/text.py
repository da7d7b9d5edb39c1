"""A trace's sheets, programs and tiles as plain text."""

import itertools
import string
from collections.abc import Mapping, Sequence
from typing import Any

from headway.runtime.sizes import cdiv
from headway.tracing.model import Program, Range, Sheet, Tile

_LINES, _COLUMNS = 32, 96
_MOST_TILES, _MOST_STRETCHES = 64, 4


def _range(bounds: Sequence[int]) -> str:
    return f"{bounds[0]}:{bounds[1]}"


def _pairs(values: Mapping[str, Any]) -> list[str]:
    def word(value: Any) -> str:
        if isinstance(value, dict):
            return " and ".join(f"of sequence {sequence} in slot {slot}" for sequence, slot in value.items())
        return _range(value) if isinstance(value, list | tuple) else str(value)

    return [f"{name.replace('_', ' ')} {word(value)}" for name, value in values.items() if value not in (None, {})]


def tile_map(sheet: Sheet) -> str:
    """A character for each tile, or for each block of tiles if they are many. Any masked tile marks its block."""
    top, height = sheet.y[0], sheet.y[1] - sheet.y[0]
    down, across = cdiv(cdiv(height, sheet.cell[0]), _LINES), cdiv(cdiv(sheet.width, sheet.cell[1]), _COLUMNS)
    tall, wide = down * sheet.cell[0], across * sheet.cell[1]
    lines = [["."] * cdiv(sheet.width, wide) for _ in range(cdiv(height, tall))]
    for patch in sorted(sheet.patches, key=lambda patch: patch.masked):
        marks = string.ascii_letters[patch.owner % 26 :: 26][::-1] if sheet.shared else "#/"
        first, end = patch.x[0] // wide, cdiv(patch.x[1], wide)
        for line in lines[(patch.y[0] - top) // tall : cdiv(patch.y[1] - top, tall)]:
            line[first:end] = marks[patch.masked] * (end - first)
    key = "A full, a masked" if sheet.shared else "# full, / masked"
    scale = f"{sheet.y_label} down by {tall}, {sheet.x_label} across by {wide}"
    margin = len(str(sheet.y[1]))
    drawn = [f"{top + i * tall:>{margin}} {''.join(line)}" for i, line in enumerate(lines)]
    return "\n".join([f"{sheet.caption}: {scale} ({key}, . skipped)", *drawn])


def describe_program(program: Program) -> str:
    return ", ".join(_pairs({"batch": program.batch, "head": program.head, **program.details})) or "idle"


def describe_offsets(offsets: Mapping[str, int]) -> str:
    return ", ".join(_pairs(offsets))


def describe_tile(tile: Tile, axes: Sequence[str] = ("rows", "keys")) -> str:
    ranges = {axes[0]: tile.q, axes[1]: None if tile.k == (0, 0) else tile.k}
    return ", ".join([*_pairs(ranges | tile.place), "masked" if tile.masked else "full"])


def in_a_line(program: Program) -> str:
    stretches = [
        f"{len(list(tiles))} {'masked' if masked else 'full'}"
        for masked, tiles in itertools.groupby(program.tiles, key=lambda tile: tile.masked)
    ]
    if len(stretches) > _MOST_STRETCHES:
        stretches[_MOST_STRETCHES:] = [f"and so on: {len(program.tiles)} in all"]
    return f"{describe_program(program)}; tiles: {', '.join(stretches) or 'none'}"


def in_full(program: Program, axes: Sequence[str]) -> str:
    lines = [f"Program {program.id}: {describe_program(program)}"]
    lines += [f"  offsets: {describe_offsets(program.offsets)}"] if program.offsets else []
    steps: list[tuple[int, Tile]] = list(enumerate(program.tiles, 1))
    ends: Range = (_MOST_TILES // 2, len(steps) - _MOST_TILES // 2)
    for step, tile in steps:
        if not ends[0] < step <= ends[1]:
            at = f"; at {describe_offsets(tile.offsets)}" if tile.offsets else ""
            lines.append(f"{step:>5}  {describe_tile(tile, axes)}{at}")
        elif step == ends[1]:
            lines.append(f"       ({ends[1] - ends[0]} more, which the JSON has)")
    return "\n".join(lines if steps else [*lines, "  visits no tile"])
