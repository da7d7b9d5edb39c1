"""The time to prepare a mask of documents, beside FlexAttention's `create_block_mask`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import headway
from headway.bench.dense import inductor
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.row import Row
from headway.bench.dense.variants import Documents
from headway.bench.memory import peak_bytes
from headway.bench.records import Result
from headway.bench.rows import race, run_workloads, show_remarks
from headway.bench.run import OURS, Run
from headway.bench.timing import Call, host_times, synchronize
from headway.testing.accuracy import attention_standards
from headway.testing.tables import factor, figure, new_table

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
    create = inductor.compiled(create_block_mask) if on_gpu else create_block_mask
    attend: Any = inductor.compiled(flex_attention) if on_gpu else flex_attention
    prepare = functools.partial(create, inputs.seen, w.batch, None, w.q_len, w.kv_len, device=inputs.device)
    return prepare, lambda mask: attend(*inputs.bhsd[:3], block_mask=mask)


def measure(inputs: Inputs, contenders: Mapping[str, Callable[[Inputs], Contender]]) -> Row:
    """A mask is checked by attending under it. A time runs from the call until the device is done."""
    w, device, (q, k, v) = inputs.workload, inputs.device, inputs.bhsd[:3]
    rows = torch.arange(0, w.q_len, w.q_len // 512 | 1, device=device)
    entries = torch.arange(w.batch, device=device)[:, None, None, None]

    def seen(i: Tensor, j: Tensor) -> Tensor:
        return inputs.seen(entries, entries * 0, rows[i], j)

    def to_the_end(prepare: Callable[[], Any]) -> None:
        prepare()
        synchronize(device)

    def check(impl: str, result: Result) -> Call:
        prepare, attend = contenders[impl](inputs)
        result.judged({"out": standard.judge(attend(prepare())[:, :, rows])})
        result.peak_bytes = peak_bytes(prepare, device)
        return functools.partial(to_the_end, prepare)

    standard = attention_standards(q[:, :, rows], k, v, seen)["out"]
    results = {impl: Result(impl, PASS, tags={"clock": "wall"}) for impl in contenders}
    race(results, check, lambda calls: host_times(calls, device, burst=1))
    return Row(w, PASS, results, w.record(device))


def run_row(run: Run) -> None:
    workload = dataclasses.replace(run.sized(WORKLOAD), seed=run.seed)
    contenders = {OURS: _ours} | ({FLEX: _flex} if run.wants(FLEX) else {})
    run.progress(f"Preparing masks: {workload.name}")
    run_workloads([workload], lambda w: [measure(Inputs(w, run.device), contenders)], _show, run)


def _show(rows: Sequence[Row], run: Run) -> None:
    table = new_table("Wall time to prepare a mask", ["row", "ms", "create_block_mask ms", "ratio"])
    for row in rows:
        table.add_row(row.workload.name, figure(row.ms(), ".3f"), figure(row.ms(FLEX), ".3f"), factor(row.speedup))
    run.show(table)
    show_remarks(rows, run)
