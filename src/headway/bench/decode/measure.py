"""Check, and then time, every contender on one workload."""

import functools
from typing import NamedTuple

import torch

from headway.bench.decode import contenders
from headway.bench.decode.workloads import Workload, draw
from headway.bench.failure import Failure
from headway.bench.latent.contenders import floor
from headway.bench.latent.measure import check, ms
from headway.bench.records import Result
from headway.bench.run import OURS
from headway.bench.timing import Call, Timing, time_calls

FORWARD = "fwd"


class Row(NamedTuple):
    """`floor_ms` is the time of a kernel that only reads as many bytes."""

    workload: Workload
    ours: Result
    peers: list[Result]
    floor_ms: float | None = None

    @property
    def fastest_peer(self) -> Result | None:
        return min((peer for peer in self.peers if peer.timing), key=lambda peer: ms(peer) or 0, default=None)

    def over_ours(self, time: float | None) -> float | None:
        ours = ms(self.ours)
        return time / ours if time and ours else None


def measure(workload: Workload, device: torch.device, seed: int, *, with_peers: bool) -> Row:
    ours = Result(OURS, FORWARD)
    try:
        inputs, batch = draw(workload, device, seed), len(workload.lengths)
        standards = {b: inputs.standard(b) for b in sorted({0, batch // 2, batch - 1})}
    except torch.OutOfMemoryError as error:  # the largest cache takes 34 GB
        ours.failure = Failure.of(error)
        return Row(workload, ours, [])
    results, calls = {OURS: ours}, dict[str, Call]()
    prepares = {OURS: functools.partial(contenders.ours, inputs)}
    for kernel in contenders.flashinfer_kernels(workload) if with_peers else ():
        result = results[f"flashinfer-{kernel}"] = Result(f"flashinfer-{kernel}", FORWARD)
        if device.type == "cuda":
            prepares[result.impl] = functools.partial(contenders.flashinfer, inputs, kernel)
        else:
            result.failure = Failure("Unavailable", "needs a GPU")
    for impl, prepare in prepares.items():
        if checked := check(results[impl], prepare, standards, device):
            calls[impl] = checked[0]
    timings = time_calls(calls | {"floor": floor(inputs.caches, workload.bytes)}, device)
    for impl in calls:
        results[impl].timed(timings[impl])
    reading = timings["floor"]
    return Row(workload, ours, list(results.values())[1:], reading.ms if isinstance(reading, Timing) else None)
