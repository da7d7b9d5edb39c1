"""The charts of dense attention's throughput: against length, and under a roofline."""

import collections
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from headway.report.canvas import INK, SERIES, WIDTH, clipped, new_figure
from headway.report.compare import is_named
from headway.report.measurements import PASSES, Dense, Measurement
from headway.testing.tables import grouped

_MARKERS = "osD^vP<>X"
_PANEL, _KEY_LINE, _KEY_COLUMNS = 215, 20, 4


class Roof(NamedTuple):
    tflops: float
    terabytes: float


class _Sheet:
    """A figure of panels in rows, under a key to the implementations."""

    def __init__(
        self, points: Sequence[Measurement], subject: str, titles: tuple[str, str], rows: int, panel: int
    ) -> None:
        impls = list(dict.fromkeys(each.impl for each in sorted(points, key=lambda each: not is_named(each, subject))))
        self.styles: dict[str, dict[str, Any]] = {
            impl: {
                "color": SERIES[i % len(SERIES)],
                "marker": _MARKERS[(i + i // len(SERIES)) % len(_MARKERS)],
                "markersize": 5 if i else 6,
                "zorder": 2 if i else 3,
            }
            for i, impl in enumerate(impls)
        }
        across = _KEY_COLUMNS + 2 * (max(map(len, impls)) < 15)
        self.top, self.panel = 60 + _KEY_LINE * math.ceil(len(impls) / across), panel
        self.height = self.top + rows * panel
        self.figure = new_figure(self.height, *titles)
        handles = [Line2D([], [], linestyle="", **style) for style in self.styles.values()]
        place: dict[str, Any] = {
            "loc": "upper left",
            "bbox_to_anchor": (0, 1 - 48 / self.height),
            "ncols": across,
            "handletextpad": 0,
        }
        self.figure.legend(handles, [clipped(impl, 26) for impl in impls], fontsize=11, **place)

    def axes(self, index: int, across: int, title: str, x_label: str) -> Axes:
        (row, column), step = divmod(index, across), (WIDTH - 20) / across
        bottom = self.height - self.top - (row + 1) * self.panel + 46
        box = ((column * step + 66) / WIDTH, bottom / self.height, (step - 62) / WIDTH, (self.panel - 76) / self.height)
        axes = self.figure.add_axes(box)
        axes.set_title(title, loc="left", color=INK)
        axes.set(xlabel=x_label, ylabel="" if column else "TFLOP/s")
        axes.tick_params(labelsize=11)
        axes.grid()
        return axes


def _log_axis(axis: Any, base: int, values: Sequence[float], most: int) -> None:
    few = base == 10 and max(values) < 30 * min(values)
    axis.set_major_locator(LogLocator(base, (1, 2, 5) if few else (1,), numticks=most))
    axis.set_minor_locator(NullLocator())
    kilo = 1024 if base == 2 else 1000
    axis.set_major_formatter(FuncFormatter(lambda x, _: f"{x / kilo:g}k" if x >= kilo else f"{x:g}"))


def _by_card(measurements: Sequence[Measurement]) -> dict[str, list[tuple[Measurement, Dense, float]]]:
    points = [(each, each.shape, each.tflops) for each in measurements if isinstance(each.shape, Dense) and each.tflops]
    return grouped(points, lambda point: point[0].run.card)


def _runs(points: Sequence[Measurement]) -> str:
    count = len({each.run for each in points})
    return "one run" if count == 1 else f"{count} separate runs"


def throughputs(measurements: Sequence[Measurement], subject: str) -> list[Figure]:
    """A figure for each card, with a panel for each pass and head size."""
    figures = []
    for card, points in _by_card(measurements).items():
        panels: dict[tuple[str, int], Any] = collections.defaultdict(lambda: collections.defaultdict(list))
        for each, shape, tflops in points:
            series = (each.impl, each.run, shape._replace(kv_len=0, q_len=shape.q_len * (shape.q_len != shape.kv_len)))
            panels[each.pass_name, shape.head_dim][series].append((shape.kv_len, tflops))
        dims, timed = len({dim for _, dim in panels}), [each for each, _, _ in points]
        across = min(len(panels), 4, max(2, dims))
        subtitle = f"{clipped(card, 40)}, {_runs(timed)}. A line joins shapes of one run that differ only in length."
        subtitle += " Hollow marks have a mask." * any(shape.mask != "none" for _, shape, _ in points)
        sheet = _Sheet(timed, subject, ("Throughput against length", subtitle), math.ceil(len(panels) / across), _PANEL)
        for i, ((pass_name, dim), lines) in enumerate(sorted(panels.items())):
            axes = sheet.axes(i, across, f"{clipped(pass_name, 10)}, head size {dim}", "keys")
            for (impl, _, shape), line in lines.items():
                fill = "full" if shape.mask == "none" else "none"
                axes.plot(*zip(*sorted(line), strict=True), linewidth=1.2, fillstyle=fill, **sheet.styles[impl])
            lengths, rates = zip(*(point for line in lines.values() for point in line), strict=True)
            if min(lengths) < max(lengths) < 2 * min(lengths):
                axes.xaxis.set_major_locator(MaxNLocator(3, integer=True))
            else:
                axes.set_xscale("log", base=2)
                _log_axis(axes.xaxis, 2, lengths, 5)
                axes.set_xlim(min(lengths) / 1.5, max(lengths) * 1.5)
            axes.set_ylim(0, 1.1 * max(rates))
            axes.yaxis.set_major_locator(MaxNLocator(4))
        figures.append(sheet.figure)
    return figures


def measured_roof(points: Sequence[Measurement]) -> Roof | None:
    """The rates behind the records' floors. Between the least and the greatest intensity, its roofline is exact."""
    rates = [(x.flops / x.floor_ms, x.bytes / x.floor_ms) for x in points if x.flops and x.bytes and x.floor_ms]
    return Roof(*(max(rate) / 1e9 for rate in zip(*rates, strict=True))) if rates else None


def rooflines(measurements: Sequence[Measurement], subject: str, given: Roof | None) -> list[Figure]:
    figures = []
    for card, found in _by_card(measurements).items():
        points = [(each, each.flops / each.bytes, tflops) for each, _, tflops in found if each.flops and each.bytes]
        if not points:
            continue
        timed = [each for each, _, _ in points]
        roof, passes = given or measured_roof(timed), sorted({each.pass_name for each in timed})
        subtitle = f"{clipped(card, 40)}, {_runs(timed)}. "
        if given:
            subtitle += f"The roof is as given: {given.tflops:g} TFLOP/s and {given.terabytes:g} TB/s."
        else:
            subtitle += (
                "The roof is the card's measured matmul and memory rates."
                if roof
                else "No rates for a roof: give --roof."
            )
        sheet = _Sheet(timed, subject, ("Roofline", subtitle), 1, 330)
        xs, ys = [x for _, x, _ in points], [y for _, _, y in points]
        line = [min(xs) / 2, max(xs) * 2] if given else [min(xs), max(xs)]
        if roof:
            line.insert(1, min(max(roof.tflops / roof.terabytes, line[0]), line[1]))
            ys += [min(roof.tflops, roof.terabytes * x) for x in line]
        for i, pass_name in enumerate(passes):
            axes = sheet.axes(i, len(passes), PASSES.get(pass_name, pass_name), "useful FLOPs for each necessary byte")
            for impl, style in sheet.styles.items():
                if own := [(x, y) for each, x, y in points if (each.impl, each.pass_name) == (impl, pass_name)]:
                    axes.plot(*zip(*own, strict=True), linestyle="", alpha=0.85, **style)
            if roof:
                axes.plot(line, ys[-3:], color=INK, linewidth=1.5, marker="_" * (line[0] == line[2]), zorder=1)
            axes.set(xscale="log", yscale="log", xlim=(min(xs) / 2, max(xs) * 2), ylim=(min(ys) / 1.5, max(ys) * 1.5))
            _log_axis(axes.xaxis, 10, xs, 6)
            _log_axis(axes.yaxis, 10, ys, 6)
        figures.append(sheet.figure)
    return figures
