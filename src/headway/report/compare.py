"""Who is compared with whom. A `Row` never leaves its run, and whatever does says so."""

import collections
import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from headway.bench.run import OURS
from headway.report.measurements import Measurement, Run, Shape


class Row(NamedTuple):
    """One shape and pass in one run. `lead` is the subject, or else the fastest, and `peer` the fastest of the rest."""

    label: str
    lead: Measurement
    peer: Measurement | None
    members: list[Measurement]

    @property
    def ratio(self) -> float | None:
        """The peer's time over the lead's."""
        return ratio(self.lead, self.peer)


class Crossing(NamedTuple):
    """A row's lead, beside the fastest on its shape in another run."""

    row: Row
    other: Measurement


def ratio(lead: Measurement, peer: Measurement | None) -> float | None:
    return peer.ms / lead.ms if peer and peer.ms and lead.ms and not (lead.stands_aside or peer.stands_aside) else None


def apart(a: Run, b: Run) -> str:
    """What must be said beside a ratio of times from these."""
    return "another card" if a.card.casefold() != b.card.casefold() else "another run" if a != b else "the same run"


def is_named(measurement: Measurement, impl: str) -> bool:
    return measurement.impl.casefold() == impl.casefold()


def matching(measurements: Iterable[Measurement], pattern: str) -> list[Measurement]:
    """Those whose suite or row has a name that the glob matches."""
    return [
        each
        for each in measurements
        if any(
            fnmatch.fnmatch(name.casefold(), pattern.casefold())
            for name in (each.suite, each.name, each.name.split(", ")[0])
        )
    ]


def distinct(measurements: Iterable[Measurement]) -> tuple[list[Measurement], list[str]]:
    """The last of each that one run repeats, and a warning where the repeats differ."""
    kept: dict[object, Measurement] = {}
    warnings = []
    for each in measurements:
        key = (each.run, each.shape, each.name, each.pass_name, each.impl.casefold())
        if key in kept and kept[key].ms != each.ms:
            warnings.append(
                f"run {each.run} has {each.impl} twice for {each.name} ({each.pass_name}): the last is used"
            )
        kept[key] = each
    return list(kept.values()), warnings


def _fastest(measurements: Iterable[Measurement]) -> Measurement | None:
    return min(
        (each for each in measurements if each.ms and not each.stands_aside), key=lambda x: x.ms or 0, default=None
    )


def _latent_peer(lead: Measurement, in_run: Sequence[Measurement]) -> Measurement | None:
    """Latent peers take only bf16 pages. As in the benchmark, they face all formats, and their best a packed cache."""
    name, layout, _ = lead.name.rsplit(", ", 2)
    peers = [each for each in in_run if each.name.startswith(f"{name}, ") and not is_named(each, lead.impl)]
    best = _fastest([each for each in peers if each.name.startswith(f"{name}, {layout}, ")] or peers)
    return best and best._replace(impl=f"{best.impl} ({best.name.partition(', ')[2]})")


def rows_of(measurements: Sequence[Measurement], subject: str) -> list[Row]:
    groups: dict[tuple[Run, Shape, str, str], list[Measurement]] = collections.defaultdict(list)
    latents: dict[Run, list[Measurement]] = collections.defaultdict(list)
    shapes: dict[str, set[Shape]] = collections.defaultdict(set)
    for each in measurements:
        groups[each.run, each.shape, each.name, each.pass_name].append(each)
        shapes[each.name].add(each.shape)
        latents[each.run] += [each] * (each.family == "latent")
    rows = []
    for (run, shape, name, _), members in groups.items():
        lead = next((each for each in members if is_named(each, subject)), None) or _fastest(members) or members[0]
        others = [each for each in members if each is not lead]
        # The benchmark knows which of its contenders are only stand-ins or baselines.
        peer = _fastest(each for each in others if each.fastest_peer is not False or not is_named(lead, OURS))
        if lead.family == "latent" and is_named(lead, OURS) and not others:
            peer = _latent_peer(lead, latents[run])
        reused = len(shapes[name]) > 1 and lead.family == "attention"
        rows.append(Row(f"{name} ({shape})" if reused else name, lead, peer, members))
    return rows


def crossings(rows: Sequence[Row], subject: str) -> Iterator[Crossing]:
    """Between files, and between the runs of one file where one of them has nothing to compare within itself."""
    by_shape: dict[tuple[Shape, str], list[Row]] = collections.defaultdict(list)
    for row in rows:
        by_shape[row.lead.shape, row.lead.pass_name].append(row)
    for alike in by_shape.values():
        first = min(alike, key=lambda row: (not is_named(row.lead, subject), not row.lead.ms))
        for row in alike:
            wanted = row.lead.file != first.lead.file or len(row.members) == 1 or len(first.members) == 1
            if row.lead.run != first.lead.run and wanted:
                yield Crossing(first, _fastest(row.members) or row.lead)
