"""The benchmark of attention over depth."""

from collections.abc import Sequence

import torch

from headway.bench.depth import connections
from headway.bench.depth.contenders import CONTENDERS
from headway.bench.depth.measure import measure_workload
from headway.bench.depth.report import Row, show_report
from headway.bench.depth.training import measure_training
from headway.bench.depth.workloads import ROWS, STEP, Training, Workload, dtype_on
from headway.bench.floors import measure_rates
from headway.bench.run import OURS, Run

__all__ = ["DEFAULT_ROWS", "PEERS", "run_rows", "suites"]

PEERS = [name for name in CONTENDERS if name != OURS]
# Its peers take minutes to tune themselves.
DEFAULT_ROWS: Sequence[str] = ()


def suites() -> dict[str, list[str]]:
    return {"depth": list(ROWS)}


def _measure(workload: Workload | Training, run: Run) -> list[Row]:
    everyone = connections.NAMES if isinstance(workload, Training) else CONTENDERS
    names = [name for name in everyone if name not in PEERS or run.wants(name)]
    if isinstance(workload, Training):
        return [Row(workload.name, STEP, None, measure_training(workload, names, run.device, run.seed))]
    plane_ms = measure_rates(run.device).floor_ms(0, workload.tokens * workload.dim * dtype_on(run.device).itemsize)
    results = measure_workload(workload, names, run.device, run.seed)
    return [
        Row(workload.name, name, workload.planes(name) * plane_ms, [r for r in results if r.pass_name == name])
        for name in workload.passes
    ]


def run_rows(names: Sequence[str], run: Run) -> None:
    run.say(f"Floors: {measure_rates(run.device)}")
    setting = {"dtype": str(dtype_on(run.device)).removeprefix("torch."), "device": run.device.type, "seed": run.seed}
    rows: list[Row] = []
    try:
        for name in names:
            workload = ROWS[name] if run.device.type == "cuda" else ROWS[name].small()
            for row in _measure(workload, run):
                rows.append(row)
                run.progress(str(row))
                for result in row.results:
                    extra = {"floor_ms": row.floor_ms, "fastest_peer": result.impl == row.fastest_peer}
                    run.records.write(workload.record() | setting, result, **extra)
                if OURS not in row.times:
                    run.failed.append(name)
            torch.cuda.empty_cache()
    finally:  # an interrupted run still shows what it finished
        if rows:
            show_report(rows, run)
