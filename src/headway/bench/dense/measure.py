"""Check and time the contenders on one row."""

import functools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from headway.bench.dense import dropout
from headway.bench.dense.contenders import Contender
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.workloads import Workload
from headway.bench.memory import peak_bytes
from headway.bench.records import Result
from headway.bench.rows import race
from headway.bench.run import OURS
from headway.bench.timing import Call, synchronize, time_calls, time_hot
from headway.testing.failure import Failure


class Entry(NamedTuple):
    contender: Contender
    pass_name: str


def rehearse(workload: Workload, entry: Entry, device: torch.device) -> None:
    """Make the very call that is measured, so that every cache's keys agree."""
    with warnings.catch_warnings(action="ignore"):
        entry.contender.set_up(Inputs(workload, device)).run(entry.pass_name)
    synchronize(device)


def measure_row(workload: Workload, device: torch.device, entries: Sequence[Entry], trail: Path) -> list[Result]:
    """A result for each entry. While one first runs, the file `trail` holds its index."""
    inputs = Inputs(workload, device)
    inputs.standards(workload.lengths)
    results = [Result(contender.name, pass_name) for contender, pass_name in entries]
    rivals = [i for i, (peer, _) in enumerate(entries) if not peer.name.startswith(OURS) and not peer.stands_in_for]
    time = functools.partial(time_hot if workload.hot else functools.partial(time_calls, rivals=rivals), device=device)
    # A pass at a time, so that only its graphs hold memory.
    for pass_name in workload.passes:
        own = {i: result for i, result in enumerate(results) if result.pass_name == pass_name}
        race(own, lambda i, result: _check(entries[i], inputs, result), time, (trail, device))
    return results


def _check(entry: Entry, inputs: Inputs, result: Result) -> Call:
    """Fill in all of `result` but its timing."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            setup = entry.contender.set_up(inputs)
            call = functools.partial(setup.run, entry.pass_name)
            inputs = setup.inputs or inputs
            kept, peer = None, not entry.contender.name.startswith(OURS)
            if inputs.terms.dropout:
                kept = dropout.recover_mask(setup, entry.pass_name, inputs, rounds_rate=peer)
            standards = inputs.standards(setup.operands.lengths, kept)
            synchronize(inputs.device)
            with result.first_call(inputs.device):
                tensors = call() if kept is None else dropout.seeded(call, inputs.device)
            result.note = setup.note

            samples = inputs.sample(tensors, setup.operands.lengths)
            result.judged({name: standards[name].judge(x) for name, x in samples.items()})
            error = samples["out"].double() - standards["out"].truth
            result.mean_errors = float(error.abs().mean()), float(error.square().mean())
            if inputs.terms.deterministic and not result.failure:
                result.failure = _unrepeatable(call, tensors)
            if result.failure:
                return call
            del tensors, samples
            result.peak_bytes = peak_bytes(call, inputs.device)
        except Exception as exception:
            for reason in _reasons(caught or []):
                exception.add_note(reason)
            raise
    if entry.contender.name == OURS and caught:  # such as a fall to the reference back end
        result.note = " ".join(_reasons(caught)) or None
    return call


def _unrepeatable(call: Callable[[], dict[str, torch.Tensor]], first: dict[str, torch.Tensor]) -> Failure | None:
    changed = {name for _ in range(3) for name, x in call().items() if not torch.equal(x, first[name])}
    return Failure("Inaccurate", f"{', '.join(sorted(changed))} changed between two calls") if changed else None


def _reasons(caught: list[warnings.WarningMessage]) -> list[str]:
    """SDPA gives its reasons for refusing as warnings, among others about the back ends that we turned off."""
    texts = (
        str(w.message).split(" (Triggered internally")[0]
        for w in caught
        if issubclass(w.category, UserWarning | RuntimeWarning)
    )
    return [text for text in dict.fromkeys(texts) if "not used because" not in text and "runtime disabled" not in text]
