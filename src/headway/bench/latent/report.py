"""The tables of the latent benchmark."""

from collections.abc import Sequence

from rich.table import Table

from headway.bench.latent.measure import Row, ms
from headway.bench.latent.workloads import TOKEN_BYTES
from headway.bench.run import Run
from headway.bench.tables import figure, geometric_mean, new_table


def _us(time: float | None) -> str:
    return figure(time and 1e3 * time, ".1f")


def _cells(row: Row, format: str) -> list[str]:
    time = ms(row.ours[format])
    rate = time and TOKEN_BYTES[format] * sum(row.workload.lengths) / time / 1e6
    return [_us(time), _us(row.floors[format]), figure(rate, ".0f"), figure(row.speedup(format), ".2f", "x")]


def _times(layout: str, rows: Sequence[Row]) -> Table:
    columns = [column for format in TOKEN_BYTES for column in (format, "floor", "GB/s", "ratio")]
    table = new_table(f"Latent decoding, {layout} (microseconds)", ["row", "FlashInfer", *columns])
    for row in rows:
        cells = [cell for format in TOKEN_BYTES for cell in _cells(row, format)]
        table.add_row(row.workload.name, _us(ms(row.fastest_peer)), *cells)
    if scored := [row for row in rows if row.workload.scored]:
        cells = [_us(geometric_mean(ms(row.fastest_peer) for row in scored))]
        for format in TOKEN_BYTES:
            time = geometric_mean(ms(row.ours[format]) for row in scored)
            floor = geometric_mean(row.floors[format] for row in scored)
            ratio = geometric_mean(row.speedup(format) for row in scored)
            cells += [_us(time), _us(floor), "", figure(ratio, ".2f", "x")]
        table.add_section()
        table.add_row(f"geometric mean of {len(scored)}", *cells)
    return table


def _errors(rows: Sequence[Row]) -> Table:
    table = new_table("Relative error against float64 on the unquantised cache", ["row", *TOKEN_BYTES])
    for name in dict.fromkeys(row.workload.name for row in rows):
        errors = [row.errors for row in rows if row.workload.name == name]
        worst = [max((each[format] for each in errors if format in each), default=None) for format in TOKEN_BYTES]
        table.add_row(name, *(figure(error, ".2%") for error in worst))
    return table


def show_report(rows: Sequence[Row], run: Run) -> None:
    for layout in dict.fromkeys(row.layout for row in rows):
        run.show(_times(layout, [row for row in rows if row.layout == layout]))
    run.show(_errors(rows))
    run.say("A ratio is FlashInfer's bf16 time over ours. A floor is the time of a kernel that only reads the cache.")
    failures: dict[str, dict[str, None]] = {}
    for row in rows:
        for result in (*row.ours.values(), *row.peers):
            if result.failure:
                text = f"{result.impl} ({result.tags['format']}): {result.failure}"
                failures.setdefault(text, {})[row.workload.name] = None
    for text, names in failures.items():
        run.say(f"{text} [{', '.join(names)}]")
