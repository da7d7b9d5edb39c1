"""The chart of the speed-up for each shape: a bar from 1x, in a column for each pass."""

import collections
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headway.report.canvas import FAILED, FASTER, INK, RULE, SLOWER, SOFT, WIDTH, clipped, new_figure
from headway.report.compare import Crossing, Row, apart, ratio
from headway.report.measurements import PASSES, Measurement
from headway.report.sections import FAMILIES
from headway.testing.tables import geometric_mean, grouped

_LINE, _TOP, _BOTTOM, _LETTER = 19, 88, 30, 6.6
_MOST_BESIDE = 18
_TICKS = (0.01, 0.1, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 2, 3, 4, 8, 16, 32, 100)


class Bar(NamedTuple):
    label: str
    lead: Measurement
    peer: Measurement | None


def _column(
    axes: Axes, bars: dict[int, Bar], mean_line: int | None, reach: tuple[float, float], width: float, named: bool
) -> None:
    """The bars have the left of the column, and each one's figure and peer the right. Leads that differ are `named`."""
    texts: dict[int, tuple[float | None, str]] = {}
    for line, (_, lead, peer) in bars.items():
        speedup, who = ratio(lead, peer), f"{lead.impl} / " * named + (peer.impl if peer else "")
        texts[line] = speedup, who if speedup else "failed" if lead.failure or (peer and peer.failure) else "no peer"
    if mean_line is not None and (ratios := [speedup for speedup, _ in texts.values() if speedup]):
        texts[mean_line] = geometric_mean(ratios), f"{len(ratios)} of {len(bars)} rows"
    most = int((0.66 * width - 56) / _LETTER)
    words = 56 + _LETTER * min(most, max(len(text) for _, text in texts.values()))
    low, high = math.log(reach[0]), math.log(reach[1])
    unit = (high - low) / (width - words)
    axes.set_xlim(low, low + unit * width)
    for line, (speedup, text) in texts.items():
        if speedup:
            axes.barh(line, math.log(speedup), 0.66, color=FASTER if speedup >= 1 else SLOWER, linewidth=0)
            weight = "bold" if line == mean_line else "normal"
            axes.text(
                high + 46 * unit, line, f"{speedup:.2f}\N{MULTIPLICATION SIGN}", ha="right", va="center", weight=weight
            )
        colour = FAILED if line in bars and bars[line].lead.failure else SOFT
        axes.text(high + 54 * unit, line, clipped(text, most), va="center", color=colour, size=11)
    ticks = [1.0]
    for tick in sorted(_TICKS, key=lambda tick: (math.log2(tick) % 1 != 0, abs(math.log(tick)))):
        if reach[0] <= tick <= reach[1] and all(abs(math.log(tick / other)) > 36 * unit for other in ticks):
            ticks.append(tick)
    axes.set_xticks([math.log(tick) for tick in ticks], [f"{tick:g}\N{MULTIPLICATION SIGN}" for tick in ticks], size=11)
    axes.grid(axis="x")
    axes.axvline(0, color=SOFT, linewidth=1)


def _figure(bars: Sequence[Bar], title: str, subtitle: str, with_mean: bool, named: bool) -> Figure:
    places: dict[tuple[str, int], int] = {}
    columns: dict[str, dict[int, Bar]] = collections.defaultdict(dict)
    repeats = collections.Counter[tuple[str, str]]()
    for bar in bars:
        repeats[bar.label, bar.lead.pass_name] += 1
        columns[bar.lead.pass_name][
            places.setdefault((bar.label, repeats[bar.label, bar.lead.pass_name]), len(places))
        ] = bar
    labels = [clipped(label, 44) for label, _ in places]
    mean_line = len(labels) if with_mean and len(labels) > 1 else None
    labels += ["geometric mean"] * (mean_line is not None)
    ratios = [speedup for bar in bars if (speedup := ratio(bar.lead, bar.peer))]
    reach = min([*ratios, 0.95]) / 1.03, max([*ratios, 1.25]) * 1.03

    height, left = _TOP + _LINE * len(labels) + _BOTTOM, 30 + _LETTER * max(map(len, labels))
    figure, step = new_figure(height, title, subtitle), (WIDTH - left) / len(columns)
    for i, (pass_name, column) in enumerate(columns.items()):
        box = ((left + i * step) / WIDTH, _BOTTOM / height, (step - 16) / WIDTH, _LINE * len(labels) / height)
        axes = figure.add_axes(box)
        axes.set_title(PASSES.get(pass_name, clipped(pass_name, 24)), loc="left", weight="bold", pad=8)
        axes.spines[:].set_visible(False)
        _column(axes, column, mean_line, reach, step - 16, named)
        axes.set_yticks(range(len(labels) * (i == 0)), labels * (i == 0), color=INK)
        axes.set_ylim(len(labels) - 0.5, -0.5)
        if mean_line is not None:
            axes.axhline(mean_line - 0.5, color=RULE, linewidth=1)
    return figure


def _figures(bars: Sequence[Bar], title: str, subtitle: str, with_mean: bool) -> list[Figure]:
    """The passes stand side by side, unless the implementations' names need the room."""
    named = len({bar.lead.impl for bar in bars}) > 1
    roomy = all(len(bar.lead.impl) * named + len(bar.peer.impl) <= _MOST_BESIDE for bar in bars if bar.peer)
    groups = grouped(bars, lambda bar: None if roomy else bar.lead.pass_name)
    return [_figure(group, title, subtitle, with_mean and not named, named) for group in groups.values()]


def _groups(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """By card and operator. Runs share a figure only where they complete each other, with one lead and no row twice."""
    for members in grouped(rows, lambda row: (row.lead.run.card, row.lead.family)).values():
        places = {(row.label, row.lead.pass_name) for row in members}
        if len({row.lead.impl for row in members}) == 1 and len(places) == len(members):
            yield members
        else:
            yield from grouped(members, lambda row: row.lead.run).values()


def speedups(rows: Sequence[Row], crossings: Sequence[Crossing]) -> list[Figure]:
    """Ratios that cross runs have a figure of their own, which says so."""
    figures = []
    for members in _groups(rows):
        if not any(row.ratio or row.lead.failure for row in members):
            continue
        impls, runs, first = {row.lead.impl for row in members}, {row.lead.run for row in members}, members[0].lead
        title = (
            f"{clipped(first.impl, 30)} against the fastest peer" if len(impls) == 1 else "The fastest against the next"
        )
        title += f": {FAMILIES[first.family].lower()}" if FAMILIES.get(first.family) else ""
        within = f"in run {clipped(str(first.run), 44)}" if len(runs) == 1 else f"each within one of {len(runs)} runs"
        subtitle = f"Speed-up on {clipped(first.run.card, 40)}, {within}. Above 1\N{MULTIPLICATION SIGN} is faster."
        subtitle += " Some peers were left out." * any(row.lead.peers_restricted for row in members)
        figures += _figures([Bar(row.label, row.lead, row.peer) for row in members], title, subtitle, True)
    if crossings:
        bars = [
            Bar(f"{clipped(row.label, 26)} ({apart(row.lead.run, other.run)})", row.lead, other)
            for row, other in crossings
        ]
        impls = {bar.lead.impl for bar in bars}
        title = f"{clipped(min(impls), 30)} against other runs" if len(impls) == 1 else "Across runs"
        subtitle = "These ratios cross runs or cards, which may differ by more than kernels do."
        figures += _figures(bars, title, subtitle, False)
    return figures
