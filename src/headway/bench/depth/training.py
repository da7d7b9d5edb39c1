"""Check and time a whole training step, with plain residuals and with each implementation of Attention Residuals.

A whole model takes minutes to compile, so on a GPU each contender has a process of its own, and they compile at once.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from headway.bench.depth.contenders import absence
from headway.bench.depth.trainer import Trainer
from headway.bench.depth.workloads import STEP, Training
from headway.bench.records import Result
from headway.bench.timing import Timing, turns
from headway.testing.failure import Failure
from headway.testing.workers import Reply, Worker, attempt

ROUNDS = 7
_trainer = functools.cache(Trainer)


def _act(action: str, *contender: Any) -> Any:
    return getattr(_trainer(*contender), action)()


def measure_training(shape: Training, names: Sequence[str], device: torch.device, seed: int) -> list[Result]:
    """Times are wall times of whole steps, taken in turns. A graph for each contender would not fit in memory."""
    results = {name: Result(name, STEP) for name in names}
    workers: dict[str, Worker] = {}

    def task(action: str, name: str) -> Callable[[], Any]:
        return functools.partial(_act, action, shape, name, device, seed)

    def value_of(reply: Reply, name: str) -> Any:
        results[name].failure = reply.failure
        if reply.failure and name in workers:
            workers[name].close()
        return reply.value

    def act(action: str, name: str) -> Any:
        """None, for a contender that has failed."""
        call = workers[name].call if name in workers else attempt
        return None if results[name].failure else value_of(call(task(action, name)), name)

    with contextlib.ExitStack() as stack:
        stack.callback(_trainer.cache_clear)
        for name in names:
            if reason := absence(name, device):
                results[name].failure = Failure("Unavailable", reason)
            elif device.type == "cuda":
                workers[name] = stack.enter_context(contextlib.closing(Worker()))
                workers[name].submit(task("compile", name))
        for name, worker in workers.items():
            value_of(worker.reply(), name)
        for name, result in results.items():
            if not result.failure:
                with result.containing(), result.first_call(device):
                    result.judged(act("judge", name) or {})
        times: dict[str, list[float]] = {name: [] for name in names}
        for name in turns(names, ROUNDS):
            if outcome := act("time", name):
                times[name] += outcome[0]
                results[name].peak_bytes = outcome[1]
    for name, result in results.items():
        if not result.failure:
            result.timed(Timing(tuple(times[name]), 1))
    return list(results.values())
