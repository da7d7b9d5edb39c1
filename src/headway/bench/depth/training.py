"""Check and time a whole training step, with plain residuals and with each implementation of Attention Residuals.

A whole model takes minutes to compile, so on a GPU each contender has a process of its own, and they compile at once.
"""

import contextlib
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from headway.bench.depth.contenders import absence
from headway.bench.depth.measure import check
from headway.bench.depth.trainer import Trainer
from headway.bench.depth.workloads import STEP, Training
from headway.bench.failure import Failure
from headway.bench.records import Result
from headway.bench.timing import Timing, turns
from headway.bench.workers import Sandbox

ROUNDS = 7
_trainer = functools.cache(Trainer)


def _act(action: str, *contender: Any) -> Any:
    """A failure goes back as a value, since compilers' exceptions often cannot be pickled."""
    try:
        return getattr(_trainer(*contender), action)()
    except Exception as error:
        return Failure.of(error)


def measure_training(shape: Training, names: Sequence[str], device: torch.device, seed: int) -> list[Result]:
    """Times are wall times of whole steps, taken in turns. A graph for each contender would not fit in memory."""
    results = {name: Result(name, STEP) for name in names}
    sandboxes: dict[str, Sandbox] = {}

    def act(action: str, name: str) -> Any:
        """None, for a contender that has failed."""
        if results[name].failure:
            return None
        task, sandbox = functools.partial(_act, action, shape, name, device, seed), sandboxes.get(name)
        try:
            outcome = sandbox.call(task) if sandbox else task()
        except Exception as error:  # its process has died or hung
            outcome = Failure.of(error)
        if isinstance(outcome, Failure):
            results[name].failure = outcome
            if sandbox:
                sandbox.close()
            return None
        return outcome

    with contextlib.ExitStack() as stack:
        stack.callback(_trainer.cache_clear)
        threads = stack.enter_context(ThreadPoolExecutor(len(names)))
        for name in names:
            if reason := absence(name, device):
                results[name].failure = Failure("Unavailable", reason)
            elif device.type == "cuda":
                sandboxes[name] = stack.enter_context(contextlib.closing(Sandbox()))
        list(threads.map(functools.partial(act, "compile"), sandboxes))
        for name, result in results.items():
            if not result.failure:
                check(result, lambda: act("judge", name) or {}, device)  # noqa: B023 (called at once)
        times: dict[str, list[float]] = {name: [] for name in names}
        for name in turns(names, ROUNDS):
            if outcome := act("time", name):
                times[name] += outcome[0]
                results[name].peak_bytes = outcome[1]
    for name, result in results.items():
        if not result.failure:
            result.timed(Timing(tuple(times[name]), 1))
    return list(results.values())
