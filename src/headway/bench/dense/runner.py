"""Take dense rows through compiling, measuring, records and the report."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch

from headway.bench import rows
from headway.bench.crew import Crew, among_survivors
from headway.bench.dense.contenders import HEADWAY, PEERS, Contender, baseline_of
from headway.bench.dense.measure import Entry, measure_row, rehearse
from headway.bench.dense.plans import candidates
from headway.bench.dense.report import show_report
from headway.bench.dense.row import Row
from headway.bench.dense.workloads import BOTH, Workload
from headway.bench.floors import measure_rates
from headway.bench.records import Result
from headway.bench.run import Run
from headway.testing.failure import Failure
from headway.testing.pool import Job, Step
from headway.testing.workers import Worker


def run_as_asked(workloads: Sequence[Workload], run: Run, shrink: Callable[[Workload], Workload]) -> None:
    """With the command's options. `shrink` gives the shape that runs on the CPU."""
    chosen = [dataclasses.replace(workload, seed=run.seed, backend=run.backend) for workload in workloads]
    chosen = [workload.peaked() if run.peaked else workload for workload in chosen]
    if run.device.type == "cuda":
        run_on_gpu(chosen, run)
    else:
        run_workloads([shrink(workload) for workload in chosen], run)


def run_on_gpu(chosen: Sequence[Workload], run: Run) -> None:
    calls = sum(len(workload.passes) * len(contenders_for(workload, run)) for workload in chosen)
    with contextlib.closing(Crew(run.device, calls)) as crew:
        crew.compile([_job(workload, [entry], run) for workload, entry in compile_tasks(chosen, run)], run.progress)
        homes = crew.rehearse([_job(workload, _called(workload, run), run) for workload in chosen], run.progress)
        run_workloads(chosen, run, homes, crew.failures)


def run_workloads(
    chosen: Sequence[Workload],
    run: Run,
    homes: Mapping[Hashable, Worker] = {},
    failures: Mapping[Hashable, Failure] = {},
) -> None:
    """A row with no home is measured in this process. A peer among the `failures` is not called again."""
    run.say(f"Floors: {measure_rates(run.device)}")
    rows.run_workloads(chosen, lambda w: _measure(w, run, homes.get(w), failures), show_report, run)


def contenders_for(workload: Workload, run: Run) -> list[Contender]:
    """Those with a place in the row. A peer that is asked for by name always has one, if only to say why not."""

    def listed(peer: Contender) -> bool:
        if run.peers is None:
            return peer.counts_on(workload) and ("cuda" in peer.devices or run.device.type in peer.devices)
        return peer.name in run.peers or (peer.stands_in_for in run.peers and peer.counts_on(workload))

    others = candidates(workload, run.device) if run.plans else []
    return [HEADWAY, *baseline_of(workload), *others, *filter(listed, PEERS)]


def measure_entries(
    workload: Workload,
    entries: Sequence[Entry],
    device: torch.device,
    home: Worker | None,
    known: Mapping[Entry, Failure] = {},
) -> list[Result]:
    """An entry that kills its home or its CUDA context fails alone. Those `known` to fail are not called."""
    results, lost = among_survivors(functools.partial(measure_row, workload, device), entries, known, home)
    return [Result(c.name, name, failure=failure) for (c, name), failure in lost.items()] + (results or [])


def _entries(workload: Workload, run: Run) -> list[Entry]:
    return [Entry(c, name) for name in workload.passes for c in contenders_for(workload, run) if c.runs_in(name)]


def _called(workload: Workload, run: Run) -> list[Entry]:
    return [entry for entry in _entries(workload, run) if entry.contender.refusal(workload, run.device) is None]


def compile_tasks(chosen: Sequence[Workload], run: Run) -> list[tuple[Workload, Entry]]:
    """The calls that compile, slowest first, so that the workers finish together.

    Most kernels depend on the kind of problem more than on its size. So one row of each kind leads, and the others come
    last, when they mostly find their kernels in the cache. A package that compiles nothing is tried here too: a build
    that lacks a kernel may end its process, which costs least before any row lives there.
    """
    leaders = {(w.head_dim, w.v_dim, w.dtype, w.mask, w.feature, w.heads == w.kv_heads): w for w in chosen}.values()

    def rank(task: tuple[Workload, Entry]) -> tuple[bool, bool, bool]:
        workload, (contender, pass_name) = task
        return not contender.each_shape, not contender.each_shape and workload not in leaders, pass_name != BOTH

    tasks = [(workload, entry) for workload in chosen for entry in _called(workload, run)]
    return sorted((task for task in tasks if task[1].contender.compiles or task[1].contender.module), key=rank)


def _key(workload: Workload, entry: Entry) -> Hashable:
    return workload, entry.contender.name, entry.pass_name


def _job(workload: Workload, entries: Sequence[Entry], run: Run) -> Job:
    steps = [
        Step(_key(workload, entry), functools.partial(rehearse, workload, entry, run.device), entry.contender.compiles)
        for entry in entries
    ]
    # Padding, gradients and float32 scratch come to at most about twice what a pass must move. A mask may be dense.
    return Job(
        workload, steps, 2 * workload.bytes(BOTH) + 4 * workload.q_len * workload.kv_len * bool(workload.feature)
    )


def _work(workload: Workload, pass_name: str, device: torch.device) -> dict[str, float]:
    work = workload.work(pass_name)
    return work | {"floor_ms": measure_rates(device).floor_ms(**work)}


def _measure(workload: Workload, run: Run, home: Worker | None, failures: Mapping[Hashable, Failure]) -> list[Row]:
    entries, known = _entries(workload, run), {}
    for entry in entries:
        if reason := entry.contender.refusal(workload, run.device):
            known[entry] = Failure("Unavailable", reason)
        elif entry.contender in PEERS and (failure := failures.get(_key(workload, entry))):
            known[entry] = failure
    found = {(x.impl, x.pass_name): x for x in measure_entries(workload, entries, run.device, home, known)}

    def row(name: str) -> Row:
        results = {c.name: found[c.name, name] for c, pass_name in entries if pass_name == name}
        baseline = _work(workload.baseline[1], name, run.device) if workload.baseline else {}
        return Row(workload, name, results, workload.record(run.device), _work(workload, name, run.device), baseline)

    return [row(name) for name in workload.passes]
