"""The benchmark of latent decoding."""

from collections.abc import Sequence

import torch

from headway.bench.latent.measure import Row, measure
from headway.bench.latent.report import show_report
from headway.bench.latent.workloads import ROWS
from headway.bench.run import Run

__all__ = ["DEFAULT_ROWS", "PEERS", "run_rows", "suites"]

PEERS = ["flashinfer"]
# FlashInfer takes minutes to build its kernels.
DEFAULT_ROWS: Sequence[str] = ()


def suites() -> dict[str, list[str]]:
    return {"mla": list(ROWS)}


def run_rows(names: Sequence[str], run: Run) -> None:
    rows: list[Row] = []
    try:
        for name in names:
            workload = ROWS[name] if run.device.type == "cuda" else ROWS[name].small()
            measured = measure(workload, run.device, run.seed, with_peers=run.wants("flashinfer"))
            rows += measured
            for row in measured:
                run.progress(str(row))
                setting = workload.record() | {"layout": row.layout, "device": run.device.type, "seed": run.seed}
                for format, result in row.ours.items():
                    extra = {"floor_ms": row.floors[format], "quantisation_error": row.errors.get(format)}
                    run.records.write(setting | {"format": format}, result, **extra)
                for result in row.peers:
                    if result.tags["layout"] == row.layout:
                        run.records.write(setting | {"format": "bf16"}, result, fastest_peer=result is row.fastest_peer)
            if any(result.failure for row in measured for result in row.ours.values()):
                run.failed.append(name)
            torch.cuda.empty_cache()
    finally:  # an interrupted run still shows what it finished
        if rows:
            show_report(rows, run)
