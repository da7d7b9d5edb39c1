"""What has slowed since an earlier run."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from headway.bench.timing import RESOLUTION_MS
from headway.report.measurements import Measurement


class Change(NamedTuple):
    old: Measurement
    new: Measurement


class Findings(NamedTuple):
    """`worse` has slowed or begun to fail. `missing` was timed in the baseline, and is now absent or unavailable."""

    compared: list[Change]
    worse: list[Change]
    missing: list[Measurement]
    tolerance: float


def _is_worse(change: Change, tolerance: float) -> bool:
    """Beyond the noise: by more than `tolerance` and than the clock's resolution, and with spreads that do not meet."""
    old, new = change
    if not old.ms or not new.ms:
        return bool(old.ms)
    resolution = 0 if new.family == "host" else RESOLUTION_MS
    fastest_now, slowest_then = (new.spread or (new.ms,))[0], (old.spread or (old.ms,))[-1]
    return new.ms - old.ms > max(tolerance * old.ms, resolution) and fastest_now > slowest_then


def check(baseline: Sequence[Measurement], current: Sequence[Measurement], tolerance: float) -> Findings:
    """Where the baseline has a measurement more than once, the one most like the new one counts, and then the last."""

    def key(each: Measurement) -> object:
        return each.shape, each.pass_name, each.impl.casefold()

    earlier: dict[object, list[Measurement]] = collections.defaultdict(list)
    for old in reversed(baseline):
        earlier[key(old)].append(old)
    compared = [
        Change(max(olds, key=lambda old: (old.run.card == new.run.card, old.name == new.name, old.run == new.run)), new)
        for new in current
        if (olds := earlier.get(key(new))) and not new.unavailable
    ]
    found = {key(change.new) for change in compared}
    missing = [olds[0] for each, olds in earlier.items() if each not in found and olds[0].ms]
    return Findings(compared, [change for change in compared if _is_worse(change, tolerance)], missing, tolerance)
