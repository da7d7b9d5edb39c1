"""The processes that compile side by side, and then measure one at a time.

A run has three stages. First the calls that compile are spread over all processes, for what they leave in disk caches.
Then each row is rehearsed whole in one process, its home, for what only a process's memory keeps, such as cuDNN's plans
and Dynamo's graphs. Last, each row is measured at home while the other processes are idle.
"""

import functools
import os
import tempfile
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from headway.bench.timing import time_calls
from headway.testing.accuracy import attention_standards
from headway.testing.failure import Failure
from headway.testing.pool import CONTEXT_BYTES, Job, Pool, giving_back, workers_for
from headway.testing.workers import Worker, attempt

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class Crew(Pool):
    def __init__(self, device: torch.device, most: int) -> None:
        size = max(1, min(most, workers_for(device, CONTEXT_BYTES)))
        # FlashAttention-4 keeps its kernels on disk only if asked. Each of FlashInfer's builds would take every core.
        os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
        os.environ.setdefault("MAX_JOBS", str(max(2, len(os.sched_getaffinity(0)) // 4)))
        room = torch.cuda.mem_get_info(device)[0] - size * CONTEXT_BYTES if device.type == "cuda" else torch.inf
        super().__init__(size, functools.partial(_start_up, device), room)

    def compile(self, jobs: Sequence[Job], tell: Callable[[str], None]) -> None:
        start = time.perf_counter()
        tell(f"Compiling for {len(jobs)} calls in {len(self.workers)} processes")
        list(self.run(jobs))
        tell(f"Compiled in {time.perf_counter() - start:.0f} s")

    def rehearse(self, rows: Sequence[Job], tell: Callable[[str], None]) -> dict[Hashable, Worker]:
        """Returns each row's home by name, with every process idle."""
        start = time.perf_counter()
        list(self.run(sorted(rows, key=lambda job: -job.bytes), lasting=True))
        self.settle()
        tell(f"Rehearsed {len(rows)} rows in {time.perf_counter() - start:.0f} s")
        return self.homes


def _start_up(device: torch.device) -> None:
    """The check's and the timer's first calls load libraries, which no row should wait for."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        x = torch.randn(1, 1, 1024, 64, dtype=torch.bfloat16, device=device)
        attention_standards(x, x, x, lambda i, j: j <= i, dout=x)["out"].judge(x)
        time_calls({"first": x.neg}, device, budget_ms=0)


def among_survivors(
    measure: Callable[[Sequence[K], Path], T], entries: Sequence[K], known: Mapping[K, Failure], home: Worker | None
) -> tuple[T | None, dict[K, Failure]]:
    """`measure(entries, trail)`, and the entries that it had to go without, of which some are `known` beforehand.

    While an entry first runs, `measure` keeps its index in the file `trail`. If the process or its CUDA context is lost
    then, that entry fails alone, and the others start again in a new process. With no `home` it runs in this one.
    """
    remaining, lost = [entry for entry in entries if entry not in known], dict(known)
    with tempfile.TemporaryDirectory() as folder:
        trail = Path(folder, "trail")
        while remaining:
            trail.write_text("")
            task = functools.partial(measure, remaining, trail)
            measured, failure = home.call(functools.partial(giving_back, task)) if home else attempt(task)
            if not failure:
                return measured, lost
            if home:
                home.close()
            if not (culprit := trail.read_text()):
                return None, lost | dict.fromkeys(remaining, failure)
            lost[remaining.pop(int(culprit))] = failure
    return None, lost
