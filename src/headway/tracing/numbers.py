"""The numbers that one program finds, and their text."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from headway.tracing.model import Program, Tile
from headway.tracing.text import describe_program, describe_tile

_ROWS, _KEYS, _MASK_KEYS = 8, 8, 32


class Step(NamedTuple):
    """What a program found in one tile: matrices `[rows, keys]` and vectors `[rows]`. `mask` is True where seen."""

    tile: Tile
    numbers: dict[str, Tensor]


class Error(NamedTuple):
    """The largest error in what a program stored, against float64, and the largest true value."""

    error: float
    largest: float


class Values(NamedTuple):
    """One program's steps, the LSE that a forward ends with, and the error of each result. Print it to read it."""

    program: Program
    steps: list[Step]
    lse: Tensor | None
    errors: dict[str, Error]

    def to_json(self) -> dict[str, Any]:
        """JSON has no infinity or NaN, so those become null."""
        return {
            "program": self.program.id,
            "steps": [{name: _finite(x.tolist()) for name, x in step.numbers.items()} for step in self.steps],
            "lse": None if self.lse is None else _finite(self.lse.tolist()),
            "errors": {name: _finite(error.error) for name, error in self.errors.items()},
        }

    def __str__(self) -> str:
        parts = [
            f"Values of program {self.program.id}: {describe_program(self.program)}\nIn a mask, # is seen. "
            f"A tile shows at most {_ROWS} rows and {_KEYS} keys ({_MASK_KEYS} of a mask), and the JSON has all."
        ]
        parts += [f"Step {i}: {describe_tile(step.tile)}\n{step_text(step)}" for i, step in enumerate(self.steps, 1)]
        return "\n\n".join([*parts, ending(self)])


def _finite(x: Any) -> Any:
    return [_finite(item) for item in x] if isinstance(x, list) else x if math.isfinite(x) else None


def _table(first_row: int, numbers: dict[str, Tensor]) -> list[str]:
    """A line for each row, with each vector's value and the start of each matrix's row side by side."""
    columns = [["row", *map(str, range(first_row, first_row + len(next(iter(numbers.values()))[:_ROWS])))]]
    for name, x in numbers.items():
        if name == "mask":
            cells = ["".join(".#"[seen] for seen in row) for row in x[:_ROWS, :_MASK_KEYS].tolist()]
        else:
            rows, spec = x.reshape(len(x), -1)[:_ROWS, :_KEYS].tolist(), "z7.3f" if x.ndim > 1 else "z.4f"
            cells = [" ".join(format(value, spec) for value in row) for row in rows]
        columns.append([name, *cells])
    widths = [max(map(len, column)) for column in columns]
    headings = " | ".join(column[0].ljust(width) for column, width in zip(columns, widths, strict=True))
    return [
        headings.rstrip(),
        *(" | ".join(map(str.rjust, line, widths)) for line in [*zip(*columns, strict=True)][1:]),
    ]


def step_text(step: Step) -> str:
    """The mask and the vectors in one table, and each other matrix in its own."""
    narrow = {name: x for name, x in step.numbers.items() if name == "mask" or x.ndim == 1}
    tables = [narrow, *({name: x} for name, x in step.numbers.items() if name not in narrow)]
    return "\n".join(line for table in tables for line in _table(step.tile.q[0], table))


def ending(values: Values) -> str:
    lines = [] if values.lse is None else _table(values.program.details["rows"][0], {"LSE": values.lse})
    for name, (error, largest) in values.errors.items():
        lines.append(f"{name}: error {error:.2e} against the float64 reference, in values up to {largest:.3g}")
    return "\n".join(lines)
