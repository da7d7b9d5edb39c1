"""Check, and then time, headway and FlashMLA on one sparse workload."""

import functools
from collections.abc import Hashable, Sequence
from pathlib import Path

import torch
from torch import Tensor

import headway
from headway.bench import packages
from headway.bench.latent.contenders import legacy_options
from headway.bench.latent.workloads import SCALE, V_DIM, WIDTH
from headway.bench.records import Result
from headway.bench.rows import race
from headway.bench.run import OURS
from headway.bench.serving import Decode, Entry, Measured, check
from headway.bench.sparse.workloads import Inputs, Workload, draw
from headway.bench.timing import Call, time_calls

FLASHMLA = "flashmla"


def _ours(q: Tensor, cache: Tensor, indices: Tensor) -> Decode:
    return lambda: headway.sparse_mla(q, cache, indices, scale=SCALE)


def _flashmla(q: Tensor, cache: Tensor, indices: Tensor) -> Decode:
    """Its prefill kernel takes bf16 keys, and its decoding one quantised keys. That one plans in its first call."""
    package = packages.load("flash_mla")
    options = legacy_options(package)
    if cache.itemsize > 1:
        prompt = q.flatten(0, 1), cache.view(-1, 1, WIDTH), indices.flatten(0, 1)[:, None]
        return lambda: package.flash_mla_sparse_fwd(*prompt, SCALE, V_DIM, **options)[0]
    arguments = q, cache.view(torch.float8_e4m3fn)[:, :, None], None, None, V_DIM, package.get_mla_metadata()[0]
    options |= {"softmax_scale": SCALE, "causal": False, "is_fp8_kvcache": True, "indices": indices}
    return lambda: package.flash_mla_with_kvcache(*arguments, **options)[0]


def _prepare(impl: str, inputs: Inputs) -> Decode:
    """The call gives each query as a sequence of its own, `[B * Lq, 1, H, 512]`."""
    call = (_ours if impl == OURS else _flashmla)(*inputs)
    return lambda: call().view(-1, 1, inputs.q.shape[2], V_DIM)


def entries(workload: Workload) -> list[Entry]:
    return [Entry(OURS), Entry(FLASHMLA)]


def kind(workload: Workload) -> Hashable:
    return workload.format


def memory(workload: Workload) -> int:
    """The cache in bf16 and while it is quantised, q and the output, and the random numbers that choose the keys."""
    w = workload
    return 16 * w.batch * w.keys * WIDTH + w.batch * w.queries * (4 * w.heads * WIDTH + 16 * w.keys)


def result_of(entry: Entry) -> Result:
    return Result(entry.impl, "fwd")


def rehearse(workload: Workload, device: torch.device, seed: int, entry: Entry) -> None:
    _prepare(entry.impl, draw(workload, device, seed))()


def measure(workload: Workload, device: torch.device, seed: int, chosen: Sequence[Entry], trail: Path) -> Measured:
    inputs = draw(workload, device, seed)
    standards, results = inputs.standards(), {i: result_of(entry) for i, entry in enumerate(chosen)}

    def checked(i: int, result: Result) -> Call:
        check(result, call := _prepare(result.impl, inputs), standards, device)
        return call

    race(results, checked, functools.partial(time_calls, device=device), (trail, device))
    return Measured(dict(zip(chosen, results.values(), strict=True)))
