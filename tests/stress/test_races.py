"""Kernels give the same bits every time, on a card that is busy with other work."""

import contextlib
import multiprocessing
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch

import headway
from tests.dense.harness import DEVICE, GPU, HOPPER, draw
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


def _one_long_walk(kind, seed):
    """It leaves most SMs free for whatever is launched next."""
    q, k, v, dout = draw(1, 128, 16384, heads=1, dim=128, seed=seed)
    options = {"plan": "hopper_forward:128x64/2" if kind == "split" else None, "deterministic": kind != "fp8"}
    if kind == "remainder":  # whose splits end long before its whole tiles do
        q, k, v, dout = draw(1, 256, 16384, heads=1, dim=128, seed=seed)
        options["plan"] = "hopper_forward:128x64/16@1+hopper_dq:128x64/16@1"
    if kind == "float32":  # whose dQ runs beside its dK and dV, and ends long before them
        q, k, v, dout = draw(1, 16384, 64, heads=1, dim=128, dtype=torch.float32, seed=seed)
        options["plan"] = "hopper_float32_dkdv:32x64/1+hopper_float32_dq:64x32/1"
    if kind == "fp8":
        q, k, v = (x.to(torch.float8_e4m3fn) for x in (q, k, v))
        return lambda: (headway.attention(q, k, v, plan="hopper_forward:128x128/1"),)
    learned = {}
    if kind == "bias":
        options["bias"] = torch.randn(128, 16384, dtype=q.dtype, device=DEVICE)
        learned["dbias"] = torch.empty_like(options["bias"])

    def call():
        out, lse = headway.functional.forward(q, k, v, **options)
        return out, *headway.functional.backward(dout, q, k, v, out, lse, **learned, **options)

    return call


@pytest.mark.skipif(not HOPPER, reason="needs sm_90")
@pytest.mark.parametrize("kind", ["fp8", "bias", "split", "remainder", "float32"])
def test_a_call_leaves_alone_the_scratch_of_the_one_before(kind, poisoned_empty):
    """Its first kernel may begin early, and gets the same memory. Calls on equal inputs would hide a clash."""
    poisoned_empty.close()  # whose kernels would come between the calls
    calls, expected = [_one_long_walk(kind, seed) for seed in range(2)], []
    for call in calls:
        expected.append(call())
        torch.cuda.synchronize()
    torch.cuda._sleep(10**8)  # so that the launches queue up
    results = [calls[i % 2]() for i in range(20)]
    assert all(torch.equal(x, y) for i, got in enumerate(results) for x, y in zip(got, expected[i % 2], strict=True))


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
