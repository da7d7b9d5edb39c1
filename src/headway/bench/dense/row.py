"""One measured row, and who was fastest on it."""

from typing import NamedTuple

from headway.bench.dense.contenders import PEERS
from headway.bench.dense.workloads import Workload
from headway.bench.records import Result
from headway.bench.run import OURS

STANDS_IN_FOR = {peer.name: peer.stands_in_for for peer in PEERS if peer.stands_in_for}


class Row(NamedTuple):
    """A workload's results in one pass, by implementation."""

    workload: Workload
    pass_name: str
    results: dict[str, Result]

    def ms(self, impl: str | None) -> float | None:
        result = self.results.get(impl or "")
        return result.timing.ms if result and result.timing else None

    @property
    def baseline(self) -> str | None:
        return self.workload.baseline[0] if self.workload.baseline else None

    @property
    def fastest_peer(self) -> str | None:
        """Only right answers have a time, so only they compete. A stand-in yields only to a peer that was timed by
        the method: one that had to run eagerly may be slow for its host time alone."""
        timed = {impl: ms for impl in self.results if not impl.startswith(OURS) and (ms := self.ms(impl))}
        captured = [impl for impl, result in self.results.items() if result.timing and not result.timing.note]
        fair = [impl for impl in timed if STANDS_IN_FOR.get(impl) not in captured]
        return min(fair, key=timed.__getitem__, default=None)

    def ratio(self, peer: str | None) -> float | None:
        """The peer's time over ours."""
        ours, theirs = self.ms(OURS), self.ms(peer)
        return theirs / ours if ours and theirs else None

    def memory_ratio(self, impl: str) -> float | None:
        """Its peak over FlashAttention-2's."""
        peak, flash = self.results[impl].peak_bytes, self.results.get("flash2")
        return peak / flash.peak_bytes if peak and flash and flash.peak_bytes else None
