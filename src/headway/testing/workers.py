"""Work in another process, where a crash or a hang cannot end the run."""

import contextlib
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from headway.testing.failure import Failure

TASK_SECONDS, EXIT_SECONDS, KILL_SECONDS = 600, 3, 60
# The kinds of failure that the benchmark's records hold for a process that died, and for one that hung.
DIED, HUNG = "BrokenProcessPool", "TimeoutError"

_to_parent: Connection | None = None


class Reply(NamedTuple):
    """What a task returned, or else its `failure`: it raised, or its process died or hung."""

    value: Any = None
    failure: Failure | None = None


def tell(message: object, seconds: float) -> None:
    """Within a task: add to its worker's `told`, and allow the task so many seconds from now."""
    assert _to_parent is not None
    _to_parent.send((message, seconds))


@contextlib.contextmanager
def within(seconds: float) -> Iterator[None]:
    """In a worker, the task counts as hung if this block takes longer."""
    if _to_parent is not None:
        tell(None, seconds)
    try:
        yield
    finally:
        if _to_parent is not None:
            tell(None, TASK_SECONDS)


def attempt(task: Callable[[], object], caught: type[BaseException] = Exception) -> Reply:
    """An exception comes back as text, since those of compilers often cannot be pickled."""
    try:
        return Reply(task())
    except caught as error:
        return Reply(failure=Failure.of(error))


def _serve(pipe: Connection) -> None:
    """Ctrl-C is the parent's to handle. If the parent is killed, its workers must not go on holding the GPU."""
    global _to_parent
    _to_parent = pipe

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send(attempt(pipe.recv(), BaseException))


class Worker:
    """A process that runs picklable tasks in turn. It starts with its first task, and anew after `close`.

    An illegal address spoils a CUDA context for good, so close a worker whose task has failed.
    """

    def __init__(self) -> None:
        self._process: BaseProcess | None = None
        self._unanswered = 0

    def submit(self, task: Callable[[], object], seconds: float = TASK_SECONDS) -> None:
        """The time that it waits for earlier tasks counts in its limit, and their replies are dropped."""
        if self._process is None or not self._process.is_alive():  # a death before the task is not the task's fault
            self.close()
            context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
            self.pipe, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs,))
            process.start()
            self._process = process
            theirs.close()
        self.told: list[Any] = []
        self._unanswered += 1
        self._allow(seconds)
        with contextlib.suppress(ConnectionError):  # `poll` finds that it has died
            self.pipe.send(task)

    def _allow(self, seconds: float) -> None:
        self._seconds, self.deadline = seconds, time.monotonic() + seconds

    def poll(self) -> Reply | None:
        """The reply to the last task, or None while that runs."""
        assert self._process is not None
        try:
            while self.pipe.poll():
                if isinstance(message := self.pipe.recv(), Reply):
                    self._unanswered -= 1
                    if not self._unanswered:
                        return message
                else:
                    self.told.append(message[0])
                    self._allow(message[1])
        except (EOFError, OSError):
            self._process.join(5)
            status = self._process.exitcode or 0
            how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"ended with status {status}"
            return Reply(failure=Failure(DIED, f"its process {how}"))
        late = time.monotonic() > self.deadline
        return Reply(failure=Failure(HUNG, f"not done in {self._seconds:g} s")) if late else None

    def reply(self) -> Reply:
        while (reply := self.poll()) is None:
            self.pipe.poll(max(0, self.deadline - time.monotonic()))
        return reply

    def call(self, task: Callable[[], object]) -> Reply:
        self.submit(task)
        return self.reply()

    def close(self) -> None:
        close_all([self])


def close_all(workers: Iterable[Worker]) -> None:
    """Idle workers get a moment to give back their locks. A busy one may be stuck in a kernel, and is killed.

    Their memory on the GPU is free on return.
    """
    running = {worker: worker._process for worker in workers if worker._process}
    deadline = time.monotonic() + EXIT_SECONDS
    for worker in running:
        worker.pipe.close()
    for worker, process in running.items():
        process.join(0 if worker._unanswered else max(0, deadline - time.monotonic()))
        process.kill()
        worker._process, worker._unanswered = None, 0
    for process in running.values():
        process.join(KILL_SECONDS)
