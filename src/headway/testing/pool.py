"""Share jobs among processes, any of which may hang or crash. `concurrent.futures` would lose the others' work too."""

import functools
import gc
import os
import re
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any, NamedTuple, TypeVar

import torch

from headway.testing.failure import Failure
from headway.testing.workers import Worker, attempt, close_all

T = TypeVar("T")

# How long a step may take before it counts as hung.
STEP_SECONDS, COSTLY_SECONDS = 120, 900
# What a process takes before it has any tensor: PyTorch and the compilers on the host, a context on the GPU.
HOST_BYTES, CONTEXT_BYTES = 3 << 30, 1 << 30
_NO_ROOM = re.compile("out ?of ?memory|alloc", re.IGNORECASE)


class Step(NamedTuple):
    """One picklable call. One that is `costly` takes long to fail, and so is not tried twice."""

    key: Hashable
    task: Callable[[], object]
    costly: bool = False


class Job(NamedTuple):
    """Steps that one process takes in turn. None of them holds more than `bytes` on the device."""

    name: Hashable
    steps: Sequence[Step]
    bytes: int = 0


def workers_for(device: torch.device, task_bytes: int) -> int:
    """How many processes the cores and both memories can serve, if each puts `task_bytes` on the device."""
    cores = len(os.sched_getaffinity(0))
    limits = [cores, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // HOST_BYTES]
    if device.type == "cuda":
        limits.append(torch.cuda.mem_get_info(device)[0] // (task_bytes + CONTEXT_BYTES))
    return max(1, min(limits))


def giving_back(task: Callable[[], T]) -> T:
    """The next process needs the device's memory. Freezing what survives keeps the next collection short."""
    result = task()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    gc.collect()
    gc.freeze()
    torch.cuda.empty_cache()
    return result


def _take(task: Callable[[], object]) -> Failure | None:
    """It raises only if the process is of no more use."""
    return giving_back(lambda: attempt(task).failure)


class Pool:
    """Each process begins with `start_up`. The jobs that run at once hold at most `room` bytes between them.

    `failures` has the steps that are not worth another try: costly ones, and those that spoilt their process.
    `homes` has the worker in which each job last ran, by its name.
    """

    def __init__(self, size: int, start_up: Callable[[], object], room: float = torch.inf) -> None:
        self._start_up, self._room = functools.partial(_take, start_up), room
        self.failures, self.homes = dict[Hashable, Failure](), dict[Hashable, Worker]()
        self.workers = [Worker() for _ in range(size)]
        for worker in self.workers:
            worker.submit(self._start_up)

    def run(self, jobs: Sequence[Job], *, lasting: bool = False) -> Iterator[tuple[Step, list[Any], Failure | None]]:
        """Run the jobs in order. As each step ends, yield it with what it told and how it failed.

        If their effect is `lasting`, the jobs that a process has done are done again after it is lost.
        """
        waiting, idle = list(jobs), list(self.workers)
        running: dict[Worker, tuple[Job, int]] = {}
        done: dict[Worker, list[Job]] = {worker: [] for worker in self.workers}

        def go_on(worker: Worker, job: Job, first: int) -> None:
            for at, step in enumerate(job.steps[first:], first):
                if step.key not in self.failures:
                    worker.submit(functools.partial(_take, step.task), COSTLY_SECONDS if step.costly else STEP_SECONDS)
                    running[worker] = job, at
                    return
            done[worker].append(job)
            self.homes[job.name] = worker
            idle.append(worker)

        while waiting or running:
            room = self._room - sum(job.bytes for job, _ in running.values())
            fits = next((i for i, job in enumerate(waiting) if job.bytes <= room or not running), None)
            if idle and fits is not None:
                go_on(idle.pop(0), waiting.pop(fits), 0)
                continue
            wait([worker.pipe for worker in running], min(worker.deadline for worker in running) - time.monotonic())
            for worker, reply in [(worker, reply) for worker in running if (reply := worker.poll())]:
                job, at = running.pop(worker)
                step, told, (failure, lost) = job.steps[at], worker.told, reply
                if lost:
                    self.failures[step.key] = lost
                    worker.close()
                    worker.submit(self._start_up)
                    waiting += [job, *done[worker]] if lasting else [job]
                    done[worker] = []
                    idle.append(worker)
                else:
                    # A lack of memory may be the fault of the other processes.
                    if failure and step.costly and not _NO_ROOM.search(str(failure)):
                        self.failures[step.key] = failure
                    go_on(worker, job, at + 1)
                yield step, told, lost or failure

    def settle(self) -> None:
        """Wait until every process is idle."""
        for worker in self.workers:
            worker.submit(os.getpid, STEP_SECONDS)
        for worker in self.workers:
            worker.reply()

    def close(self) -> None:
        close_all(self.workers)
