"""Check and time the contenders on one workload."""

import collections
import time
from collections.abc import Callable, Sequence

import torch

from headway.bench.accuracy import Verdict
from headway.bench.depth.contenders import CONTENDERS, absence, refusal
from headway.bench.depth.inputs import Inputs
from headway.bench.depth.workloads import BACKWARD, Workload
from headway.bench.failure import Failure
from headway.bench.memory import peak_bytes
from headway.bench.records import Result
from headway.bench.timing import synchronize, time_calls

PROFILED_CALLS = 5


def check(result: Result, first_call: Callable[[], dict[str, Verdict]], device: torch.device) -> bool:
    """Whether a contender's first call gives the right answer. If it raises, that is its failure alone."""
    try:
        start = time.perf_counter()
        verdicts = first_call()
        synchronize(device)
        result.first_call_ms = (time.perf_counter() - start) * 1e3
        result.judged(verdicts)
    except Exception as error:
        result.failure = Failure.of(error)
    return result.failure is None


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
    device, results = inputs.device, {name: Result(name, pass_name) for name in names}
    calls: dict[str, Callable[[], object]] = {}
    for name, result in results.items():

        def first_call(name: str = name) -> dict[str, Verdict]:
            passes = CONTENDERS[name](inputs)
            call = calls[name] = passes.backward if pass_name == BACKWARD else passes.forward
            return inputs.judge(call())

        if reason := absence(name, device) or refusal(name, inputs.workload):
            result.failure = Failure("Unavailable", reason)
        elif check(result, first_call, device):
            result.peak_bytes = peak_bytes(calls[name], device)
        else:
            calls.pop(name, None)
    torch.cuda.empty_cache()  # a capture cannot reclaim cached blocks
    for name, outcome in time_calls(calls, device).items():
        results[name].timed(outcome)
        if pass_name == BACKWARD and device.type == "cuda" and results[name].timing:
            results[name].tags["kernel_ms"] = kernel_times(calls[name], device)
    return list(results.values())


def measure_workload(workload: Workload, names: Sequence[str], device: torch.device, seed: int) -> list[Result]:
    inputs = Inputs(workload, device, seed)
    _ = inputs.standards  # not on the first contender's clock
    return [result for pass_name in workload.passes for result in _measure_pass(inputs, pass_name, names)]
