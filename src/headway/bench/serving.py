"""What the benchmarks of paged, latent and sparse attention share: the check, and the way through the crew's stages."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from headway.bench.crew import Crew, among_survivors
from headway.bench.memory import peak_bytes
from headway.bench.records import Result
from headway.bench.run import OURS, Run
from headway.testing.accuracy import Standard
from headway.testing.failure import Failure
from headway.testing.pool import Job, Step
from headway.testing.workers import Worker

Decode = Callable[[], Tensor]
W = TypeVar("W", bound=Hashable)


class Entry(NamedTuple):
    """One call on a row. Latent decoding has one for each layout and format of the cache."""

    impl: str
    layout: str = ""
    format: str = ""


class Measured(NamedTuple):
    """`floors` are by format. `errors` are relative, against the truth on the unquantised cache."""

    results: dict[Entry, Result]
    floors: Mapping[str, float | None] = {}
    errors: Mapping[Entry, float] = {}


class Operator(Protocol):
    """What the module `measure` of each of those benchmarks defines."""

    def entries(self, workload: Any) -> Sequence[Entry]: ...

    def kind(self, workload: Any) -> Hashable:
        """Equal for rows on which a peer builds the same kernels."""

    def memory(self, workload: Any) -> int:
        """The most bytes that a rehearsal holds."""

    def result_of(self, entry: Entry) -> Result: ...

    def rehearse(self, workload: Any, device: torch.device, seed: int, entry: Entry) -> None: ...

    def measure(
        self, workload: Any, device: torch.device, seed: int, chosen: Sequence[Entry], trail: Path
    ) -> Measured: ...


def check(result: Result, call: Decode, standards: Mapping[int, Standard], device: torch.device) -> Tensor:
    """Every sampled sequence must pass the accuracy rule. Returns their output."""
    out = call()[list(standards)]
    result.peak_bytes = peak_bytes(call, device)
    verdicts = [standard.judge(x) for standard, x in zip(standards.values(), out, strict=True)]
    result.judged({"out": max(verdicts, key=lambda verdict: (not verdict.ok, verdict.error / verdict.allowed))})
    return out


@contextlib.contextmanager
def measuring(operator: Operator, workloads: Sequence[W], run: Run) -> Iterator[Callable[[W], Measured]]:
    """A peer is chosen by its whole name, or with its package's other kernels by the part before the first hyphen."""

    def wanted(entry: Entry) -> bool:
        return entry.impl == OURS or run.wants(entry.impl) or run.wants(entry.impl.partition("-")[0])

    chosen = {workload: list(filter(wanted, operator.entries(workload))) for workload in workloads}
    if run.device.type != "cuda":
        no_gpu = Failure("Unavailable", "needs a GPU")
        failures: dict[Hashable, Failure] = {(w, entry): no_gpu for w in chosen for entry in chosen[w]}
        yield lambda w: _measure(operator, w, chosen[w], run, None, failures)
        return
    with contextlib.closing(Crew(run.device, sum(map(len, chosen.values())))) as crew:
        homes = prepare(operator, chosen, run, crew)
        yield lambda w: _measure(operator, w, chosen[w], run, homes[w], crew.failures)


def prepare(operator: Operator, chosen: Mapping[W, Sequence[Entry]], run: Run, crew: Crew) -> dict[Hashable, Worker]:
    """Each peer builds on the smallest row of each kind. If it fails there, it is not built again for the others."""

    def job(workload: W, entries: Sequence[Entry]) -> Job:
        task = functools.partial(operator.rehearse, workload, run.device, run.seed)
        steps = [Step((workload, entry), functools.partial(task, entry), costly=True) for entry in entries]
        return Job(workload, steps, operator.memory(workload))

    calls = [(w, entry) for w in sorted(chosen, key=operator.memory) for entry in chosen[w]]
    leaders: dict[Hashable, tuple[W, Entry]] = {}
    leader_of = {
        (w, entry): leaders.setdefault((operator.kind(w), entry), (w, entry))
        for w, entry in calls
        if entry.impl != OURS
    }
    ahead = [*leaders.values(), *(call for call in calls if call not in leader_of)]
    crew.compile([job(w, [entry]) for w, entry in ahead], run.progress)
    crew.failures |= {call: crew.failures[leader] for call, leader in leader_of.items() if leader in crew.failures}
    return crew.rehearse([job(w, entries) for w, entries in chosen.items()], run.progress)


def _measure(
    operator: Operator,
    workload: Hashable,
    entries: Sequence[Entry],
    run: Run,
    home: Worker | None,
    failures: Mapping[Hashable, Failure],
) -> Measured:
    """headway is always tried again, so that its failure is never the warm-up's doing."""
    known = {x: failures[workload, x] for x in entries if x.impl != OURS and (workload, x) in failures}
    task = functools.partial(operator.measure, workload, run.device, run.seed)
    measured, lost = among_survivors(task, entries, known, home)
    measured = measured or Measured({})
    for entry, failure in lost.items():
        measured.results[entry] = operator.result_of(entry)
        measured.results[entry].failure = failure
    return measured._replace(results={entry: measured.results[entry] for entry in entries})
