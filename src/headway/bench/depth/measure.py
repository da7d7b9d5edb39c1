"""Check and time the contenders on one workload."""

import collections
from collections.abc import Callable, Sequence

import torch

from headway.bench.depth.contenders import CONTENDERS, absence, refusal
from headway.bench.depth.inputs import Inputs
from headway.bench.depth.workloads import BACKWARD, Workload
from headway.bench.memory import peak_bytes
from headway.bench.packages import Unavailable
from headway.bench.records import Result
from headway.bench.rows import race
from headway.bench.timing import Call, synchronize, time_calls

PROFILED_CALLS = 5


def kernel_times(call: Callable[[], object], device: torch.device) -> dict[str, float]:
    """Milliseconds in each kernel of an eager call, as the profiler sees them. L2 is not flushed."""
    call()  # a backward's first call on this stream runs its forward as well
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(PROFILED_CALLS):
            call()
        synchronize(device)
    times: dict[str, float] = collections.defaultdict(float)
    for event in profile.events() or ():
        if event.device_type.name == "CUDA":
            times[event.name] += event.device_time / 1e3 / PROFILED_CALLS
    return dict(times)


def _measure_pass(inputs: Inputs, pass_name: str, names: Sequence[str]) -> list[Result]:
    device, results, calls = inputs.device, {name: Result(name, pass_name) for name in names}, dict[str, Call]()

    def check(name: str, result: Result) -> Call:
        if reason := absence(name, device) or refusal(name, inputs.workload):
            raise Unavailable(reason)
        with result.first_call(device):
            passes = CONTENDERS[name](inputs)
            call = passes.backward if pass_name == BACKWARD else passes.forward
            result.judged(inputs.judge(call()))
        if not result.failure:
            calls[name], result.peak_bytes = call, peak_bytes(call, device)
        return call

    race(results, check, lambda right: time_calls(right, device))
    for name, result in results.items():
        if pass_name == BACKWARD and device.type == "cuda" and result.timing:
            result.tags["kernel_ms"] = kernel_times(calls[name], device)
    return list(results.values())


def measure_workload(workload: Workload, names: Sequence[str], device: torch.device, seed: int) -> list[Result]:
    inputs = Inputs(workload, device, seed)
    _ = inputs.standards  # not on the first contender's clock
    return [result for pass_name in workload.passes for result in _measure_pass(inputs, pass_name, names)]
