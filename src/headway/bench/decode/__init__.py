"""The benchmark of `headway.paged_attention`."""

from collections.abc import Sequence

import torch

from headway.bench.decode.measure import Row, measure
from headway.bench.decode.report import show_report, summary
from headway.bench.decode.workloads import ROWS
from headway.bench.run import Run

__all__ = ["DEFAULT_ROWS", "PEERS", "run_rows", "suites"]

PEERS = ["flashinfer"]
# FlashInfer takes minutes to build its kernels.
DEFAULT_ROWS: Sequence[str] = ()


def suites() -> dict[str, list[str]]:
    return {"decode": list(ROWS)}


def run_rows(names: Sequence[str], run: Run) -> None:
    rows: list[Row] = []
    try:
        for name in names:
            workload = ROWS[name] if run.device.type == "cuda" else ROWS[name].small()
            row = measure(workload, run.device, run.seed, with_peers=run.wants("flashinfer"))
            rows.append(row)
            run.progress(summary(row))
            setting = workload.record() | {"device": run.device.type, "seed": run.seed}
            work = {"flops": workload.flops, "bytes": workload.bytes, "floor_ms": row.floor_ms}
            for result in (row.ours, *row.peers):
                run.records.write(setting, result, **work, fastest_peer=result is row.fastest_peer)
            if row.ours.failure:
                run.failed.append(workload.name)
            torch.cuda.empty_cache()
    finally:  # an interrupted run still shows what it finished
        if rows:
            show_report(rows, run)
