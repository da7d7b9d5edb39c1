"""The suite `host`: what a small eager call costs the CPU, beside `scaled_dot_product_attention`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

import headway
from headway.bench.dense.calls import eager_call
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.report import TITLES
from headway.bench.dense.workloads import FORWARD, PASSES, Workload
from headway.bench.records import Result
from headway.bench.rows import Row, race, run_workloads, show_remarks
from headway.bench.run import OURS, Run
from headway.bench.timing import Call, host_times
from headway.testing.tables import factor, microseconds, new_table, over

# So small that the GPU always waits for the host.
WORKLOAD = Workload("host", "host_d64_t128", 1, 2, 2, 128, 128, 64, "bf16", "none")
SDPA = "sdpa"
PEERS = (SDPA,)
DEFAULT_ROWS = (WORKLOAD.name,)


def suites() -> dict[str, list[str]]:
    return {WORKLOAD.suite: [WORKLOAD.name]}


class _HostRow(Row[Workload]):
    def records(self) -> Iterator[tuple[Result, Mapping[str, Any]]]:
        """There is one peer, so none is marked as the fastest."""
        return ((result, {}) for result in self.results.values())


def run_rows(names: Sequence[str], run: Run) -> None:
    workload, burst = dataclasses.replace(run.sized(WORKLOAD), seed=run.seed), 50 if run.device.type == "cuda" else 2
    run_workloads([workload], lambda w: [measure(w, name, run.device, burst) for name in PASSES], _show, run)


def _show(rows: Sequence[_HostRow], run: Run) -> None:
    table = new_table("Host time of an eager call", ["pass", "headway µs", "SDPA µs", "headway / SDPA"])
    for row in rows:
        times = row.ms(), row.ms(SDPA)
        table.add_row(
            TITLES[row.pass_name], *(microseconds(ms) if ms else "failed" for ms in times), factor(over(*times))
        )
    run.show(table)
    if not run.wants(SDPA):
        run.say("Host time is always measured beside SDPA, whichever peers are chosen.")
    show_remarks(rows, run)


def measure(workload: Workload, pass_name: str, device: torch.device, burst: int) -> _HostRow:
    """Each is called with no options, in its own default layout, so that nothing of ours stands around either."""
    inputs = Inputs(workload, device)
    # Each function, and the axes to swap between `[B, H, L, D]` and its layout.
    contenders: dict[str, tuple[Callable[..., Any], tuple[int, int]]] = {
        OURS: (headway.attention, (1, 2)),
        SDPA: (F.scaled_dot_product_attention, (1, 1)),
    }

    def check(impl: str, result: Result) -> Call:
        attend, swap = contenders[impl]
        q, k, v, dout = (x.transpose(*swap).contiguous().detach() for x in inputs.bhsd[:4])
        call = eager_call(attend, (q, k, v), dout, pass_name)
        tensors = {"out": call()} if pass_name == FORWARD else dict(zip(("dq", "dk", "dv"), call(), strict=True))
        result.judged(inputs.judge({name: x.transpose(*swap) for name, x in tensors.items()}))
        return call

    results = {impl: Result(impl, pass_name, tags={"clock": "host"}) for impl in contenders}
    race(results, check, lambda calls: host_times(calls, device, burst=burst))
    return _HostRow(workload, pass_name, results, workload.record(device))
