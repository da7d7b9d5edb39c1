"""Check, and then time, every contender on one workload."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from headway.bench.accuracy import Standard
from headway.bench.failure import Failure
from headway.bench.latent import contenders
from headway.bench.latent.standards import sequence_standards
from headway.bench.latent.workloads import SCALE, TOKEN_BYTES, V_DIM, Workload, draw
from headway.bench.memory import peak_bytes
from headway.bench.records import Result
from headway.bench.run import OURS
from headway.bench.timing import Call, Timing, time_calls


@dataclass
class Row:
    """One workload in one layout. By format: our results, the floors, and the relative errors against bf16's truth."""

    workload: Workload
    layout: str
    ours: dict[str, Result] = field(default_factory=dict)
    peers: list[Result] = field(default_factory=list)
    floors: dict[str, float | None] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)

    @property
    def fastest_peer(self) -> Result | None:
        return min((peer for peer in self.peers if peer.timing), key=lambda peer: ms(peer) or 0, default=None)

    def speedup(self, format: str) -> float | None:
        theirs, ours = ms(self.fastest_peer), ms(self.ours[format])
        return theirs / ours if theirs and ours else None

    def __str__(self) -> str:
        times = [f"{name} {1e3 * time:.1f} us" for name, result in self.ours.items() if (time := ms(result))]
        return f"{self.workload.name}, {self.layout}: {', '.join(times)}"


def ms(result: Result | None) -> float | None:
    return result.timing.ms if result and result.timing else None


def check(
    result: Result, prepare: Callable[[], contenders.Decode], standards: dict[int, Standard], device: torch.device
) -> tuple[Call, Tensor] | None:
    """The call and its sampled output, if it runs and every sampled sequence passes the accuracy rule."""
    try:
        call = prepare()
        out = call()[list(standards)]
        result.peak_bytes = peak_bytes(call, device)
    except Exception as error:
        result.failure = Failure.of(error)
        return None
    verdicts = [standard.judge(x) for standard, x in zip(standards.values(), out, strict=True)]
    result.judged({"out": max(verdicts, key=lambda verdict: (not verdict.ok, verdict.error / verdict.allowed))})
    return None if result.failure else (call, out)


def measure(workload: Workload, device: torch.device, seed: int, *, with_peers: bool) -> list[Row]:
    """A row for each layout. All their contenders take turns in one timing."""
    q, caches, placements = draw(workload, device, seed)
    sample = sorted({0, len(q) // 2, len(q) - 1})
    rows = [Row(workload, layout) for layout in placements]
    passed: list[tuple[Result, Call]] = []
    for row, placement in zip(rows, placements.values(), strict=True):
        standards = {
            format: {
                b: sequence_standards(q[b], cache.values(placement.tokens(b)), SCALE, V_DIM)["out"] for b in sample
            }
            for format, cache in caches.items()
        }
        unquantised = torch.stack([standard.truth for standard in standards["bf16"].values()])
        for format, cache in caches.items():
            result = row.ours[format] = Result(OURS, "forward", tags={"layout": row.layout, "format": format})
            prepare = functools.partial(contenders.ours, q, cache, placement)
            if checked := check(result, prepare, standards[format], device):
                passed.append((result, checked[0]))
                row.errors[format] = float((checked[1] - unquantised).norm() / unquantised.norm())
        for backend in contenders.FLASHINFER_BACKENDS if with_peers and placement.page_size else ():
            result = Result(f"flashinfer-{backend}", "forward", tags={"layout": row.layout, "format": "bf16"})
            row.peers.append(result)
            prepare = functools.partial(contenders.flashinfer, q, caches["bf16"], placement, backend)
            if checked := check(result, prepare, standards["bf16"], device):
                passed.append((result, checked[0]))
    calls: dict[int | str, Call] = {i: call for i, (_, call) in enumerate(passed)}
    for format, size in TOKEN_BYTES.items():
        calls[format] = contenders.floor(caches["bf16"].data, size * sum(workload.lengths))
    timings = time_calls(calls, device)
    for i, (result, _) in enumerate(passed):
        result.timed(timings[i])
    peers = [peer for row in rows for peer in row.peers]
    for row in rows:
        row.floors = {format: t.ms if isinstance(t := timings[format], Timing) else None for format in TOKEN_BYTES}
        # FlashInfer takes no packed cache, so there we face its best time on any pages.
        row.peers = row.peers or peers
    return rows
