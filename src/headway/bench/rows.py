"""What every benchmark does with its rows: check and time the contenders, find the fastest peer, record and report."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from headway.bench.records import Result
from headway.bench.run import OURS, Run
from headway.bench.timing import Call, Timing, replay_alone, synchronize
from headway.testing.failure import Failure
from headway.testing.tables import figure, listed, over

K = TypeVar("K", bound=Hashable)
W = TypeVar("W", bound=Any)
R = TypeVar("R", bound="Row[Any]")


@dataclass
class Row(Generic[W]):
    """A workload's results in one pass, by contender. Its records have `setting` as their `wl`, and `work` beside."""

    workload: W
    pass_name: str
    results: dict[str, Result]
    setting: Mapping[str, Any] = field(default_factory=dict)
    work: Mapping[str, Any] = field(default_factory=dict)

    def ms(self, impl: str | None = OURS) -> float | None:
        result = self.results.get(impl or "")
        return result.timing.ms if result and result.timing else None

    def competes(self, impl: str) -> bool:
        """headway's baselines and other plans are no peers."""
        return not impl.startswith(OURS)

    @property
    def fastest_peer(self) -> str | None:
        """Only right answers have a time, so only they compete."""
        times = {impl: ms for impl in self.results if self.competes(impl) and (ms := self.ms(impl))}
        return min(times, key=times.__getitem__, default=None)

    def ratio(self, peer: str | None) -> float | None:
        """The peer's time over ours."""
        return over(self.ms(peer), self.ms())

    @property
    def speedup(self) -> float | None:
        return self.ratio(self.fastest_peer)

    @property
    def compared(self) -> Sequence[str | None]:
        """Those that ours is held against."""
        return [self.fastest_peer]

    @property
    def place(self) -> str:
        return f"{self.workload.name} {self.pass_name}"

    def __str__(self) -> str:
        if failure := self.results[OURS].failure:
            return f"{self.pass_name} FAILED ({failure})"
        versus = "".join(f", {figure(self.ratio(impl), '.2f')}x {impl}" for impl in self.compared if impl)
        return f"{self.pass_name} {figure(self.ms(), '.4f')} ms{versus}"

    def work_of(self, impl: str) -> Mapping[str, Any]:
        return self.work

    def records(self) -> Iterator[tuple[Result, Mapping[str, Any]]]:
        """Each result, with the further fields of its record."""
        for impl, result in self.results.items():
            yield result, {**self.work_of(impl), "fastest_peer": impl == self.fastest_peer}


def race(
    results: Mapping[K, Result],
    check: Callable[[K, Result], Call],
    time: Callable[[dict[K, Call]], Mapping[Any, Timing | Failure]],
    trail: tuple[Path, torch.device] | None = None,
) -> Mapping[Any, Timing | Failure]:
    """Fill in the results that have not failed already. `check` judges one and returns its call, which `time` takes
    if it was right. An exception is one contender's failure, unless it leaves the device unusable.

    During a check the file of a `trail` holds its key, which shows who has crashed or hung that device.
    """
    calls = {}
    for key, result in results.items():
        if trail:
            trail[0].write_text(str(key))
        with result.containing():
            if not result.failure:
                calls[key] = check(key, result)
        if result.failure:
            calls.pop(key, None)
        if trail:
            if key in calls and trail[1].type == "cuda":
                replay_alone(calls[key], trail[1])
            synchronize(trail[1])
            trail[0].write_text("")
    timings = time(calls)
    for key in calls:
        results[key].timed(timings[key])
    return timings


def run_workloads(
    workloads: Sequence[W],
    measure: Callable[[W], Sequence[R]],
    show: Callable[[Sequence[R], Run], None],
    run: Run,
    summary: Callable[[Sequence[R]], str] = lambda rows: "; ".join(map(str, rows)),
) -> None:
    """Each workload's rows are recorded and summed up as they finish, so that a run that is killed has its figures."""
    rows: list[R] = []
    try:
        for i, workload in enumerate(workloads, 1):
            start = time.perf_counter()
            measured = measure(workload)
            rows += measured
            for row in measured:
                for result, fields in row.records():
                    run.records.write(row.setting, result, **fields)
            if any(x.failure for row in measured for x in row.results.values() if x.impl.startswith(OURS)):
                run.failed.append(workload.name)
            seconds = time.perf_counter() - start
            run.progress(f"[{i}/{len(workloads)}] {workload.name}: {summary(measured)} ({seconds:.1f} s)")
    finally:  # an interrupted run still shows what it finished
        if rows:
            show(rows, run)


def show_remarks(rows: Sequence[Row[Any]], run: Run, most: int | None = None) -> None:
    """Each failure and note once, with at `most` so many of the places where it applies."""
    places: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        for impl, result in row.results.items():
            unsteady = result.timing and result.timing.odd and impl in (OURS, *row.compared)
            who = result.impl + (f" on {result.tags['format']}" if "format" in result.tags else "")
            for text in filter(None, (result.failure, result.note, unsteady and "times vary by more than a tenth")):
                places.setdefault((who, str(text)), {})[row.place] = None
    everywhere = len({row.place for row in rows})
    for (who, text), where in places.items():
        run.say(f"{who} ({'every row' if len(where) == everywhere else listed(list(where), ', ', most)}): {text}")
