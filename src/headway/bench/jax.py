"""`headway bench --framework jax`: the dense rows under `jax.jit`, beside `jax.nn.dot_product_attention`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

import headway
from headway.bench.dense.calls import eager_call
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.own import for_the_cpu
from headway.bench.dense.report import TITLES
from headway.bench.dense.workloads import FORWARD, PASSES, Workload, all_workloads
from headway.bench.packages import Unavailable
from headway.bench.records import Result
from headway.bench.rows import Row, race, run_workloads, show_remarks
from headway.bench.run import OURS, Run
from headway.bench.timing import Call, Timing, median, synchronize, time_calls
from headway.integrations.jax import dot_product_attention
from headway.testing.failure import Failure
from headway.testing.tables import factor, figure, geometric_mean, new_table, over

# isort: split
import jax  # only now, so that the error for a missing JAX is the one that names the extra

PEERS = ("cudnn", "xla")
DEFAULT_ROWS = (
    "self_d32_t8192",
    "self_d64_t2048",
    "self_d128_t8192",
    "selfm_d64_t8192",
    "flux_4608",
    "causal_gqa_d128_t4096",
)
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


@dataclasses.dataclass
class _JaxRow(Row[Workload]):
    """`torch_ms` is headway's time in PyTorch."""

    torch_ms: float | None = None

    def records(self) -> Iterator[tuple[Result, Mapping[str, Any]]]:
        for result, fields in super().records():
            yield result, {**fields, "torch_ms": self.torch_ms} if result.impl == OURS else fields


def run_rows(names: Sequence[str], run: Run) -> None:
    _run([run.sized(all_workloads()[name]) for name in names], run)


def run_own(workloads: Sequence[Workload], run: Run) -> None:
    _run([workload if run.device.type == "cuda" else for_the_cpu(workload) for workload in workloads], run)


def _run(workloads: Sequence[Workload], run: Run) -> None:
    run.records.env["jax"] = jax.__version__
    run.say(f"Under JAX {jax.__version__}" + ", whose own operations use every core" * (run.device.type != "cuda"))

    def measure(workload: Workload) -> list[_JaxRow]:
        inputs = Inputs(dataclasses.replace(workload, seed=run.seed, layout="bshd"), run.device)
        # JAX would round float32 products to TF32, and so fail the accuracy rule.
        with jax.default_matmul_precision("highest" if workload.dtype == "fp32" else None):
            return [_measure(inputs, pass_name, run) for pass_name in PASSES]

    run_workloads(workloads, measure, _show, run)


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
    options: dict[str, Any] = {
        "causal": w.mask == "causal",
        "kv_lengths": inputs.kv_lengths if w.mask == "lengths" else None,
        "scale": w.scale,
        "backend": None if inputs.device.type == "cuda" else "reference",
    }
    return eager_call(functools.partial(headway.attention, **options), qkv, dout, pass_name)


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


def _measure(inputs: Inputs, pass_name: str, run: Run) -> _JaxRow:
    def check(impl: str, result: Result) -> Call:
        if impl == "cudnn" and run.device.type != "cuda":
            raise Unavailable("needs a GPU")
        call = _jitted(impl, inputs, pass_name)
        with result.first_call(run.device):
            arrays = jax.block_until_ready(call())
        result.judged(inputs.judge({name: from_dlpack(x).transpose(1, 2) for name, x in arrays.items()}))
        return call

    w = inputs.workload
    inputs.standards(w.lengths)
    torch.cuda.empty_cache()
    results = {impl: Result(impl, pass_name) for impl in (OURS, *filter(run.wants, PEERS))}
    timings = race(results, check, lambda calls: _time({_IN_PYTORCH: _eager(inputs, pass_name), **calls}, run.device))
    setting = w.record(run.device) | {"framework": "jax"}
    return _JaxRow(w, pass_name, results, setting, w.work(pass_name), median(timings[_IN_PYTORCH]))


def _show(rows: Sequence[_JaxRow], run: Run) -> None:
    peers = list(filter(run.wants, PEERS))
    columns = ("row", "ms", "TFLOP/s", *(f"{peer} ms" for peer in peers), "ratio", "in PyTorch, ms", "JAX / PyTorch")
    for pass_name, title in TITLES.items():
        table, members = new_table(title, columns), [row for row in rows if row.pass_name == pass_name]
        for row in members:
            table.add_row(
                row.workload.name,
                figure(row.ms(), ".4f"),
                figure(over(row.work["flops"] / 1e9, row.ms()), ".0f" if run.device.type == "cuda" else ".3f"),
                *(figure(row.ms(peer), ".4f") for peer in peers),
                factor(row.speedup),
                figure(row.torch_ms, ".4f"),
                factor(over(row.ms(), row.torch_ms)),
            )
        mean = geometric_mean(row.speedup for row in members)
        table.add_row("geometric mean", *[""] * (2 + len(peers)), factor(mean), style="bold")
        run.show(table)
    run.say(LEGEND)
    show_remarks(rows, run)
