"""Run jobs in processes, any of which may hang or crash. `concurrent.futures` would lose the others' work with it."""

import collections
import multiprocessing
import signal
import time
from collections.abc import Callable, Generator, Sequence
from multiprocessing.connection import wait
from typing import Any

import torch

from headway.bench.failure import Failure
from headway.bench.workers import follow_parent
from headway.check.jobs import Job, Outcome

Check = Callable[..., None]
"""Picklable. It takes a job, and as `send` a function for its outcomes."""

_START_SECONDS = 600


def _serve(pipe: Any, check: Check) -> None:
    """After each job it says whether it is fit for another: an illegal address spoils a CUDA context for good."""
    follow_parent()
    torch.set_num_threads(1)
    while True:
        check(pipe.recv(), send=pipe.send)
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
        except RuntimeError:
            pipe.send(False)
            return
        pipe.send(True)


class _Worker:
    def __init__(self, check: Check, job: Job) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, check))
        self.process.start()
        theirs.close()
        self.give(job, _START_SECONDS)

    def give(self, job: Job, seconds: float) -> None:
        self.job, self.outcomes, self.running = job, list[Outcome](), Outcome(job.problems[0])
        self.deadline = time.monotonic() + seconds
        self.pipe.send(job)

    def poll(self, timeout: float) -> bool | None:
        """None while the job runs, and then whether the process is fit for another."""
        try:
            while self.pipe.poll():
                message = self.pipe.recv()
                if isinstance(message, bool):
                    return message
                self.running, self.deadline = message, time.monotonic() + timeout
                self.outcomes += [message] * message.done
        except (EOFError, OSError):
            self.process.join(5)
            status = self.process.exitcode or 0
            how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
            return self._lost(Failure("Crash", f"its process {how}"))
        if time.monotonic() > self.deadline:
            return self._lost(Failure("Timeout", f"no result in {timeout:g} s"))
        return None

    def _lost(self, failure: Failure) -> bool:
        """Between two problems, the fault is laid on the last, unless that has failed already."""
        if self.running.done:
            self.outcomes.pop()
        self.outcomes.append(self.running._replace(done=True, failure=self.running.failure or failure))
        return False

    def stop(self) -> None:
        """Without asking: it may be stuck in a kernel."""
        self.process.kill()
        self.process.join(5)
        self.pipe.close()


def run_jobs(
    check: Check, jobs: Sequence[Job], workers: int, timeout: float
) -> Generator[tuple[Job, list[Outcome]], None, None]:
    """Each job with its outcomes, as it ends. One that is silent for `timeout` seconds fails.

    With no workers, jobs run in this process and have no limit.
    """
    if workers == 0:
        for job in jobs:
            sent: list[Outcome] = []
            check(job, send=sent.append)
            yield job, [outcome for outcome in sent if outcome.done]
        return
    waiting, busy = collections.deque(jobs), list[_Worker]()
    try:
        while waiting or busy:
            while waiting and len(busy) < workers:
                busy.append(_Worker(check, waiting.popleft()))
            wait([worker.pipe for worker in busy], min(worker.deadline for worker in busy) - time.monotonic())
            for worker in list(busy):
                if (fit := worker.poll(timeout)) is not None:
                    ended = worker.job, worker.outcomes
                    if fit and waiting:
                        worker.give(waiting.popleft(), timeout)
                    else:
                        busy.remove(worker)
                        worker.stop()
                    yield ended
    finally:
        for worker in busy:
            worker.stop()
