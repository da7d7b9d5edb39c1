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
from headway.bench.rows import run_workloads
from headway.bench.run import OURS, Run

PEERS = [name for name in CONTENDERS if name != OURS]
# Its peers take minutes to tune themselves.
DEFAULT_ROWS: Sequence[str] = ()


def suites() -> dict[str, list[str]]:
    return {"depth": list(ROWS)}


def _measure(workload: Workload | Training, run: Run) -> list[Row]:
    everyone = connections.NAMES if isinstance(workload, Training) else CONTENDERS
    names = [name for name in everyone if name not in PEERS or run.wants(name)]
    dtype = dtype_on(run.device)
    setting = workload.record() | {
        "dtype": str(dtype).removeprefix("torch."),
        "device": run.device.type,
        "seed": run.seed,
    }
    if isinstance(workload, Training):
        results, floors = measure_training(workload, names, run.device, run.seed), dict[str, float | None]({STEP: None})
    else:
        plane_ms = measure_rates(run.device).floor_ms(0, workload.tokens * workload.dim * dtype.itemsize)
        results = measure_workload(workload, names, run.device, run.seed)
        floors = {name: workload.planes(name) * plane_ms for name in workload.passes}
    torch.cuda.empty_cache()
    return [
        Row(workload, name, {r.impl: r for r in results if r.pass_name == name}, setting, {"floor_ms": floor})
        for name, floor in floors.items()
    ]


def run_rows(names: Sequence[str], run: Run) -> None:
    run.say(f"Floors: {measure_rates(run.device)}")
    run_workloads([run.sized(ROWS[name]) for name in names], lambda w: _measure(w, run), show_report, run)
