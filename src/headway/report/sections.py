"""The comparison as tables of text, which the terminal and the page both show."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from headway.report.baseline import Findings
from headway.report.compare import Crossing, Row, apart, ratio
from headway.report.measurements import PASSES, Measurement
from headway.testing.tables import factor, figure, geometric_mean, grouped, listed

WORDS = ("row", "of", "peer", "pass", "against", "from", "failed")
"""The columns that hold no figure."""
FAMILIES = {"attention": "", "latent": "Latent decoding", "depth": "Attention over depth", "host": "Host time"}
LEGEND = "ratio: the peer's time over that of the implementation in the column 'of'. Above 1, the peer is slower."


class Line(NamedTuple):
    """`kind` is "", "failed", "minor" or "total"."""

    cells: list[str]
    kind: str = ""


class Section(NamedTuple):
    title: str
    columns: Sequence[str]
    lines: list[Line]
    remarks: list[str]


def title_of(family: str, pass_name: str) -> str:
    name = PASSES.get(pass_name, pass_name)
    return f"{FAMILIES[family]}, {name.lower()}" if FAMILIES.get(family) else name


def _ms(each: Measurement) -> str:
    return f"{each.ms:.4f}" if each.ms else "n/a" if each.unavailable else "failed"


def _tflops(each: Measurement) -> str:
    return figure(each.tflops, ".0f" if (each.tflops or 0) >= 100 else ".3g")


def _listed(names: Sequence[str]) -> str:
    return listed(names, "; ", 4)


def _remarks(rows: Sequence[Row]) -> list[str]:
    places: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for row in rows:
        for each in row.members:
            for remark in filter(None, (each.failure, each.note)):
                places[each.impl, remark].append(row.label)
    remarks = [
        f"{impl} ({'every row' if len(where) == len(rows) > 1 else _listed(where)}): {remark}"
        for (impl, remark), where in places.items()
    ]
    restricted = any(row.lead.peers_restricted for row in rows)
    return remarks + ["This run left out some peers, which may be faster."] * restricted


def _lines(row: Row, show_all: bool) -> list[Line]:
    lead, peer, others = row.lead, row.peer, [each for each in row.members if each is not row.lead]
    failed = ", ".join(each.impl for each in others if each.failure and not each.unavailable and not show_all)
    versus = [peer.impl, _ms(peer), factor(row.ratio)] if peer else ["", "", ""]
    lines = [Line([row.label, lead.impl, _ms(lead), _tflops(lead), *versus, failed], "failed" if lead.failure else "")]
    for each in others if show_all else ():
        cells = ["", f"  {each.impl}", _ms(each), _tflops(each), "", "", factor(ratio(lead, each)), ""]
        lines.append(Line(cells, "failed" if each.failure and not each.unavailable else "minor"))
    return lines


def within_runs(rows: Sequence[Row], show_all: bool) -> list[Section]:
    tables = grouped(rows, lambda row: (row.lead.run, row.lead.family, row.lead.pass_name))
    order, sections = {run: i for i, run in enumerate(dict.fromkeys(run for run, _, _ in tables))}, []
    for (run, family, pass_name), members in sorted(tables.items(), key=lambda table: order[table[0][0]]):
        lines = [line for row in members for line in _lines(row, show_all)]
        ratios = [row.ratio for row in members if row.ratio]
        if len(ratios) > 1 and len({row.lead.impl for row in members}) == 1:
            mean = [f"{len(ratios)} of {len(members)} rows", "", factor(geometric_mean(ratios))]
            lines.append(Line(["geometric mean", "", "", "", *mean, ""], "total"))
        columns = ("row", "of", "ms", "TFLOP/s", "peer", "its ms", "ratio", "failed")
        used = [i for i in range(len(columns)) if any(line.cells[i] not in ("", "-") for line in lines)]
        lines = [line._replace(cells=[line.cells[i] for i in used]) for line in lines]
        title = f"{title_of(family, pass_name)}: run {run} on {run.card}"
        sections.append(Section(title, [columns[i] for i in used], lines, _remarks(members)))
    return sections


def _origin(each: Measurement, beside: Measurement) -> str:
    gap = apart(each.run, beside.run)
    return f"{gap}: {each.run}" + f" on {each.run.card}" * (gap == "another card")


def across_runs(crossings: Sequence[Crossing]) -> Section:
    lines = []
    for row, other in crossings:
        lead, speedup = row.lead, factor(ratio(row.lead, other))
        cells = [
            row.label,
            lead.pass_name,
            f"{lead.impl} in {lead.run}",
            _ms(lead),
            other.impl,
            _ms(other),
            speedup,
            _origin(other, lead),
        ]
        lines.append(Line(cells, "failed" if lead.failure or other.failure else ""))
    warning = "These ratios cross runs or cards, whose clocks, drivers and methods may differ by more than kernels do."
    return Section("Across runs", ("row", "pass", "of", "ms", "peer", "its ms", "ratio", "from"), lines, [warning])


def against_baseline(findings: Findings) -> Section:
    lines = [
        Line(
            [
                new.name,
                new.pass_name,
                new.impl,
                _ms(old),
                _ms(new),
                factor(ratio(old, new)),
                _origin(old, new),
            ],
            "failed",
        )
        for old, new in findings.worse
    ]
    verdict = f"{len(lines)} of {len(findings.compared)} measurements"
    remarks = [
        f"{verdict} slowed by more than {100 * findings.tolerance:g}% and beyond their spread, or began to fail."
    ]
    remarks += [f"{new.impl} ({new.name}): {new.failure}" for _, new in findings.worse if new.failure]
    if cards := {old.run.card for old, new in findings.compared if apart(old.run, new.run) == "another card"}:
        remarks.append(f"The baseline is from another card: {', '.join(sorted(cards))}.")
    if seeds := {old.seed for old, new in findings.compared if old.seed and new.seed and old.seed != new.seed}:
        remarks.append(f"The baseline has another seed, so drawn lengths and masks differ: {', '.join(sorted(seeds))}.")
    if findings.missing:
        absent = [f"{old.impl} on {old.name} ({old.pass_name})" for old in findings.missing]
        remarks.append(f"Timed in the baseline and not now: {_listed(absent)}.")
    columns = ("row", "pass", "of", "was ms", "now ms", "now / was", "against")
    if findings.lost:
        lost = [f"{old.name} ({old.pass_name})" for old in findings.lost]
        remarks.append(f"{findings.lost[0].impl} cannot be compared on: {_listed(lost)}.")
    title = "Slower than" if lines else "Missing beside" if findings.lost else "No slower than"
    return Section(f"{title} the baseline", columns, lines, remarks)
