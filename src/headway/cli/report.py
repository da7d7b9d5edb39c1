"""`headway report`."""

import importlib.util
import math
from pathlib import Path
from typing import Annotated

import typer

from headway.bench.run import OURS
from headway.bench.saved import Unreadable
from headway.cli.flags import blaming, once, one_of
from headway.cli.outputs import check_new, write_new
from headway.report import compare, sections, terminal
from headway.report.baseline import Findings, check
from headway.report.formats import read_results
from headway.report.measurements import Measurement
from headway.report.page import page

CHARTS = ("speedup", "throughput", "roofline")
_TOLERANCE = 5.0


def _read(paths: list[Path], hint: str, warnings: list[str]) -> list[Measurement]:
    measurements = []
    for path in paths:
        with blaming(hint, Unreadable):
            found, passed_over = read_results(path)
        measurements += found
        warnings += passed_over
    measurements, repeats = compare.distinct(measurements)
    warnings += repeats
    return measurements


def _only(measurements: list[Measurement], patterns: list[str] | None) -> list[Measurement]:
    """In the order of the patterns."""
    if not patterns:
        return measurements
    return list(dict.fromkeys(each for pattern in patterns for each in compare.matching(measurements, pattern)))


def _roof(text: str) -> list[float]:
    try:
        rates = [float(word) for word in text.split(",")]
    except ValueError:
        rates = []
    if len(rates) != 2 or not all(1e-9 < rate < 1e9 for rate in rates):
        raise typer.BadParameter(f"{text!r} is not TFLOP/s and TB/s, as in 800,3.", param_hint="--roof")
    return rates


def _check_drawing(draws: bool, charts: list[str] | None, roof: str | None) -> None:
    for name in charts or ():
        one_of(name, CHARTS, "--chart")
    if not draws and (charts or roof):
        raise typer.BadParameter("it needs --svg or --html.", param_hint="--chart" if charts else "--roof")
    if roof and charts and "roofline" not in charts:
        raise typer.BadParameter("it needs the chart roofline.", param_hint="--roof")
    if draws and importlib.util.find_spec("matplotlib") is None:
        advice = 'charts need Matplotlib. In a clone of headway: pip install ".[plot]"'
        raise typer.BadParameter(advice, param_hint="--svg and --html")


def _findings(old: list[Measurement], new: list[Measurement], subject: str | None, percent: float) -> Findings:
    findings = check(old, new, percent / 100, subject)
    if not findings.compared:
        raise typer.BadParameter(
            "it has no shape, pass and implementation in common with FILE.", param_hint="--baseline"
        )
    return findings


def report(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Records of headway, kernels-benchmarks or probjax.")
    ],
    show_all: Annotated[bool, typer.Option("--all", help="Show every peer, not only the fastest.")] = False,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Only the suites or rows that match. It may be repeated."),
    ] = None,
    subject: Annotated[
        str | None, typer.Option(metavar="NAME", help="The implementation to compare. The default is headway.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the charts and tables as a page.")] = None,
    svg: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the charts as a picture.")] = None,
    chart: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"Only this chart: {', '.join(CHARTS)}. It may be repeated."),
    ] = None,
    roof: Annotated[
        str | None, typer.Option(metavar="TFLOPS,TBS", help="The roofline's rates, in place of the measured ones.")
    ] = None,
    baseline: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="List what has slowed since these records, and exit with 1."),
    ] = None,
    tolerance: Annotated[
        float | None, typer.Option(metavar="PERCENT", help=f"How much slower is noise. The default is {_TOLERANCE:g}.")
    ] = None,
) -> None:
    """Compare and draw benchmark records."""
    _check_drawing(bool(html or svg), chart, roof)
    rates = None if roof is None else _roof(roof)
    old_file = once(baseline, "--baseline", ", with all the earlier records in one file")
    if tolerance is not None and (old_file is None or not 0 <= tolerance < math.inf):
        raise typer.BadParameter("it needs --baseline, and must be 0 or more.", param_hint="--tolerance")
    check_new({"--html": html, "--svg": svg})

    warnings: list[str] = []
    whole = _read(files, "FILE", warnings)
    earlier = _only(_read([old_file], "--baseline", warnings), only) if old_file else None
    for warning in warnings:
        typer.echo(warning, err=True)
    for pattern in only or ():
        if not compare.matching(whole, pattern):
            raise typer.BadParameter(f"no suite or row matches {pattern!r}.", param_hint="--only")
    measurements = _only(whole, only)
    if subject is not None and not any(compare.is_named(each, subject) for each in measurements):
        names = ", ".join(dict.fromkeys(each.impl for each in measurements))
        raise typer.BadParameter(f"no record is of {subject!r}. There are: {names}.", param_hint="--subject")

    rows = compare.rows_of(measurements, subject or OURS, whole)
    crossings = list(compare.crossings(rows, subject or OURS))
    percent = _TOLERANCE if tolerance is None else tolerance
    findings = None if earlier is None else _findings(earlier, measurements, subject, percent)
    tables = sections.within_runs(rows, show_all)
    tables += [sections.across_runs(crossings)] if crossings else []
    tables += [sections.against_baseline(findings)] if findings else []

    if html or svg:  # first, since whatever reads the tables may stop early
        from headway.report.charts import draw

        drawing = draw(list(dict.fromkeys(chart or CHARTS)), rows, crossings, subject or OURS, rates)
        for reason in drawing.left_out:
            typer.echo(reason, err=True)
        if html:
            remarks = [*warnings, *drawing.left_out, sections.LEGEND]
            write_new(html, "--html", page([drawing.svg or ""], tables, remarks))
        if svg:
            if drawing.svg is None:
                raise typer.BadParameter("these records give nothing to draw.", param_hint="--svg")
            write_new(svg, "--svg", drawing.svg)
    terminal.show(tables, sections.LEGEND)
    if findings and (findings.worse or findings.lost):
        raise typer.Exit(1)
