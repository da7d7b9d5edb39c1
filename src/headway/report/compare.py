"""Who is compared with whom. A `Row` never leaves its run, and whatever does says so."""

import fnmatch
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from headway.bench.run import OURS
from headway.report.measurements import Measurement, Run
from headway.testing.tables import grouped, over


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
    return over(peer.ms, lead.ms) if peer and not (lead.stands_aside or peer.stands_aside) else None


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


def _rivals(members: Sequence[Measurement]) -> list[Measurement]:
    """Without those that the benchmark times only for reference: our baselines and plans, plain residuals, and cuDNN
    at the mean length where cuDNN itself has a time."""
    references = {"plain"} if members[0].family == "depth" else set()
    references |= {"cudnn-mean" for each in members if is_named(each, "cudnn") and each.ms}

    def for_reference(impl: str) -> bool:
        return impl in references or (impl.startswith(OURS) and impl != OURS)

    return [each for each in members if each.fastest_peer is not False or not for_reference(each.impl.casefold())]


def _fastest(measurements: Iterable[Measurement]) -> Measurement | None:
    return min(
        (each for each in measurements if each.ms and not each.stands_aside), key=lambda x: x.ms or 0, default=None
    )


def _latent_parts(each: Measurement) -> list[str]:
    """Its row, layout and format. A format may hold a comma, as "fp8, q too" does."""
    return each.name.split(", ", 2)


def _latent_peer(lead: Measurement, on_row: Sequence[Measurement]) -> Measurement | None:
    """As in the benchmark: bf16 faces the peers' bf16, a quantised cache any format, and a packed cache any pages."""
    _, layout, format = _latent_parts(lead)
    peers = [each for each in on_row if not is_named(each, lead.impl) and layout in (_latent_parts(each)[1], "packed")]
    best = _fastest(each for each in peers if format != "bf16" or _latent_parts(each)[2] == "bf16")
    return (
        best
        if best is None or best.name == lead.name
        else best._replace(impl=f"{best.impl} ({best.name.partition(', ')[2]})")
    )


def _latent_row(each: Measurement) -> tuple[Run, str, str]:
    return each.run, _latent_parts(each)[0], each.pass_name


def rows_of(measurements: Sequence[Measurement], subject: str, whole: Sequence[Measurement] = ()) -> list[Row]:
    """If these were chosen from a `whole`, a latent row still faces the peers on its other caches there."""
    groups = grouped(measurements, lambda each: (each.run, each.shape, each.name, each.pass_name))
    latents = grouped((each for each in whole or measurements if each.family == "latent"), _latent_row)
    shapes = {name: {each.shape for each in own} for name, own in grouped(measurements, lambda x: x.name).items()}
    rows = []
    for (_, shape, name, _), members in groups.items():
        rivals = _rivals(members)
        lead = next((each for each in members if is_named(each, subject)), None) or _fastest(rivals) or members[0]
        others = [each for each in rivals if each is not lead]
        # The benchmark knows which of its contenders are only stand-ins or baselines.
        peer = _fastest(each for each in others if each.fastest_peer is not False or not is_named(lead, OURS))
        if lead.family == "latent" and is_named(lead, OURS):
            peer = _latent_peer(lead, latents[_latent_row(lead)])
        reused = len(shapes[name]) > 1 and lead.family == "attention"
        rows.append(Row(f"{name} ({shape})" if reused else name, lead, peer, members))
    return rows


def crossings(rows: Sequence[Row], subject: str) -> Iterator[Crossing]:
    """Between files, and between the runs of one file where one of them has nothing to compare within itself."""
    for alike in grouped(rows, lambda row: (row.lead.shape, row.lead.pass_name)).values():
        first = min(alike, key=lambda row: (not is_named(row.lead, subject), not row.lead.ms))
        for row in alike:
            wanted = row.lead.file != first.lead.file or len(row.members) == 1 or len(first.members) == 1
            if row.lead.run != first.lead.run and wanted:
                yield Crossing(first, _fastest(_rivals(row.members)) or row.lead)
