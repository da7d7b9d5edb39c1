"""The time to prepare a mask of documents, beside FlexAttention's `create_block_mask`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import headway
from headway.bench.accuracy import attention_standards
from headway.bench.dense import compiled
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.row import Row
from headway.bench.dense.variants import Documents
from headway.bench.failure import Failure
from headway.bench.memory import peak_bytes
from headway.bench.records import Result
from headway.bench.run import OURS, Run
from headway.bench.tables import figure, new_table
from headway.bench.timing import host_times, synchronize

# One head, since only the check attends.
WORKLOAD = Documents("variants", "prepare_documents_t32768", 4, 1, 1, 32768, 32768, 64, "bf16", "causal")
PASS, FLEX = "prepare", "flex"

# A function that prepares a mask, and one that attends under it.
Contender = tuple[Callable[[], Any], Callable[[Any], Any]]


def _ours(inputs: Inputs) -> Contender:
    assert inputs.terms.prepare is not None
    return inputs.terms.prepare, lambda mask: headway.attention(*inputs.bhsd[:3], mask=mask, causal=True, layout="bhsd")


def _flex(inputs: Inputs) -> Contender:
    """On the CPU nothing is compiled, which would take far longer than the rest of the suite."""
    w, on_gpu = inputs.workload, inputs.device.type == "cuda"
    create = compiled.block_mask_maker() if on_gpu else create_block_mask
    attend: Any = compiled.flex() if on_gpu else flex_attention
    prepare = functools.partial(create, inputs.seen, w.batch, None, w.q_len, w.kv_len, device=inputs.device)
    return prepare, lambda mask: attend(*inputs.bhsd[:3], block_mask=mask)


def measure(inputs: Inputs, contenders: dict[str, Callable[[Inputs], Contender]]) -> Row:
    """A mask is checked by attending under it. A time runs from the call until the device is done."""
    w, device, (q, k, v) = inputs.workload, inputs.device, inputs.bhsd[:3]
    rows = torch.arange(0, w.q_len, w.q_len // 512 | 1, device=device)
    entries = torch.arange(w.batch, device=device)[:, None, None, None]

    def seen(i: Tensor, j: Tensor) -> Tensor:
        return inputs.seen(entries, entries * 0, rows[i], j)

    def to_the_end(prepare: Callable[[], Any]) -> None:
        prepare()
        synchronize(device)

    standard = attention_standards(q[:, :, rows], k, v, seen)["out"]
    results, calls = {impl: Result(impl, PASS, tags={"clock": "wall"}) for impl in contenders}, {}
    for impl, result in results.items():
        try:
            prepare, attend = contenders[impl](inputs)
            result.judged({"out": standard.judge(attend(prepare())[:, :, rows])})
            result.peak_bytes = peak_bytes(prepare, device)
        except Exception as error:
            result.failure = Failure.of(error)
        if not result.failure:
            calls[impl] = functools.partial(to_the_end, prepare)
    for impl, outcome in host_times(calls, device, burst=1).items():
        results[impl].timed(outcome)
    return Row(w, PASS, results)


def run_row(run: Run) -> None:
    workload = dataclasses.replace(WORKLOAD if run.device.type == "cuda" else WORKLOAD.small(), seed=run.seed)
    run.progress(f"Preparing masks: {workload.name}")
    row = measure(Inputs(workload, run.device), {OURS: _ours} | ({FLEX: _flex} if run.wants(FLEX) else {}))
    table = new_table("Wall time to prepare a mask", ["row", "ms", "create_block_mask ms", "ratio"])
    times = figure(row.ms(OURS), ".3f"), figure(row.ms(FLEX), ".3f")
    table.add_row(workload.name, *times, figure(row.ratio(FLEX), ".2f", "x"))
    run.show(table)
    for impl, result in row.results.items():
        run.records.write(workload.record(run.device), result, fastest_peer=impl == row.fastest_peer)
        if result.failure:
            run.say(f"{impl} ({workload.name}): {result.failure}")
    if row.results[OURS].failure:
        run.failed.append(workload.name)
