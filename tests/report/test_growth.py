"""A report's time is linear in its records."""

import gc
import time

import pytest

from headway.bench.latent.workloads import ROWS as LATENT_ROWS
from headway.report import baseline, compare, sections
from headway.report.formats import read_results
from tests.report.samples import lines, probjax, record, result, write

LATENT = LATENT_ROWS["mla_4x1k"].record() | {"layout": "packed", "format": "fp8"}
FILES = {
    "many rows": lambda n: lines(*(record(name=f"row{i}", length=i + 1) for i in range(n))),
    "many runs": lambda n: lines(*(record(run=f"run{i}") for i in range(n))),
    "latent rows": lambda n: lines(*(record(wl=LATENT | {"name": f"row{i}", "tokens": i}) for i in range(n))),
    "damaged lines": lambda n: lines(record()) + (lines(record())[:-9] + "\n") * n,
    "probjax on one line": lambda n: probjax(*(result("x", 1.0, 2.0, Lq=i + 1) for i in range(n // 2)), indent=None),
}


def seconds(path):
    """Of this process's own work, with no collections, whose cost depends on what other tests have left behind."""
    gc.disable()
    try:
        start = time.process_time()
        measurements, _ = compare.distinct(read_results(path)[0])
        rows = compare.rows_of(measurements, "headway")
        sections.within_runs(rows, show_all=True)
        sections.across_runs(list(compare.crossings(rows, "headway")))
        assert len(baseline.check(measurements, measurements, 0.05, None).compared) == len(measurements)
        return time.process_time() - start
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", FILES)
def test_ten_times_the_records_take_about_ten_times_as_long(kind, tmp_path):
    few, many = (seconds(write(tmp_path, "a", FILES[kind](n))) for n in (2_000, 20_000))
    assert many < 25 * few
