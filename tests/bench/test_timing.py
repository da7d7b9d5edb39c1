import gc
import itertools
import time

import pytest
import torch

from headway.bench import timing
from headway.bench.floors import Rates, measure_rates
from headway.bench.memory import peak_bytes
from headway.bench.timing import Timing, host_times, rounds_within, time_calls
from headway.testing.failure import Failure

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


class Clock:
    """Stands in for the wall clock, which on a busy machine would make these tests flaky."""

    def __init__(self):
        self.now, self.log = 0.0, []

    def perf_counter(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds

    def call(self, name, durations_ms):
        durations_ms = iter(durations_ms)

        def call():
            self.log.append(name)
            self.now += next(durations_ms) / 1e3

        return call


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "time", clock)
    return clock


def test_percentiles_are_those_of_kernels_benchmarks():
    times = Timing((5.0, 1.0, 4.0, 2.0, 3.0))
    assert (times.percentile(0.1), times.ms, times.percentile(0.9), times.iqr, times.mean) == (1, 3, 4, 2, 3)


@pytest.mark.parametrize(("round_ms", "rounds"), [(1e4, 5), (20, 11), (0.01, 31), (0, 31)])
def test_repeats_follow_the_budget(round_ms, rounds):
    assert rounds_within(200, round_ms) == rounds


def test_a_hot_time_is_taken_after_two_seconds_of_that_call_alone(clock):
    def throttled(name, cool_ms, hot_ms):
        def call():
            if clock.log[-1:] != [name]:
                clock.log.append(name)
                clock.since = clock.now
            clock.now += (hot_ms if clock.now - clock.since > 1.9 else cool_ms) / 1e3

        return call

    calls = {"thirsty": throttled("thirsty", 4, 7), "frugal": throttled("frugal", 5, 6), "broken": lambda: 1 / 0}
    results = timing.time_hot(calls, CPU)
    assert results["thirsty"].times == pytest.approx([7] * 10) and results["frugal"].times == pytest.approx([6] * 10)
    assert results["broken"].kind == "ZeroDivisionError"


def test_contenders_take_turns_in_changing_order(clock):
    calls = {name: clock.call(name, itertools.repeat(ms)) for name, ms in [("a", 1), ("b", 2), ("c", 4)]}
    results = time_calls(calls, CPU)
    assert {name: result.ms for name, result in results.items()} == pytest.approx({"a": 1, "b": 2, "c": 4})
    rounds = [tuple(clock.log[i : i + 3]) for i in range(0, len(clock.log), 3)]
    assert all(sorted(turns) == ["a", "b", "c"] for turns in rounds)
    assert {turns[0] for turns in rounds} == {"a", "b", "c"}
    assert len(rounds) == 2 + len(results["a"].times)


def test_an_odd_row_is_timed_again_with_all_its_contenders(clock):
    noisy = itertools.chain([100, 100], [100, 300, 150, 400, 200], itertools.repeat(100))
    results = time_calls({"a": clock.call("a", noisy), "b": clock.call("b", itertools.repeat(50))}, CPU)
    assert results["a"].times == pytest.approx([100] * 15)
    assert clock.log.count("b") == 2 + 5 + 15


def test_a_rival_that_cannot_be_the_fastest_is_timed_only_once(clock):
    noisy = itertools.chain([100, 100], [100, 300, 150, 400, 200], itertools.repeat(100))
    steady = {name: clock.call(name, itertools.repeat(ms)) for name, ms in [("best", 50), ("near", 70), ("far", 80)]}
    results = time_calls({"ours": clock.call("ours", noisy)} | steady, CPU, rivals=steady)
    assert [len(result.times) for result in results.values()] == [15, 15, 15, 5]
    assert results["far"].ms == pytest.approx(80)


@pytest.mark.parametrize("good_calls", [0, 1, 4])
def test_a_call_that_raises_fails_alone(clock, good_calls):
    calls = {"bad": clock.call("bad", [1] * good_calls), "good": clock.call("good", itertools.repeat(1))}
    results = time_calls(calls, CPU)
    assert results["bad"] == Failure("StopIteration", "")
    assert results["good"].ms == pytest.approx(1)


def test_host_time_is_for_one_call_and_leaves_out_the_first_burst(clock):
    call = clock.call("a", itertools.chain([1000], itertools.repeat(0.02)))
    assert host_times({"a": call}, CPU, burst=10, rounds=5)["a"].times == pytest.approx([0.02] * 5)


def test_the_floor_is_the_larger_bound():
    rates = Rates(flops=1e12, bytes=1e9)
    assert rates.floor_ms(2e9, 1e6) == pytest.approx(2)
    assert rates.floor_ms(2e9, 5e6) == pytest.approx(5)


def test_measured_rates_are_plausible():
    rates = measure_rates(GPU if torch.cuda.is_available() else CPU)
    assert 1e8 < rates.flops < 1e16
    assert 1e7 < rates.bytes < 1e14


@pytest.mark.gpu
def test_gpu_time_leaves_out_the_host():
    x = torch.zeros(16, device=GPU)

    def slow_host():
        time.sleep(0.2)
        x.add_(1)

    result = time_calls({"a": slow_host}, GPU)["a"]
    assert result.note is None
    assert result.ms < 100


@pytest.mark.gpu
def test_a_failed_capture_spoils_nothing():
    x = torch.ones(16, device=GPU)
    results = time_calls({"waits": lambda: x.sum().item(), "plain": lambda: x + 1}, GPU)
    assert "timed eagerly" in results["waits"].note
    assert results["plain"].note is None
    torch.cuda.empty_cache()
    assert torch.randn(16, device=GPU).isfinite().all()


@pytest.mark.gpu
def test_peak_memory_counts_scratch_and_not_inputs():
    x = torch.ones(1000, device=GPU)
    assert peak_bytes(lambda: (x + 1) * 2, GPU) == 2 * x.nbytes


@pytest.mark.gpu
def test_garbage_that_goes_during_a_call_hides_none_of_its_memory():
    x, cycle = torch.ones(1000, device=GPU), [torch.ones(9000, device=GPU)]
    cycle.append(cycle)
    del cycle
    assert peak_bytes(lambda: (gc.collect(), x + 1), GPU) == x.nbytes
