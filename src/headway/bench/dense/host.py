"""The suite `host`: what a small eager call costs the CPU, beside `scaled_dot_product_attention`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import headway
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.report import TITLES
from headway.bench.dense.row import Row
from headway.bench.dense.workloads import FORWARD, PASSES, Workload
from headway.bench.failure import Failure
from headway.bench.records import Result
from headway.bench.run import OURS, Run
from headway.bench.tables import figure, new_table
from headway.bench.timing import host_times

# So small that the GPU always waits for the host.
WORKLOAD = Workload("host", "host_d64_t128", 1, 2, 2, 128, 128, 64, "bf16", "none")
SDPA = "sdpa"
PEERS = (SDPA,)
DEFAULT_ROWS = (WORKLOAD.name,)


def suites() -> dict[str, list[str]]:
    return {WORKLOAD.suite: [WORKLOAD.name]}


def run_rows(names: Sequence[str], run: Run) -> None:
    on_gpu = run.device.type == "cuda"
    workload = dataclasses.replace(WORKLOAD if on_gpu else WORKLOAD.small(), seed=run.seed)
    run.progress(f"Host time: {workload.name}")
    rows = [measure(workload, pass_name, run.device, burst=50 if on_gpu else 2) for pass_name in PASSES]
    table = new_table("Host time of an eager call", ["pass", "headway µs", "SDPA µs", "headway / SDPA"])
    for row in rows:
        ours, theirs = row.ms(OURS), row.ms(SDPA)
        cells = [f"{ms * 1e3:.1f}" if ms else "failed" for ms in (ours, theirs)]
        table.add_row(TITLES[row.pass_name], *cells, figure(ours / theirs if ours and theirs else None, ".2f", "x"))
    run.show(table)
    if not run.wants(SDPA):
        run.say("Host time is always measured beside SDPA, whichever peers are chosen.")
    for row in rows:
        for impl, result in row.results.items():
            run.records.write(workload.record(run.device), result)
            if result.failure:
                run.say(f"{impl} ({workload.name} {row.pass_name}): {result.failure}")
        if row.results[OURS].failure:
            run.failed.append(workload.name)


def measure(workload: Workload, pass_name: str, device: torch.device, burst: int) -> Row:
    """Each is called with no options, in its own default layout, so that nothing of ours stands around either."""
    inputs = Inputs(workload, device)
    # Each function, and the axes to swap between `[B, H, L, D]` and its layout.
    contenders: dict[str, tuple[Callable[..., Any], tuple[int, int]]] = {
        OURS: (headway.attention, (1, 2)),
        SDPA: (F.scaled_dot_product_attention, (1, 1)),
    }
    results = {impl: Result(impl, pass_name, tags={"clock": "host"}) for impl in contenders}
    calls = {}
    for impl, (attend, swap) in contenders.items():
        q, k, v, dout = (x.transpose(*swap).contiguous().detach() for x in inputs.bhsd[:4])
        try:
            call = _eager_call(attend, (q, k, v), dout, pass_name)
            tensors = {"out": call()} if pass_name == FORWARD else dict(zip(("dq", "dk", "dv"), call(), strict=True))
            samples = inputs.sample({name: x.transpose(*swap) for name, x in tensors.items()}, workload.lengths)
            standards = inputs.standards(workload.lengths)
            results[impl].judged({name: standards[name].judge(x) for name, x in samples.items()})
        except Exception as error:
            results[impl].failure = Failure.of(error)
        if not results[impl].failure:
            calls[impl] = call
    for impl, outcome in host_times(calls, device, burst=burst).items():
        results[impl].timed(outcome)
    return Row(workload, pass_name, results)


def _eager_call(attend: Callable[..., Any], qkv: tuple[Tensor, ...], dout: Tensor, pass_name: str) -> Callable[[], Any]:
    if pass_name == FORWARD:
        return functools.partial(attend, *qkv)
    leaves = [x.requires_grad_() for x in qkv]
    return lambda: torch.autograd.grad(attend(*leaves), leaves, dout)
