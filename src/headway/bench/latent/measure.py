"""Check, and then time, every contender on one workload."""

import functools
from collections.abc import Hashable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from headway.bench.latent import contenders
from headway.bench.latent.contenders import PEERS
from headway.bench.latent.standards import all_fp8_standard, sequence_standards
from headway.bench.latent.workloads import (
    ALL_FP8,
    PAGE_SIZES,
    SCALE,
    TOKEN_BYTES,
    V_DIM,
    Cache,
    Placement,
    Workload,
    draw,
)
from headway.bench.records import Result
from headway.bench.rows import race
from headway.bench.run import OURS
from headway.bench.serving import Decode, Entry, Measured, check
from headway.bench.timing import Call, median, time_calls
from headway.testing.accuracy import Standard


def entries(workload: Workload) -> list[Entry]:
    ours = [Entry(OURS, layout, format) for layout in PAGE_SIZES for format in TOKEN_BYTES]
    return ours + [Entry(name, layout, peer.format) for name, peer in PEERS.items() for layout in peer.layouts]


def kind(workload: Workload) -> Hashable:
    """No peer builds anew for a count of heads or queries."""
    return None


def memory(workload: Workload) -> int:
    """The cache, its quantised form twice while that is joined, and the pieces in between."""
    return (1 << 30) + 3 * TOKEN_BYTES["bf16"] * sum(workload.lengths)


def result_of(entry: Entry) -> Result:
    return Result(entry.impl, "forward", tags={"layout": entry.layout, "format": entry.format})


def _queries(q: Tensor, format: str) -> Tensor:
    return q.to(torch.float8_e4m3fn) if format == ALL_FP8 else q


def _prepare(entry: Entry, q: Tensor, caches: dict[str, Cache], placements: dict[str, Placement]) -> Decode:
    prepare = contenders.ours if entry.impl == OURS else PEERS[entry.impl].prepare
    return prepare(_queries(q, entry.format), caches[entry.format], placements[entry.layout])


def rehearse(workload: Workload, device: torch.device, seed: int, entry: Entry) -> None:
    q, caches, placements = draw(workload, device, seed, [entry.format])
    _prepare(entry, q, caches, placements)()
    contenders.floor(caches["bf16"].data, TOKEN_BYTES[entry.format] * sum(workload.lengths))()


def measure(workload: Workload, device: torch.device, seed: int, chosen: Sequence[Entry], trail: Path) -> Measured:
    """The contenders of all layouts and formats take turns in one timing."""
    q, caches, placements = draw(workload, device, seed)
    sample = sorted({0, len(q) // 2, len(q) - 1})

    @functools.cache
    def standards(layout: str, format: str, all_fp8: bool) -> dict[int, Standard]:
        given = _queries(q, format).to(q.dtype)
        problems = {b: (given[b], caches[format].values(placements[layout].tokens(b)), SCALE, V_DIM) for b in sample}
        return {b: all_fp8_standard(*x) if all_fp8 else sequence_standards(*x)["out"] for b, x in problems.items()}

    results, errors = {i: result_of(entry) for i, entry in enumerate(chosen)}, {}
    held_to = [standards(x.layout, x.format, x.impl != OURS and PEERS[x.impl].all_fp8) for x in chosen]

    def checked(i: int, result: Result) -> Call:
        call = _prepare(entry := chosen[i], q, caches, placements)
        out = check(result, call, held_to[i], device)
        if entry.impl == OURS and not result.failure:
            unquantised = torch.stack([x.truth for x in standards(entry.layout, "bf16", False).values()])
            errors[entry] = float((out - unquantised).norm() / unquantised.norm())
        return call

    tokens = sum(workload.lengths)
    reading = {format: contenders.floor(caches["bf16"].data, size * tokens) for format, size in TOKEN_BYTES.items()}
    timings = race(results, checked, lambda calls: time_calls(calls | reading, device), (trail, device))
    floors = {format: median(timings[format]) for format in TOKEN_BYTES}
    return Measured(dict(zip(chosen, results.values(), strict=True)), floors, errors)
