"""Time several contenders side by side.

Contenders take turns, in a new order each round: a hot card lowers its clock, which would favour whoever ran first.
"""

import contextlib
import functools
import random
import statistics
import time
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from headway.bench.graphs import capture
from headway.testing.failure import Failure
from headway.testing.workers import within

Call = Callable[[], object]
Key = TypeVar("Key", bound=Hashable)

FEWEST_ROUNDS, MOST_ROUNDS = 5, 31
BURSTS, REST_SECONDS, REPLAY_SECONDS = 3, 0.2, 20
HOT_TURNS, HEATING_SECONDS, BATCH_MS = 2, 2, 100
# A timing is odd when its quartiles lie further apart than this share of its median, and than an event's resolution.
ODD_SPREAD, RESOLUTION_MS = 0.1, 0.001
# No change of clock makes the fastest of a rival whose best time is this many times another's median.
OUT_OF_THE_RACE = 1.5


@dataclass(frozen=True)
class Timing:
    """Milliseconds for each repeat, after `warmup` untimed calls. `note` tells of a departure from the method."""

    times: tuple[float, ...]
    warmup: int = 0
    note: str | None = None

    def percentile(self, q: float) -> float:
        """As kernels-benchmarks defines it. For an odd count, 0.5 gives the median."""
        return sorted(self.times)[int(q * (len(self.times) - 1))]

    @property
    def ms(self) -> float:
        return self.percentile(0.5)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.times)

    @property
    def iqr(self) -> float:
        return self.percentile(0.75) - self.percentile(0.25)

    @property
    def odd(self) -> bool:
        return self.iqr > max(ODD_SPREAD * self.ms, RESOLUTION_MS)


def median(outcome: Timing | Failure | None) -> float | None:
    return outcome.ms if isinstance(outcome, Timing) else None


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_calls(
    calls: Mapping[Key, Call], device: torch.device, budget_ms: float = 200, rivals: Collection[Key] = ()
) -> dict[Key, Timing | Failure]:
    """Each call's time: graph replays from a cold L2 on a GPU, wall time on the CPU.

    All calls together get about `budget_ms`, but at least five repeats each. A call that raises gets a `Failure` and
    the others go on. A call that cannot be captured is timed eagerly, and its note says so. Of the `rivals` only the
    fastest matters, so those that are far behind it are never timed a second time.
    """
    if device.type == "cuda":
        torch.cuda.empty_cache()  # a capture cannot reclaim cached blocks
    results: dict[Key, Timing | Failure] = {}
    ready: dict[Key, Call] = {}
    notes: dict[Key, str | None] = {}
    for key, call in calls.items():
        try:
            ready[key], notes[key] = _prepare(call, device)
        except Exception as error:
            results[key] = Failure.of(error)

    def sample(rounds: int, rest: float = 0) -> dict[Key, Timing]:
        time.sleep(rest)
        times = (_gpu_rounds if device.type == "cuda" else _wall_rounds)(ready, rounds, device)
        for key, outcome in times.items():
            if isinstance(outcome, Failure):
                results[key] = outcome
                del ready[key]
        return {key: Timing(tuple(ms), 2, notes[key]) for key, ms in times.items() if isinstance(ms, list)}

    rounds = rounds_within(budget_ms, sum(timing.ms for timing in sample(1).values()))
    timings = sample(rounds)
    fastest = min((timings[key].ms for key in rivals if key in timings), default=0)
    for key in [key for key in rivals if key in timings and min(timings[key].times) > OUT_OF_THE_RACE * fastest]:
        results[key] = timings.pop(key)
        del ready[key]
    # The rest all go again, so that the ratio still comes from one interleaved run. A card at its power limit switches
    # between two clocks, and medians may then fall on different ones: short bursts after a rest stay under the limit.
    if any(timing.odd for timing in timings.values()):
        bursts = [sample(FEWEST_ROUNDS, REST_SECONDS * (device.type == "cuda")) for _ in range(BURSTS)]
        again = {key: Timing(sum((burst[key].times for burst in bursts), ()), 2, notes[key]) for key in bursts[-1]}
        timings = min(timings, again, key=_unsteadiness)
    merged = {**timings, **results}
    return {key: merged[key] for key in calls}


def time_hot(calls: Mapping[Key, Call], device: torch.device) -> dict[Key, Timing | Failure]:
    """Each call's time once it has run without a pause for `HEATING_SECONDS`, as in training.

    The card then holds the clock that this very call's power allows, and wavers about it. So a time is a batch's mean.
    """
    results = time_calls(calls, device, budget_ms=0)
    cold = {key: timing for key, timing in results.items() if isinstance(timing, Timing)}
    times: dict[Key, list[float]] = {key: [] for key in cold}
    for key in turns(list(cold), HOT_TURNS):
        replay, count = _prepare(calls[key], device)[0], max(1, round(BATCH_MS / cold[key].ms))
        hot_from = time.perf_counter() + HEATING_SECONDS
        while time.perf_counter() < hot_from:
            _mean_ms(replay, count, device)
        times[key] += [_mean_ms(replay, count, device) for _ in range(FEWEST_ROUNDS)]
    return results | {key: Timing(tuple(times[key]), timing.warmup, timing.note) for key, timing in cold.items()}


def _mean_ms(call: Call, count: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize(device)
    return (time.perf_counter() - start) * 1e3 / count


def replay_alone(call: Call, device: torch.device) -> None:
    """As it will be timed. A kernel may hang only in a graph, and among others it could not be told which has."""
    with within(REPLAY_SECONDS), contextlib.suppress(Exception):  # which the timing will meet again, and report
        _gpu_rounds({"alone": _prepare(call, device)[0]}, 2, device)


def rounds_within(budget_ms: float, round_ms: float) -> int:
    """Odd, so that the median is one of the times."""
    return max(FEWEST_ROUNDS, min(MOST_ROUNDS, int(budget_ms / max(round_ms, 1e-6)))) | 1


def host_times(
    calls: Mapping[Key, Call], device: torch.device, *, burst: int = 50, rounds: int = MOST_ROUNDS
) -> dict[Key, Timing | Failure]:
    """Wall time of an eager call, from bursts that do not wait for the GPU and are too short to fill its queue."""

    def repeat(call: Call) -> None:
        for _ in range(burst):
            call()

    bursts = {key: functools.partial(repeat, call) for key, call in calls.items()}
    return {
        key: times if isinstance(times, Failure) else Timing(tuple(ms / burst for ms in times[1:]), burst)
        for key, times in _wall_rounds(bursts, 1 + rounds, device).items()
    }


def _prepare(call: Call, device: torch.device) -> tuple[Call, str | None]:
    if device.type != "cuda":
        call()
        return call, None
    try:
        return capture(call, device).replay, None
    except Exception as error:
        note = f"timed eagerly, so host time may count; capture failed with {Failure.of(error)}"
    call()
    synchronize(device)
    return call, note


def _unsteadiness(timings: Mapping[Key, Timing]) -> float:
    return max((timing.iqr / max(timing.ms, RESOLUTION_MS) for timing in timings.values()), default=0.0)


def turns(keys: Sequence[Key], rounds: int) -> Iterator[Key]:
    order = random.Random(0)
    for _ in range(rounds):
        yield from order.sample(keys, len(keys))


def _wall_rounds(calls: Mapping[Key, Call], rounds: int, device: torch.device) -> dict[Key, list[float] | Failure]:
    results: dict[Key, list[float] | Failure] = {key: [] for key in calls}
    for key in turns(list(calls), rounds):
        if isinstance(times := results[key], list):
            try:
                start = time.perf_counter()
                calls[key]()
                times.append((time.perf_counter() - start) * 1e3)
                synchronize(device)
            except Exception as error:
                results[key] = Failure.of(error)
    return results


@functools.cache
def _scrub(device: torch.device) -> torch.Tensor:
    """Four times the L2, so that reading it evicts all else and outlasts the host's work for one turn."""
    size = max(4 * torch.cuda.get_device_properties(device).L2_cache_size, 128 << 20)
    return torch.zeros(size // 4, dtype=torch.float32, device=device)


def _gpu_rounds(calls: Mapping[Key, Call], rounds: int, device: torch.device) -> dict[Key, list[float] | Failure]:
    scrub = _scrub(device)
    events = [
        (key, torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
        for key in turns(list(calls), rounds)
    ]
    failures: dict[Key, Failure] = {}
    # A head start for the host: were it to fall behind the card, its delay would land between the events.
    for _ in range(16):
        scrub.sum()
    for key, start, end in events:
        if key not in failures:
            scrub.sum()  # a read leaves no dirty lines to be written back during the timed call
            start.record()
            try:
                calls[key]()
            except Exception as error:
                failures[key] = Failure.of(error)
            end.record()
    synchronize(device)
    return {
        key: failures.get(key) or [start.elapsed_time(end) for turn, start, end in events if turn == key]
        for key in calls
    }
