"""Take dense rows through compiling, measuring, records and the report."""

import contextlib
import dataclasses
import functools
import importlib
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from headway.bench.dense.contenders import HEADWAY, PEERS, Contender, baseline_of
from headway.bench.dense.measure import Entry, compile_entry, measure_row
from headway.bench.dense.plans import candidates, show_plans
from headway.bench.dense.report import show_report, summary
from headway.bench.dense.row import Row
from headway.bench.dense.workloads import BOTH, FORWARD, Workload
from headway.bench.failure import Failure
from headway.bench.floors import Rates, measure_rates
from headway.bench.records import Result
from headway.bench.run import OURS, Run
from headway.bench.workers import Sandbox, warm_up, workers_for


def as_asked(workloads: Sequence[Workload], run: Run) -> list[Workload]:
    chosen = [dataclasses.replace(workload, seed=run.seed, backend=run.backend) for workload in workloads]
    return [workload.peaked() if run.peaked else workload for workload in chosen]


def run_named(workloads: Sequence[Workload], run: Run) -> None:
    """Rows of the suites, which always shrink on the CPU."""
    chosen = as_asked(workloads, run)
    if run.device.type != "cuda":
        run_workloads([workload.small() for workload in chosen], run, None)
        return
    run_on_gpu(chosen, run)


def run_on_gpu(chosen: Sequence[Workload], run: Run) -> None:
    with contextlib.closing(Sandbox()) as sandbox:
        sandbox.start(functools.partial(_start_up, run.device))
        _compile_ahead(chosen, run)
        run_workloads(chosen, run, sandbox)


def run_workloads(chosen: Sequence[Workload], run: Run, sandbox: Sandbox | None) -> None:
    rates = measure_rates(run.device)
    run.say(f"Floors: {rates}")
    rows: list[Row] = []
    try:
        for i, workload in enumerate(chosen, 1):
            start = time.perf_counter()
            passes = _measure(workload, run, sandbox)
            rows += passes
            for row in passes:
                _record(row, rates, run)
            figures = "; ".join(summary(row) for row in passes)
            run.progress(f"[{i}/{len(chosen)}] {workload.name}: {figures} ({time.perf_counter() - start:.1f} s)")
    finally:  # an interrupted run still shows what it finished
        if rows:
            show_report(rows, rates, run)
            if run.plans:
                show_plans(rows, run)


def contenders_for(workload: Workload, run: Run) -> list[Contender]:
    """Those with a place in the row. A peer that is asked for by name always has one, if only to say why not."""

    def listed(peer: Contender) -> bool:
        if run.peers is None:
            return peer.counts_on(workload) and ("cuda" in peer.devices or run.device.type in peer.devices)
        return peer.name in run.peers or (peer.stands_in_for in run.peers and peer.counts_on(workload))

    others = candidates(workload, run.device) if run.plans else []
    return [HEADWAY, *baseline_of(workload), *others, *filter(listed, PEERS)]


def measure_entries(
    workload: Workload, entries: Sequence[Entry], device: torch.device, sandbox: Sandbox | None
) -> list[Result]:
    """An entry that kills the sandbox or its CUDA context fails alone: the others start again in a new process."""
    remaining = list(entries)
    crashed: list[Result] = []
    with tempfile.TemporaryDirectory() as folder:
        trail = Path(folder, "trail")
        while remaining:
            trail.write_text("")
            task = functools.partial(measure_row, workload, remaining, device, trail)
            try:
                return crashed + (sandbox.call(task) if sandbox else task())
            except Exception as error:
                failure = Failure.of(error)
            if sandbox:
                sandbox.reset()
            if not (culprit := trail.read_text()):
                return crashed + [entry.failed(failure) for entry in remaining]
            crashed.append(remaining.pop(int(culprit)).failed(failure))
    return crashed


def compile_tasks(chosen: Sequence[Workload], run: Run) -> list[tuple[Workload, Entry]]:
    """Slowest first, so that the workers finish together.

    Our kernels depend on the kind of problem more than on its size. So one row of each kind leads, and the others come
    last, when they mostly find their kernels in the cache.
    """
    leaders = {(w.head_dim, w.dtype, w.mask, w.variant, w.heads == w.kv_heads): w for w in chosen}.values()
    tasks = [
        (workload, Entry(contender, pass_name))
        for pass_name in (BOTH, FORWARD)
        for workload in chosen
        if pass_name in workload.passes
        for contender in contenders_for(workload, run)
        if contender.compiles and contender.runs_in(pass_name) and contender.refusal(workload, run.device) is None
    ]
    return sorted(tasks, key=lambda task: 1 if task[1].contender in PEERS else 0 if task[0] in leaders else 2)


def _start_up(device: torch.device) -> None:
    """The sandbox's slow first steps, taken while the kernels compile."""
    torch.cuda.set_device(device)
    torch.zeros(1, device=device)
    importlib.import_module("torch._inductor.compile_fx")


def _compile_ahead(chosen: Sequence[Workload], run: Run) -> None:
    start = time.perf_counter()
    tasks = [functools.partial(compile_entry, *task, run.device) for task in compile_tasks(chosen, run)]
    # Padding, gradients and float32 scratch come to at most about twice what a pass must move.
    workers = min(len(tasks), workers_for(run.device, 2 * max(workload.bytes(BOTH) for workload in chosen)))
    run.progress(f"Compiling for {len(tasks)} calls in {workers} processes")
    failures = warm_up(tasks, workers)
    left = f"; {len(failures)} failed, and will be tried again (first: {failures[0]})" if failures else ""
    run.progress(f"Compiled in {time.perf_counter() - start:.0f} s{left}")


def _measure(workload: Workload, run: Run, sandbox: Sandbox | None) -> list[Row]:
    contenders = {name: [c for c in contenders_for(workload, run) if c.runs_in(name)] for name in workload.passes}
    entries, results = [], []
    for entry in (Entry(contender, pass_name) for pass_name, each in contenders.items() for contender in each):
        if reason := entry.contender.refusal(workload, run.device):
            results.append(entry.failed(Failure("Unavailable", reason)))
        else:
            entries.append(entry)
    results += measure_entries(workload, entries, run.device, sandbox)
    found = {(result.pass_name, result.impl): result for result in results}
    return [Row(workload, name, {c.name: found[name, c.name] for c in each}) for name, each in contenders.items()]


def _record(row: Row, rates: Rates, run: Run) -> None:
    flops, bytes = row.workload.flops(row.pass_name), row.workload.bytes(row.pass_name)
    work = {"flops": flops, "bytes": bytes, "floor_ms": rates.floor_ms(flops, bytes)}
    for impl, result in row.results.items():
        run.records.write(row.workload.record(run.device), result, **work, fastest_peer=impl == row.fastest_peer)
    if any(result.failure for impl, result in row.results.items() if impl.startswith(OURS)):
        run.failed.append(row.workload.name)
