import contextlib
import functools
import multiprocessing
import os
import signal
import time

import torch

from headway.bench.crew import Crew
from headway.testing.failure import Failure
from headway.testing.pool import Job, Step
from headway.testing.workers import Worker

CPU = torch.device("cpu")


def sign(path, seconds=0):
    start = time.time()
    time.sleep(seconds)
    with path.open("a") as file:
        file.write(f"{os.getpid()} {start} {time.time()}\n")


def run_out():
    raise torch.OutOfMemoryError("CUDA out of memory")


def signatures(path):
    return [[float(word) for word in line.split()] for line in path.read_text().splitlines()]


def job(name, *steps, bytes=0):
    return Job(name, [Step(key, functools.partial(*call), key != "cheap") for key, *call in steps], bytes)


def test_a_failure_costs_only_its_step_and_every_row_ends_up_warm_at_home(tmp_path):
    before, first, second = multiprocessing.active_children(), tmp_path / "first", tmp_path / "second"
    failing = ("costly", int, "x"), ("cheap", int, "y"), ("no room", run_out), ("crash", os._exit, 1)
    with contextlib.closing(Crew(CPU, 1)) as crew:
        homes = crew.rehearse([job("first", (1, sign, first)), job("second", *failing, (2, sign, second))], print)
        pids = [homes[name].call(os.getpid).value for name in ("first", "second")]
    assert crew.failures.keys() == {"costly", "crash"} and crew.failures["crash"].kind == "BrokenProcessPool"
    assert crew.failures["costly"] == Failure("ValueError", "invalid literal for int() with base 10: 'x'")
    assert [len(signatures(path)) for path in (first, second)] == [2, 1]
    assert [signatures(path)[-1][0] for path in (first, second)] == pids and os.getpid() not in pids
    assert multiprocessing.active_children() == before


def test_a_step_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("headway.testing.pool.STEP_SECONDS", 1)
    with contextlib.closing(Crew(CPU, 1)) as crew:
        crew.compile([job("row", ("cheap", time.sleep, 1000), ("next", sign, tmp_path / "next"))], print)
    assert crew.failures == {"cheap": Failure("TimeoutError", "not done in 1 s")} and signatures(tmp_path / "next")


def test_jobs_run_together_only_while_the_memory_holds_them(tmp_path, monkeypatch):
    monkeypatch.setattr("headway.bench.crew.workers_for", lambda device, bytes: 2)
    with contextlib.closing(Crew(CPU, 2)) as crew:
        crew._room = 10
        crew.rehearse([], print)
        for sizes, together in (((5, 5), True), ((20, 6), False)):
            path = tmp_path / str(together)
            crew.compile([job(i, (i, sign, path, 1), bytes=size) for i, size in enumerate(sizes)], print)
            (_, _, first_end), (_, second_start, _) = signatures(path)
            assert (second_start < first_end) == together


def test_a_process_that_dies_while_idle_costs_no_task():
    with contextlib.closing(Worker()) as worker:
        first = worker.call(os.getpid).value
        os.kill(first, signal.SIGKILL)
        os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
        assert worker.call(os.getpid).value not in (None, first)
        assert worker.call(functools.partial(int, "x")).failure.kind == "ValueError"
