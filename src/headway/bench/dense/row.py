"""One measured row of dense attention, with its stand-ins and its baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from headway.bench import rows
from headway.bench.dense.contenders import PEERS
from headway.bench.dense.workloads import Workload
from headway.testing.tables import over

STANDS_IN_FOR = {peer.name: peer.stands_in_for for peer in PEERS if peer.stands_in_for}


@dataclass
class Row(rows.Row[Workload]):
    baseline_work: Mapping[str, Any] = field(default_factory=dict)

    def work_of(self, impl: str) -> Mapping[str, Any]:
        """A baseline may see more keys than the row, or move more bytes."""
        return self.baseline_work if impl == self.baseline else self.work

    @property
    def baseline(self) -> str | None:
        return self.workload.baseline[0] if self.workload.baseline else None

    @property
    def compared(self) -> Sequence[str | None]:
        return self.fastest_peer, self.baseline

    def competes(self, impl: str) -> bool:
        """A stand-in yields only to a peer that was timed by the method: one that had to run eagerly may be slow for
        its host time alone."""
        real = self.results.get(STANDS_IN_FOR.get(impl, ""))
        return super().competes(impl) and not (real and real.timing and not real.timing.note)

    def memory_ratio(self, impl: str) -> float | None:
        """Its peak over FlashAttention-2's."""
        flash = self.results.get("flash2")
        return over(self.results[impl].peak_bytes, flash.peak_bytes if flash else None)
