"""A sheet as an SVG picture, for light and dark pages alike."""

import html
from collections.abc import Iterable
from typing import NamedTuple

from headway.runtime.sizes import cdiv
from headway.tracing.base import Trace
from headway.tracing.model import Patch, Program, Sheet

_LEFT, _TOP, _RIGHT, _BOTTOM = 76, 74, 20, 40
_WIDTH, _TALLEST, _SHORTEST = 600, 460, 96
_OWNERS = ("#4c8fdc", "#3aa981", "#a07fdd", "#dd7a9c", "#45a9bd")
_STYLE = """
.sheet { --paper: #fff; --ink: #1f2328; --soft: #59636e; --skipped: #eff2f5; --full: #7db1ea; --masked: #f2b04e;
  font: 12px system-ui, sans-serif }
@media (prefers-color-scheme: dark) {
  .sheet { --paper: #0d1117; --ink: #f0f6fc; --soft: #9198a1; --skipped: #1b212b; --full: #2f6cb3; --masked: #b0741a } }
.sheet text { fill: var(--soft) }
.sheet .caption { fill: var(--ink); font-size: 14px; font-weight: 600 }
.sheet .step { fill: var(--ink); font-weight: 600; text-anchor: middle; dominant-baseline: central }
.paper { fill: var(--paper) } .skipped { fill: var(--skipped) } .full { fill: var(--full) }
.masked { fill: var(--masked) } .faint { fill-opacity: .35 }
.lines { fill: none; stroke: var(--paper) } .picked { fill: none; stroke: var(--ink); stroke-width: 1.5 }
"""


class Frame(NamedTuple):
    """From a sheet's coordinates to a picture's."""

    sheet: Sheet
    height: float

    @classmethod
    def of(cls, sheet: Sheet) -> "Frame":
        rows = sheet.y[1] - sheet.y[0]
        height = 24 * cdiv(rows, sheet.cell[0]) if sheet.shared else _TALLEST * rows / sheet.width
        return cls(sheet, max(_SHORTEST, min(height, _TALLEST)))

    def x(self, x: float) -> float:
        return round(_LEFT + _WIDTH * x / self.sheet.width, 2)

    def y(self, y: float) -> float:
        top, bottom = self.sheet.y
        return round(_TOP + self.height * (y - top) / (bottom - top), 2)

    def outline(self, patches: Iterable[Patch]) -> str:
        return "".join(
            f"M{self.x(x[0])} {self.y(y[0])}H{self.x(x[1])}V{self.y(y[1])}H{self.x(x[0])}z" for y, x, *_ in patches
        )


def _text(x: float, y: float, words: object, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{html.escape(str(words))}</text>'


def _seen(frame: Frame, low: int, high: int, rows: int, keys: int) -> str:
    """The band's outline: a staircase where rows can be told apart, and else its corners."""
    if rows <= 128:
        edges = [(row + step, row) for row in range(rows) for step in (0, 1)]
    else:
        corners = {0, rows, -low, keys - low, -high - 1, keys - high - 1}
        edges = [(row, row) for row in sorted(corners) if 0 <= row <= rows]
    points = [(y, row + low) for y, row in edges] + [(y, row + high + 1) for y, row in reversed(edges)]
    return " ".join(f"{frame.x(max(0, min(x, keys)))},{frame.y(y)}" for y, x in points)


def _tiles(frame: Frame) -> list[str]:
    sheet = frame.sheet
    full, masked = ([patch for patch in sheet.patches if patch.masked == kind] for kind in (False, True))
    if sheet.band is not None:
        return [
            f'<clipPath id="seen"><polygon points="{_seen(frame, *sheet.band)}"/></clipPath>',
            f'<path class="full" d="{frame.outline(full)}"/>',
            f'<path class="masked faint" d="{frame.outline(masked)}"/>',
            f'<path class="masked" clip-path="url(#seen)" d="{frame.outline(masked)}"/>',
        ]
    return [
        f'<path fill="{colour}" fill-opacity="{opacity}" d="{outline}"/>'
        for i, colour in enumerate(_OWNERS)
        for patches, opacity in ((full, 0.85), (masked, 0.4))
        if (outline := frame.outline(patch for patch in patches if patch.owner % len(_OWNERS) == i))
    ]


def _axes(frame: Frame) -> list[str]:
    sheet, (top, bottom) = frame.sheet, frame.sheet.y
    ys, xs = range(top, bottom, sheet.cell[0]), range(0, sheet.width, sheet.cell[1])
    lines = [f"M{_LEFT} {frame.y(y)}h{_WIDTH}" for y in (ys if 5 * len(ys) <= frame.height else ())]
    lines += [f"M{frame.x(x)} {_TOP}v{frame.height:g}" for x in (xs if 5 * len(xs) <= _WIDTH else ())]
    middle = 0.5 if sheet.cell[0] == 1 else 0  # a lone row is labelled, and otherwise an edge
    upright = f'text-anchor="middle" transform="rotate(-90 14 {_TOP + frame.height / 2:g})"'
    return [
        f'<path class="lines" d="{"".join(lines)}"/>',
        *(_text(frame.x(x), _TOP - 7, x, 'text-anchor="middle"') for x in xs[:: cdiv(len(xs), 8)]),
        *(
            _text(_LEFT - 7, frame.y(y + middle) + 4, y, 'text-anchor="end"')
            for y in ys[:: cdiv(len(ys), int(frame.height // 20))]
        ),
        _text(_LEFT + _WIDTH / 2, _TOP - 26, sheet.x_label, 'text-anchor="middle"'),
        _text(14, _TOP + frame.height / 2, sheet.y_label, upright),
    ]


def _key(frame: Frame) -> list[str]:
    y = _TOP + frame.height + 24
    if frame.sheet.shared:
        return [
            _text(_LEFT, y, "The colour changes with the program. Faint tiles are masked, and grey ones not visited.")
        ]
    kinds = {"full": "full", "masked": "masked: seen", "masked faint": "masked: hidden", "skipped": "skipped"}
    return [
        f'<rect class="{kind}" x="{_LEFT + 130 * i}" y="{y - 11:g}" width="13" height="13"/>'
        + _text(_LEFT + 130 * i + 19, y, words)
        for i, (kind, words) in enumerate(kinds.items())
    ]


def _steps(frame: Frame, trace: Trace, program: Program) -> list[str]:
    """Its tiles outlined, with their places in its order where there is room. A tile may be visited more than once."""
    steps: dict[Patch, list[str]] = {}
    for step, tile in enumerate(program.tiles, 1):
        for patch in trace.patches(program, tile):
            steps.setdefault(patch, []).append(str(step))
    marks = [f'<path class="picked" d="{frame.outline(steps)}"/>']
    for patch, numbers in steps.items():
        (left, right), (top, bottom), label = map(frame.x, patch.x), map(frame.y, patch.y), ",".join(numbers)
        if right - left >= 7 * len(label) + 2 and bottom - top >= 12:
            marks.append(_text((left + right) / 2, (top + bottom) / 2, label, 'class="step"'))
    return marks


def draw(frame: Frame, caption: str, marks: Iterable[str] = ()) -> str:
    width, height = _LEFT + _WIDTH + _RIGHT, round(_TOP + frame.height + _BOTTOM)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" class="sheet" role="img" viewBox="0 0 {width} {height}" '
        f'width="{width}" height="{height}" aria-label="{html.escape(caption)}">',
        f"<style>{_STYLE}</style>",
        f'<rect class="paper" width="{width}" height="{height}" rx="6"/>',
        _text(_LEFT, 22, caption, 'class="caption"'),
        f'<rect class="skipped" x="{_LEFT}" y="{_TOP}" width="{_WIDTH}" height="{frame.height:g}"/>',
        *_tiles(frame),
        *_axes(frame),
        *_key(frame),
        *marks,
        "</svg>\n",
    ]
    return "\n".join(parts)


def picture(trace: Trace, programs: Iterable[Program] = ()) -> str:
    """The sheet of the first of `programs`, with the steps of all those that lie on it."""
    programs = list(programs)
    number = trace.sheet_number(programs[0]) if programs else 0
    frame, shown = Frame.of(trace.sheet(number)), [p for p in programs if trace.sheet_number(p) == number]
    caption = frame.sheet.caption
    if programs:
        caption += f", with program {shown[0].id}" if len(shown) == 1 else f", with {len(shown)} programs"
    return draw(frame, caption, (mark for program in shown for mark in _steps(frame, trace, program)))
