"""Check, and then time, every contender on one workload."""

from collections.abc import Hashable, Sequence
from pathlib import Path

import torch

from headway.bench.decode import contenders
from headway.bench.decode.workloads import DTYPE, Workload, draw
from headway.bench.latent.contenders import floor
from headway.bench.records import Result
from headway.bench.rows import race
from headway.bench.run import OURS
from headway.bench.serving import Entry, Measured, check
from headway.bench.timing import Call, median, time_calls


def entries(workload: Workload) -> list[Entry]:
    return [Entry(impl) for impl in (OURS, *contenders.peers_of(workload))]


def kind(workload: Workload) -> Hashable:
    w = workload
    return min(max(w.counts), 32), w.page_size, w.dtype, w.cache_dtype, w.window, w.heads // w.kv_heads, w.dim


def memory(workload: Workload) -> int:
    """The whole cache, as it is drawn and perhaps converted, and a peer's workspace."""
    return workload.cache_values * (DTYPE.itemsize + (workload.cache_dtype != DTYPE)) + contenders.WORKSPACE_BYTES


def result_of(entry: Entry) -> Result:
    return Result(entry.impl, "fwd")


def rehearse(workload: Workload, device: torch.device, seed: int, entry: Entry) -> None:
    inputs = draw(workload, device, seed)
    contenders.prepare(entry.impl, inputs)()
    floor(inputs.caches, workload.bytes)()


def measure(workload: Workload, device: torch.device, seed: int, chosen: Sequence[Entry], trail: Path) -> Measured:
    inputs = draw(workload, device, seed)
    standards = inputs.standards()
    results = {i: result_of(entry) for i, entry in enumerate(chosen)}

    def checked(i: int, result: Result) -> Call:
        call = contenders.prepare(result.impl, inputs)
        check(result, call, standards, device)
        return call

    reading = {None: floor(inputs.caches, workload.bytes)}
    rivals = [i for i, entry in enumerate(chosen) if entry.impl != OURS]
    timings = race(results, checked, lambda calls: time_calls(calls | reading, device, rivals=rivals), (trail, device))
    return Measured(dict(zip(chosen, results.values(), strict=True)), {"": median(timings[None])})
