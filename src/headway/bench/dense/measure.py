"""Check and time the contenders on one row."""

import functools
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from headway.bench.dense import dropout
from headway.bench.dense.contenders import Contender
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.workloads import Workload
from headway.bench.failure import Failure
from headway.bench.memory import peak_bytes
from headway.bench.records import Result
from headway.bench.run import OURS
from headway.bench.timing import synchronize, time_calls


class Entry(NamedTuple):
    contender: Contender
    pass_name: str

    def failed(self, failure: Failure) -> Result:
        return Result(self.contender.name, self.pass_name, failure=failure)


def compile_entry(workload: Workload, entry: Entry, device: torch.device) -> None:
    """A task for the warm-up. It makes the very call that is measured, so the caches' keys agree."""
    with warnings.catch_warnings(action="ignore"):
        entry.contender.set_up(Inputs(workload, device)).run(entry.pass_name)
    synchronize(device)


def measure_row(workload: Workload, entries: Sequence[Entry], device: torch.device, trail: Path) -> list[Result]:
    """A result for each entry. An entry's exception is its own failure, unless it leaves the device unusable.

    While an entry first runs, the file `trail` holds its index, so that a crash can be laid at its door.
    """
    inputs = Inputs(workload, device)
    inputs.standards(workload.lengths)
    results = [Result(contender.name, pass_name) for contender, pass_name in entries]
    # A pass at a time, so that only its graphs hold memory.
    for pass_name in workload.passes:
        calls = {}
        for i, entry in enumerate(entries):
            if entry.pass_name == pass_name:
                trail.write_text(str(i))
                if call := _check(entry, inputs, results[i]):
                    calls[i] = call
                synchronize(device)
        trail.write_text("")
        torch.cuda.empty_cache()  # a capture cannot reclaim cached blocks
        for i, outcome in time_calls(calls, device).items():
            results[i].timed(outcome)
    return results


def _check(entry: Entry, inputs: Inputs, result: Result) -> Callable[[], object] | None:
    """Fill in all of `result` but its timing. Returns the call to time, if its answer is right."""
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
            start = time.perf_counter()
            tensors = call() if kept is None else dropout.seeded(call, inputs.device)
            synchronize(inputs.device)
            result.first_call_ms, result.note = (time.perf_counter() - start) * 1e3, setup.note

            samples = inputs.sample(tensors, setup.operands.lengths)
            result.judged({name: standards[name].judge(x) for name, x in samples.items()})
            error = samples["out"].double() - standards["out"].truth
            result.mean_errors = float(error.abs().mean()), float(error.square().mean())
            if inputs.terms.deterministic and not result.failure:
                result.failure = _unrepeatable(call, tensors)
            if result.failure:
                return None
            del tensors, samples
            result.peak_bytes = peak_bytes(call, inputs.device)
        except Exception as exception:
            for reason in _reasons(caught or []):
                exception.add_note(reason)
            result.failure = Failure.of(exception)
            return None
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
