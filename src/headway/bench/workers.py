"""Work in other processes: compiling in parallel, and measuring where a crash cannot end the run."""

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from typing import TypeVar

import torch

from headway.bench.failure import Failure

T = TypeVar("T")

WARM_UP_SECONDS, TASK_SECONDS, EXIT_SECONDS = 900, 600, 3
# What a process takes before it has any tensor: PyTorch and the compilers on the host, a context on the GPU.
HOST_BYTES, CONTEXT_BYTES = 3 << 30, 1 << 30


def _pool(workers: int) -> ProcessPoolExecutor:
    """Spawned, since CUDA does not survive a fork."""
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), follow_parent)


def follow_parent() -> None:
    """Ctrl-C is the parent's to handle. If the parent is killed, its workers must not go on holding the GPU."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _stop(pool: ProcessPoolExecutor) -> None:
    """Idle workers get a moment to give back their locks. One may be stuck in a kernel, so the rest are killed.

    Their memory on the GPU is free on return.
    """
    processes, deadline = list((pool._processes or {}).values()), time.monotonic() + EXIT_SECONDS
    pool.shutdown(wait=False, cancel_futures=True)
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()


def workers_for(device: torch.device, task_bytes: int) -> int:
    """How many processes the cores and both memories can serve, if each puts `task_bytes` on the device."""
    cores = len(os.sched_getaffinity(0))
    limits = [cores, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // HOST_BYTES]
    if device.type == "cuda":
        limits.append(torch.cuda.mem_get_info(device)[0] // (task_bytes + CONTEXT_BYTES))
    return max(1, min(limits))


def warm_up(tasks: Sequence[Callable[[], object]], workers: int) -> list[Failure]:
    """Run picklable tasks in parallel, for what they leave in Triton's and Inductor's disk caches.

    No worker outlives the call. A task that fails costs only time: its kernels compile at their first real call.
    """
    pool = _pool(max(1, min(workers, len(tasks))))
    try:
        futures = [pool.submit(_attempt, task) for task in tasks]
        done, late = wait(futures, WARM_UP_SECONDS)
        outcomes = [Failure.of(error) if (error := future.exception()) else future.result() for future in done]
    finally:
        _stop(pool)
    timeouts = [Failure("TimeoutError", f"not done in {WARM_UP_SECONDS} s")] * len(late)
    return [outcome for outcome in outcomes if outcome] + timeouts


def _attempt(task: Callable[[], object]) -> Failure | None:
    """Compilers' exceptions often cannot be pickled, and one that cannot be read back breaks the whole pool."""
    try:
        task()
    except Exception as error:
        return Failure.of(error)
    finally:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
    return None


class Sandbox:
    """One process that runs picklable tasks in turn. An illegal address spoils a CUDA context for good: `reset` it."""

    def __init__(self) -> None:
        self._pool = _pool(1)

    def start(self, task: Callable[[], object]) -> None:
        """Begin a task, such as slow imports, and do not wait for it."""
        self._pool.submit(_attempt, task)

    def call(self, task: Callable[[], T]) -> T:
        """Raises `BrokenProcessPool` if the process dies, and `TimeoutError` if it hangs."""
        future = self._pool.submit(task)
        if not wait([future], TASK_SECONDS).done:
            raise TimeoutError(f"not done in {TASK_SECONDS} s")
        return future.result()

    def reset(self) -> None:
        self.close()
        self._pool = _pool(1)

    def close(self) -> None:
        _stop(self._pool)
