"""Kernels give the same bits every time, on a card that is busy with other work."""

import contextlib
import multiprocessing
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

from tests.dense.harness import DEVICE, GPU, HOPPER
from tests.stress.calls import CALLS, ON_HOPPER

THREADS, REPEATS = 4, 10_000 if GPU else 8
# Triton's interpreter serves one thread at a time, so without a GPU this tests the code around the kernels.
CASES = [(name, "triton" if GPU else "reference") for name in CALLS] + [(name, "hopper") for name in ON_HOPPER] * HOPPER


def differing_results(call):
    """Threads with a stream each repeat the call, while this one takes SMs and bandwidth from them at odd times."""
    expected, noise = call(), torch.ones(2048 if GPU else 8, 2048, device=DEVICE)
    if GPU:
        torch.cuda.synchronize()

    def repeat():
        with torch.cuda.stream(torch.cuda.Stream()) if GPU else contextlib.nullcontext():
            count = torch.zeros((), dtype=torch.int64, device=DEVICE)
            for _ in range(REPEATS // THREADS):
                count += torch.stack([x.ne(y).any() for x, y in zip(call(), expected, strict=True)]).any()
            return int(count)

    with ThreadPoolExecutor(THREADS) as pool:
        counts = [pool.submit(repeat) for _ in range(THREADS)]
        while wait(counts, 0.002).not_done:
            (noise @ noise.mT).sum().item()
    return sum(count.result() for count in counts)


@pytest.mark.timeout(600, method="thread")  # a signal cannot reach a thread that waits for a kernel
@pytest.mark.parametrize(("name", "backend"), CASES)
def test_every_repeat_is_bitwise_the_same(name, backend):
    assert differing_results(CALLS[name](backend)) == 0


def _share_the_card(name):
    return differing_results(CALLS[name]("hopper"))


@pytest.mark.skipif(not HOPPER, reason="needs sm_90")
def test_repeats_survive_the_cards_turning_to_another_process():
    """It stops kernels anywhere, and writes their barriers back. This backward has some that it never uses."""
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        assert pool.map_async(_share_the_card, ["dense 256"] * 2, 1).get(300) == [0, 0]


def test_one_bit_that_differs_once_is_counted():
    x, calls = torch.ones(64, device=DEVICE), iter(range(2 * REPEATS))
    assert differing_results(lambda: (x, x.nextafter(x + 1) if next(calls) == 3 else x)) == 1
