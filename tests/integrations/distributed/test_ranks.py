import contextlib
import os
import signal
import subprocess
import sys

import pytest
import torch

from headway.integrations.distributed.blocks import blocks
from tests.compiling import ROOT


@pytest.mark.skipif(not torch.distributed.is_gloo_available(), reason="needs gloo")
def test_two_and_four_processes(tmp_path):
    """The checks are in this folder's other files. One process imports PyTorch for all the ranks."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}
    env |= {
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT / "src"), env.get("PYTHONPATH")])),
    }
    command = [sys.executable, "-m", "tests.integrations.distributed.ranks", str(tmp_path)]
    with subprocess.Popen(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True, process_group=0) as launcher:
        try:
            output, _ = launcher.communicate(timeout=400)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
    assert launcher.returncode == 0, output
    assert "2 ranks passed" in output and "4 ranks passed" in output


OPTIONS = dict.fromkeys(["window", "alibi_slopes", "q_lengths", "kv_lengths", "segment_ids", "dropout_seed", "sinks"])


def pairs(block):
    rows, keys = (at.stop - at.start for at in block[:2])
    return rows * keys / (2 if block.options["causal"] else 1)


def test_every_rank_has_the_same_causal_work_at_every_step():
    steps = [blocks(rank, source, 8, (4, 4), OPTIONS | {"causal": True}) for rank in range(8) for source in range(8)]
    assert {(len(step), pairs(step[0])) for step in steps} == {(1, 32)}


@pytest.mark.parametrize("window", [(0, 0), (1, 0), (4, 4), (5, None), (None, 5)])
def test_a_window_visits_just_the_chunks_that_it_reaches(window):
    options, (left, right) = OPTIONS | {"causal": False, "window": window}, (99 if n is None else n for n in window)
    visited = sum(len(blocks(rank, source, 4, (4, 4), options)) for rank in range(4) for source in range(4))
    assert visited == len({(i // 4, j // 4) for i in range(32) for j in range(32) if i - left <= j <= i + right})
