"""All the charts. Drawing them needs Matplotlib."""

from collections.abc import Sequence
from typing import NamedTuple

from headway.report.canvas import styled, to_svg
from headway.report.compare import Crossing, Row
from headway.report.rates import Roof, rooflines, throughputs
from headway.report.speedup import speedups

_NO_WORK = "no dense row has a time and a known amount of work"
_WHY_EMPTY = {"speedup": "no shape has two times to compare", "throughput": _NO_WORK, "roofline": _NO_WORK}


class Drawing(NamedTuple):
    """`svg` is None if every chart is left out."""

    svg: str | None
    left_out: list[str]


def draw(
    names: Sequence[str], rows: Sequence[Row], crossings: Sequence[Crossing], subject: str, roof: Sequence[float] | None
) -> Drawing:
    measurements = [each for row in rows for each in row.members]
    charts = {
        "speedup": lambda: speedups(rows, crossings),
        "throughput": lambda: throughputs(measurements, subject),
        "roofline": lambda: rooflines(measurements, subject, Roof(*roof) if roof else None),
    }
    with styled():
        drawn = {name: charts[name]() for name in names}
        figures = [figure for figures in drawn.values() for figure in figures]
        svg = to_svg(figures, f"Benchmark charts: {', '.join(filter(drawn.get, drawn))}") if figures else None
    return Drawing(svg, [f"There is no {name} chart: {_WHY_EMPTY[name]}." for name in names if not drawn[name]])
