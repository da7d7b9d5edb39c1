"""The trace of a dense kernel that is launched twice: for its whole tiles, and for the splits of a remainder."""

from collections.abc import Sequence

from headway.tracing.base import Trace
from headway.tracing.cards import balance
from headway.tracing.dense import DenseTrace
from headway.tracing.dense_call import DenseCall
from headway.tracing.model import Program, Sheet, Totals
from headway.tracing.numbers import Values


class RemainderTrace(Trace):
    """The second launch's programs are numbered after the first's."""

    def __init__(self, call: DenseCall) -> None:
        self._whole, self._split = whole, split = DenseTrace(call, 0), DenseTrace(call, 1)
        self.problem, self.kernel, self.card, self.grid = whole.problem, whole.kernel, whole.card, whole.grid
        first, second, tiling = whole.totals, split.totals, call.tiling
        self.notes = [
            *whole.notes,
            f"From program {first.programs} on, a second launch takes the first {tiling.remainder} tiles of each head. "
            f"Each is split in {tiling.splits} parts, in float32, which another kernel joins.",
        ]
        count, sms = tiling.work_tiles, call.card.sms
        full, masked = first.full + second.full, first.masked + second.masked
        longest = max(whole.longest, split.longest)
        self._offset, skipped = first.programs, first.skipped - second.full - second.masked
        flops = first.flops + second.flops, first.wasted_flops + second.flops  # each counted all that is useful
        even = balance(count, full + masked, longest, self._count_tiles, sms)
        self.totals = Totals(count, full, masked, skipped, *flops, first.bytes + second.bytes, count / sms, even)

    def _by_launch(self, ids: Sequence[int]) -> list[tuple[DenseTrace, int, list[int]]]:
        """Each trace that has some of these programs, the number of its first, and theirs within it."""
        early, late = [i for i in ids if i < self._offset], [i - self._offset for i in ids if i >= self._offset]
        return [x for x in ((self._whole, 0, early), (self._split, self._offset, late)) if x[2]]

    def _count_tiles(self, ids: Sequence[int]) -> list[int]:
        counts = {
            first + i: count
            for trace, first, own in self._by_launch(ids)
            for i, count in zip(own, trace._count_tiles(own), strict=True)
        }
        return [counts[i] for i in ids]

    def _list(self, ids: Sequence[int]) -> list[Program]:
        programs = {first + x.id: x for trace, first, own in self._by_launch(ids) for x in trace._list(own)}
        return [programs[i]._replace(id=i) for i in ids]

    def sheet(self, number: int) -> Sheet:
        whole = self._whole.sheet(number)
        return whole._replace(patches=self._split.sheet(number).patches + whole.patches)

    def sheet_number(self, program: Program) -> int:
        return self._whole.sheet_number(program)

    def runnable(self) -> Trace:
        return self._whole.runnable()

    def values(self, id: int) -> Values:
        return self._whole.values(id)
