"""Which variants a command checks, and the checking of each."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from headway.check import append, dense, depth, latent, latent_tokens, merge, paged
from headway.check.dice import Dice, Verdicts, words
from headway.runtime import private_triton
from headway.runtime.card import interpreting
from headway.testing import patches, pool, workers
from headway.testing.accuracy import Verdict
from headway.testing.failure import Failure


class Operator(NamedTuple):
    """`share` is how many variants it gets on a back end, for each of another's."""

    draw: Callable[[Dice, int], Any]
    share: int
    on_hopper: bool


OPERATORS = {
    "dense": Operator(dense.Variant.draw, 3, True),
    "packed": Operator(functools.partial(dense.Variant.draw, packed=True), 2, True),
    "paged": Operator(paged.Variant.draw, 2, True),
    "latent": Operator(latent.draw, 1, True),
    "sparse": Operator(latent_tokens.Sparse.draw, 1, True),
    "depth": Operator(depth.Variant.draw, 1, False),
    "append": Operator(append.Variant.draw, 1, False),
    "merge": Operator(merge.Variant.draw, 1, False),
}
BACKENDS = ("hopper", "triton", "reference")
# A variant that has failed so often has shown its fault.
MOST_FAILURES = 3


class Setting(NamedTuple):
    """With a problem's name, this fixes all that is drawn for it."""

    device: torch.device
    seed: int
    longest: int


class Job(NamedTuple):
    """Some problems of one variant."""

    operator: str
    backend: str
    variant: int
    problems: range

    def name(self, problem: int | None = None) -> str:
        return f"{self.operator}.{self.backend}.{self.variant}" + ("" if problem is None else f".{problem}")

    def dice(self, setting: Setting, problem: int | None = None, **tell: Any) -> Dice:
        return Dice(f"{setting.seed} {self.name(problem)}", self.backend, setting.device, setting.longest, **tell)

    def draw(self, setting: Setting) -> Any:
        return OPERATORS[self.operator].draw(self.dice(setting), self.variant)


class Outcome(NamedTuple):
    """Of one problem. Until it is `done`, this says what is running. `share` is its largest of the allowed errors."""

    problem: int
    facts: str = ""
    done: bool = False
    failure: Failure | None = None
    share: float = 0.0


def serves(operator: str, backend: str) -> bool:
    return backend != "hopper" or OPERATORS[operator].on_hopper


def jobs_for(operators: Sequence[str], backends: Sequence[str], variants: int, problems: int) -> list[Job]:
    """Operators and back ends take turns, so that a longer list begins with the variants of a shorter one."""
    pairs = [pair for pair in itertools.product(operators, backends) if serves(*pair)]
    turns = [pair for turn in range(3) for pair in pairs if turn < OPERATORS[pair[0]].share]
    counters = {pair: itertools.count() for pair in pairs}
    return [
        Job(*pair, next(counters[pair]), range(problems // variants + (i < problems % variants)))
        for i, pair in zip(range(variants), itertools.cycle(turns))
    ]


def together(calls: Iterable[Verdicts]) -> Verdicts:
    """The rule, for the results of several calls as if they were one batch."""
    joined: Verdicts = {}
    for verdicts in calls:
        for name, new in verdicts.items():
            old = joined.get(name, new)
            error = old.error if old.error != old.error else max(new.error, old.error)  # NaN stays, from either side
            joined[name] = Verdict(error, max(new.allowed, old.allowed))
    return joined


def _judged(verdicts: Verdicts) -> tuple[Failure | None, float]:
    wrong = [
        f"{name} is off by {v.error:.2e} (allowed {v.allowed:.2e})" if v.allowed else f"{name}: {v.error} wrong"
        for name, v in verdicts.items()
        if not v.ok
    ]
    share = max((v.error / v.allowed for v in verdicts.values() if v.allowed and v.ok), default=0.0)
    return Failure("Inaccurate", "; ".join(wrong)) if wrong else None, share


def _check_problem(job: Job, setting: Setting, problem: int, send: Callable[[Outcome], None]) -> Outcome:
    facts: dict[str, Any] = {}

    def tell(**more: Any) -> None:
        facts.update(more)
        send(Outcome(problem, words(facts)))

    tell()
    guards = patches.Guards()
    try:
        with patches.allocating(guards.surround):
            calls = job.draw(setting).run(job.dice(setting, problem, tell=tell))
            verdicts = together(x | {"bytes around new buffers": Verdict(guards.overwritten(), 0)} for x in calls)
        failure, share = _judged(verdicts)
    except Exception as error:
        failure, share = Failure.of(error), 0.0
    return Outcome(problem, words(facts), True, failure, share)


def check_job(job: Job, setting: Setting, send: Callable[[Outcome], None]) -> None:
    """An exception ends the job: it may have spoilt the GPU's context, or be a slow compiler's, and come again."""
    failures = 0
    with contextlib.ExitStack() as stack:
        if interpreting():
            stack.enter_context(private_triton.quick_interpreter())
            stack.enter_context(private_triton.ordered_products())
            stack.enter_context(warnings.catch_warnings(action="ignore"))  # NumPy's, about each NaN and infinity
        for problem in job.problems:
            outcome = _check_problem(job, setting, problem, send)
            send(outcome)
            failures += outcome.failure is not None
            if failures == MOST_FAILURES or (outcome.failure and outcome.failure.kind != "Inaccurate"):
                return


def _use_one_thread() -> None:
    torch.set_num_threads(1)


def run_jobs(
    check: Callable[..., None], jobs: Sequence[Job], processes: int, timeout: float
) -> Generator[tuple[Job, list[Outcome]], None, None]:
    """Each job with the outcomes of the picklable `check(job, send=...)`, as it ends.

    One that is silent for `timeout` seconds fails. With no processes, jobs run in this one and have no limit.
    """
    if processes == 0:
        for job in jobs:
            sent: list[Outcome] = []
            check(job, send=sent.append)
            yield job, [outcome for outcome in sent if outcome.done]
        return
    send = functools.partial(workers.tell, seconds=timeout)
    steps = {pool.Step(i, functools.partial(check, job, send=send), costly=True): job for i, job in enumerate(jobs)}
    with contextlib.closing(pool.Pool(processes, _use_one_thread)) as running:
        for step, sent, failure in running.run([pool.Job(step.key, [step]) for step in steps]):
            if failure:  # between two problems, the fault is laid on the last, unless that has failed already
                kind = {workers.DIED: "Crash", workers.HUNG: "Timeout"}.get(failure.kind, failure.kind)
                last = sent.pop() if sent else Outcome(steps[step].problems[0])
                sent.append(last._replace(done=True, failure=last.failure or failure._replace(kind=kind)))
            yield steps[step], [outcome for outcome in sent if outcome.done]
