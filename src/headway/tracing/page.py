"""A trace as one self-contained page. All text and geometry are worked out here, and its script only shows them."""

import html
import json
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any

from headway.tracing import text
from headway.tracing.base import Trace, facts
from headway.tracing.model import Program
from headway.tracing.numbers import Values, ending, step_text
from headway.tracing.picture import Frame, draw

MOST_LISTED = 40_000
_MOST_SHEETS = 128


def _program(trace: Trace, frame: Frame, program: Program, values: Values | None) -> dict[str, Any]:
    steps = [
        {
            "text": text.describe_tile(tile, trace.axes),
            "offsets": text.describe_offsets(tile.offsets),
            "outline": frame.outline(trace.patches(program, tile)),
        }
        for tile in program.tiles
    ]
    if values is not None and values.program.id == program.id:
        for step, numbers in zip(steps, values.steps, strict=True):
            step["values"] = step_text(numbers) + (f"\n\n{ending(values)}" if step is steps[-1] else "")
    return {
        "id": program.id,
        "lane": [program.batch, program.head],
        "text": text.describe_program(program),
        "offsets": text.describe_offsets(program.offsets),
        "sheet": trace.sheet_number(program),
        "steps": steps,
    }


def page(trace: Trace, programs: Sequence[Program], values: Values | None = None) -> str:
    """It holds as many of `programs` as lie on its first sheets, and says so if that is not the whole grid."""
    numbers = list(dict.fromkeys(map(trace.sheet_number, programs)))[:_MOST_SHEETS] or [0]
    frames = {number: Frame.of(trace.sheet(number)) for number in numbers}
    held = [_program(trace, frames[n], p, values) for p in programs if (n := trace.sheet_number(p)) in frames]
    notes = list(trace.notes)
    if len(held) < trace.totals.programs:
        notes.append(
            f"This page holds {len(held):,} of {trace.totals.programs:,} programs. Pick others with --program."
        )
    data = {"programs": held, "sheets": {n: draw(frame, frame.sheet.caption) for n, frame in frames.items()}}
    return Template(resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")).substitute(
        title=html.escape(trace.problem),
        facts="".join(f"<dt>{name}</dt><dd>{html.escape(fact)}</dd>" for name, fact in facts(trace).items()),
        notes="".join(f"<p>{html.escape(note)}</p>" for note in notes),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
