import functools
import multiprocessing
import os

from headway.bench.failure import Failure
from headway.bench.workers import warm_up


def leave_pid(path):
    path.write_text(str(os.getpid()))


def test_the_warm_up_runs_elsewhere_survives_a_failure_and_leaves_no_process(tmp_path):
    before = multiprocessing.active_children()
    failures = warm_up([functools.partial(int, "x"), functools.partial(leave_pid, tmp_path / "pid")], 1)
    assert failures == [Failure("ValueError", "invalid literal for int() with base 10: 'x'")]
    assert int((tmp_path / "pid").read_text()) != os.getpid()
    assert multiprocessing.active_children() == before
