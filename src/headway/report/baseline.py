"""What has slowed since an earlier run."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from headway.bench.run import OURS
from headway.bench.timing import RESOLUTION_MS
from headway.report.compare import is_named
from headway.report.measurements import Measurement


class Change(NamedTuple):
    old: Measurement
    new: Measurement


class Findings(NamedTuple):
    """`worse` has slowed or begun to fail. `missing` was timed in the baseline, and is now absent or unavailable.

    `lost` are the subject's among those, where that is a failure: their rows ran without it, or it has no others.
    """

    compared: list[Change]
    worse: list[Change]
    missing: list[Measurement]
    lost: list[Measurement]
    tolerance: float


def _is_worse(change: Change, tolerance: float) -> bool:
    """Beyond the noise: by more than `tolerance` and than the clock's resolution, and with spreads that do not meet."""
    old, new = change
    if not old.ms or not new.ms:
        return bool(old.ms)
    resolution = 0 if new.family == "host" else RESOLUTION_MS
    fastest_now, slowest_then = (new.spread or (new.ms,))[0], (old.spread or (old.ms,))[-1]
    return new.ms - old.ms > max(tolerance * old.ms, resolution) and fastest_now > slowest_then


def _key(each: Measurement) -> object:
    return each.shape, each.pass_name, each.impl.casefold()


def _likenesses(each: Measurement) -> list[object]:
    """Keys that an earlier measurement may share, best first. By weight: the card, seed, name and run."""
    ways = itertools.product((each.run.card, None), (each.seed, None), (each.name, None), (each.run, None))
    return [(_key(each), *way) for way in ways]


def check(
    baseline: Sequence[Measurement], current: Sequence[Measurement], tolerance: float, subject: str | None
) -> Findings:
    """Where the baseline has a measurement more than once, the one most like the new one counts, and then the last.

    With a `subject`, no other implementation is checked.
    """
    baseline = [old for old in baseline if subject is None or is_named(old, subject)]
    earlier = {likeness: old for old in baseline for likeness in _likenesses(old)}
    compared = [
        Change(old, new)
        for new in current
        if not new.unavailable and (old := next(filter(None, map(earlier.get, _likenesses(new))), None))
    ]
    found, rows = {_key(new) for _, new in compared}, {(new.shape, new.pass_name) for new in current}
    missing = [old for key, old in {_key(old): old for old in baseline if old.ms}.items() if key not in found]
    any_left = any(old.ms and is_named(old, subject or OURS) for old, _ in compared)
    ours = [old for old in missing if is_named(old, subject or OURS)]
    lost = [old for old in ours if not any_left or (old.shape, old.pass_name) in rows]
    return Findings(compared, [change for change in compared if _is_worse(change, tolerance)], missing, lost, tolerance)
