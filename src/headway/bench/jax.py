"""`headway bench --framework jax`: the dense rows under `jax.jit`, beside `jax.nn.dot_product_attention`."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

import headway
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.own import for_the_cpu
from headway.bench.dense.report import TITLES, summary
from headway.bench.dense.row import Row
from headway.bench.dense.workloads import FORWARD, PASSES, Workload, all_workloads
from headway.bench.failure import Failure
from headway.bench.records import Result
from headway.bench.run import OURS, Run
from headway.bench.tables import figure, geometric_mean, new_table
from headway.bench.timing import Call, Timing, synchronize, time_calls
from headway.integrations.jax import dot_product_attention

# isort: split
import jax  # only now, so that the error for a missing JAX is the one that names the extra

PEERS = ("cudnn", "xla")
LEGEND = (
    "Wall time for each of several calls in a row, so dispatch counts where it outlasts the kernels. ratio: the "
    "fastest peer's time over headway's. in PyTorch: headway on the same inputs, called eagerly and timed alike."
)
_IN_PYTORCH = "in PyTorch"
_GPU_BURST = 10


def check_devices() -> None:
    # JAX would take three quarters of the card at once, and the inputs and their true results live in PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if torch.cuda.is_available() and jax.default_backend() != "gpu":
        raise RuntimeError("PyTorch has a GPU, but JAX has none: pip install 'jax[cuda13]'")


def run_rows(names: Sequence[str], run: Run) -> None:
    chosen = [all_workloads()[name] for name in names]
    _run([workload if run.device.type == "cuda" else workload.small() for workload in chosen], run)


def run_own(workloads: Sequence[Workload], run: Run) -> None:
    _run([workload if run.device.type == "cuda" else for_the_cpu(workload) for workload in workloads], run)


def _run(workloads: Sequence[Workload], run: Run) -> None:
    run.records.env["jax"] = jax.__version__
    run.say(f"Under JAX {jax.__version__}" + ", whose own operations use every core" * (run.device.type != "cuda"))
    rows: list[tuple[Row, float | None]] = []
    try:
        for i, workload in enumerate(workloads, 1):
            inputs = Inputs(dataclasses.replace(workload, seed=run.seed, layout="bshd"), run.device)
            # JAX would round float32 products to TF32, and so fail the accuracy rule.
            with jax.default_matmul_precision("highest" if workload.dtype == "fp32" else None):
                passes = [_measure(inputs, pass_name, run) for pass_name in PASSES]
            for row, torch_ms in passes:
                _record(row, torch_ms, run)
            rows += passes
            run.progress(f"[{i}/{len(workloads)}] {workload.name}: {'; '.join(summary(row) for row, _ in passes)}")
    finally:  # an interrupted run still shows what it finished
        if rows:
            _show(rows, run)


def _jitted(impl: str, inputs: Inputs, pass_name: str) -> Callable[[], dict[str, jax.Array]]:
    w = inputs.workload
    if impl == OURS:
        backend = None if inputs.device.type == "cuda" else "reference"
        attend = functools.partial(dot_product_attention, implementation=backend)
    else:
        attend = functools.partial(jax.nn.dot_product_attention, implementation=impl)

    @jax.jit
    def step(q: Any, k: Any, v: Any, dout: Any, lengths: Any = None) -> dict[str, Any]:
        call = functools.partial(attend, scale=w.scale, is_causal=w.mask == "causal", key_value_seq_lengths=lengths)
        if pass_name == FORWARD:
            return {"out": call(q, k, v)}
        out, pull_back = jax.vjp(call, q, k, v)
        return dict(zip(("out", "dq", "dk", "dv"), (out, *pull_back(dout)), strict=True))

    tensors = [x.transpose(1, 2) for x in inputs.bshd[:4]] + [inputs.kv_lengths] * (w.mask == "lengths")
    synchronize(inputs.device)
    return functools.partial(step, *map(jax.dlpack.from_dlpack, tensors))


def _eager(inputs: Inputs, pass_name: str) -> Call:
    w = inputs.workload
    *qkv, dout = (x.transpose(1, 2).detach() for x in inputs.bshd[:4])
    leaves = [x.requires_grad_(pass_name != FORWARD) for x in qkv]
    options: dict[str, Any] = {
        "causal": w.mask == "causal",
        "kv_lengths": inputs.kv_lengths if w.mask == "lengths" else None,
        "scale": w.scale,
        "backend": None if inputs.device.type == "cuda" else "reference",
    }

    def step() -> object:
        out = headway.attention(*leaves, **options)
        return out if pass_name == FORWARD else torch.autograd.grad(out, leaves, dout)

    return step


def _check(inputs: Inputs, result: Result) -> Call | None:
    """Fill in all of `result` but its timing. Returns the call to time, if its answer is right."""
    lengths = inputs.workload.lengths
    try:
        call, start = _jitted(result.impl, inputs, result.pass_name), time.perf_counter()
        arrays = jax.block_until_ready(call())
        result.first_call_ms = (time.perf_counter() - start) * 1e3
        samples = inputs.sample({name: from_dlpack(x).transpose(1, 2) for name, x in arrays.items()}, lengths)
        result.judged({name: inputs.standards(lengths)[name].judge(x) for name, x in samples.items()})
    except Exception as error:
        result.failure = Failure.of(error)
    return None if result.failure else call


def _time(calls: dict[str, Call], device: torch.device) -> dict[str, Timing | Failure]:
    """By the wall clock, since PyTorch's events and graphs do not see XLA's stream."""
    count = _GPU_BURST if device.type == "cuda" else 1

    def burst(call: Call) -> None:
        for _ in range(count - 1):
            call()
        jax.block_until_ready(call())
        synchronize(device)

    timings = time_calls({name: functools.partial(burst, call) for name, call in calls.items()}, torch.device("cpu"))
    return {
        name: x if isinstance(x, Failure) else dataclasses.replace(x, times=tuple(ms / count for ms in x.times))
        for name, x in timings.items()
    }


def _measure(inputs: Inputs, pass_name: str, run: Run) -> tuple[Row, float | None]:
    """The row, and headway's time in PyTorch."""
    inputs.standards(inputs.workload.lengths)
    torch.cuda.empty_cache()
    results = {impl: Result(impl, pass_name) for impl in (OURS, *filter(run.wants, PEERS))}
    calls = {_IN_PYTORCH: _eager(inputs, pass_name)}
    for impl, result in results.items():
        if impl == "cudnn" and run.device.type != "cuda":
            result.failure = Failure("Unavailable", "needs a GPU")
        elif call := _check(inputs, result):
            calls[impl] = call
    timings = _time(calls, run.device)
    eager = timings.pop(_IN_PYTORCH)
    for impl, outcome in timings.items():
        results[impl].timed(outcome)
    return Row(inputs.workload, pass_name, results), eager.ms if isinstance(eager, Timing) else None


def _record(row: Row, torch_ms: float | None, run: Run) -> None:
    w = row.workload
    work = {"flops": w.flops(row.pass_name), "bytes": w.bytes(row.pass_name)}
    for impl, result in row.results.items():
        extra = {"fastest_peer": impl == row.fastest_peer} | ({"torch_ms": torch_ms} if impl == OURS else {})
        run.records.write(w.record(run.device) | {"framework": "jax"}, result, **work, **extra)
    if row.results[OURS].failure:
        run.failed.append(w.name)


def _show(rows: Sequence[tuple[Row, float | None]], run: Run) -> None:
    peers = list(filter(run.wants, PEERS))
    columns = ("row", "ms", "TFLOP/s", *(f"{peer} ms" for peer in peers), "ratio", "in PyTorch, ms", "JAX / PyTorch")
    for pass_name, title in TITLES.items():
        table, members = new_table(title, columns), [pair for pair in rows if pair[0].pass_name == pass_name]
        for row, torch_ms in members:
            ms = row.ms(OURS)
            table.add_row(
                row.workload.name,
                figure(ms, ".4f"),
                figure(ms and row.workload.flops(pass_name) / ms / 1e9, ".0f" if run.device.type == "cuda" else ".3f"),
                *(figure(row.ms(peer), ".4f") for peer in peers),
                figure(row.ratio(row.fastest_peer), ".2f", "x"),
                figure(torch_ms, ".4f"),
                figure(ms and torch_ms and ms / torch_ms, ".2f", "x"),
            )
        mean = geometric_mean(row.ratio(row.fastest_peer) for row, _ in members)
        table.add_row("geometric mean", *[""] * (2 + len(peers)), figure(mean, ".2f", "x"), style="bold")
        run.show(table)
    run.say(LEGEND)
    failures: dict[str, list[str]] = {}
    for row, _ in rows:
        for impl, result in row.results.items():
            if result.failure:
                failures.setdefault(f"{impl}: {result.failure}", []).append(f"{row.workload.name} {row.pass_name}")
    for text, places in failures.items():
        run.say(f"{text} ({'every row' if len(places) == len(rows) else ', '.join(places)})")
