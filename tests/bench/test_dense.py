import contextlib
import dataclasses
import functools
import io
import json
import os
import warnings

import pytest
import torch
from rich.console import Console
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.torch_version import TorchVersion

import headway
from headway.bench import packages
from headway.bench.dense import compiled, runner
from headway.bench.dense.contenders import HEADWAY, PEERS, Contender, Setup
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.measure import Entry
from headway.bench.dense.row import Row
from headway.bench.dense.workloads import BOTH, FORWARD, PASSES, Workload, all_workloads
from headway.bench.records import RecordWriter, Result
from headway.bench.run import Run
from headway.bench.timing import Timing
from headway.testing.failure import Failure
from headway.testing.workers import Worker

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
PEER = {peer.name: peer for peer in PEERS}
MASKS = ["none", "causal", "lengths"]


def tiny(mask="none", **changes):
    return dataclasses.replace(Workload("tiny", f"tiny_{mask}", 3, 4, 2, 24, 24, 16, "fp32", mask), **changes)


def on_cpu(name, set_up):
    return Contender(name, set_up, devices=("cpu",))


def measured(workload, contenders, device=CPU, home=None, passes=PASSES):
    entries = [Entry(contender, pass_name) for contender in contenders for pass_name in passes]
    return {(r.impl, r.pass_name): r for r in runner.measure_entries(workload, entries, device, home)}


def zeros(inputs):
    return Setup(lambda q, k, v: q * 0 + (k.sum() + v.sum()) * 0, inputs.bhsd)


def unmasked(inputs):
    return (
        PEER["sdpa"]
        .set_up(Inputs(dataclasses.replace(inputs.workload, mask="none"), CPU))
        ._replace(operands=inputs.bhsd)
    )


def wrong_gradient(inputs):
    setup = PEER["sdpa"].set_up(inputs)
    return setup._replace(attend=lambda q, k, v: setup.attend(q, 2 * k - k.detach(), v))


def refuses(inputs):
    warnings.warn("the head size is odd", stacklevel=1)
    raise torch.OutOfMemoryError("no room")


def crashes(inputs):
    os._exit(1)


def test_work_counts_only_what_is_seen():
    full, causal, padded = (tiny(mask) for mask in MASKS)
    assert full.flops(FORWARD) == 4 * 3 * 4 * 24 * 24 * 16
    assert full.flops(BOTH) == 3.5 * full.flops(FORWARD)
    assert causal.flops(FORWARD) == 4 * 3 * 4 * int(torch.ones(24, 24).tril().sum()) * 16
    assert padded.flops(FORWARD) == 4 * 4 * 24 * sum(padded.lengths) * 16
    q, k, v, dout, _ = Inputs(padded, CPU).packed
    assert padded.bytes(FORWARD) == q.nbytes + k.nbytes + v.nbytes + dout.nbytes


def test_lengths_follow_the_seed_and_fill_their_range():
    lengths = tiny("lengths", batch=500).lengths
    assert set(lengths) == set(range(12, 25))
    assert lengths == tiny("lengths", batch=500).lengths != tiny("lengths", batch=500, seed=1).lengths


def test_small_rows_keep_their_kind_and_not_their_name():
    for workload in all_workloads().values():
        small = workload.small()
        assert small.name not in all_workloads()
        assert (small.mask, small.heads > small.kv_heads) == (workload.mask, workload.heads > workload.kv_heads)
        assert small.flops(BOTH) < 2e9


@pytest.mark.parametrize("changes", [{"dtype": "int8"}, {"mask": "window"}, {"mask": "causal", "q_len": 5}])
def test_a_bad_workload_is_refused(changes):
    with pytest.raises(ValueError, match=list(changes)[-1]):
        tiny(**changes)


@pytest.mark.parametrize("seed", range(4))
def test_every_layout_gives_the_same_sample(seed):
    inputs = Inputs(tiny("lengths", q_len=7, seed=seed), CPU)
    samples = [
        inputs.sample({"q": operands.q, "k": operands.k, "v": operands.v, "dout": operands.dout}, operands.lengths)
        for operands in (inputs.bhsd, inputs.bshd, inputs.packed)
    ]
    torch.testing.assert_close(samples[1:], [samples[0]] * 2, rtol=0, atol=0)
    assert inputs.bshd.q.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("mask", MASKS)
def test_right_answers_are_timed(mask, monkeypatch):
    # The interpreter would take seconds over all the repeats, and its kernels have tests of their own.
    monkeypatch.setattr(headway, "attention", functools.partial(headway.attention, backend="reference"))
    results = measured(tiny(mask), [HEADWAY, PEER["sdpa"]])
    for (_, pass_name), result in results.items():
        assert result.failure is None
        assert len(result.timing.times) >= 5
        assert list(result.verdicts) == (["out"] if pass_name == FORWARD else ["out", "dq", "dk", "dv"])


@pytest.mark.parametrize(("set_up", "mask"), [(zeros, "none"), (unmasked, "causal"), (unmasked, "lengths")])
def test_wrong_answers_are_not_timed(set_up, mask):
    for result in measured(tiny(mask, kv_len=24 if mask == "causal" else 200), [on_cpu("wrong", set_up)]).values():
        assert (result.failure.kind, result.timing) == ("Inaccurate", None)


@pytest.mark.parametrize("dtype", ["e4m3", "e5m2"])
def test_zeros_do_not_pass_for_an_fp8_row_with_many_keys(dtype):
    inputs = Inputs(tiny(dtype=dtype, kv_len=8192), CPU)
    standard = inputs.standards(inputs.workload.lengths)["out"]
    assert standard.judge(standard.truth * 1.03).ok and not standard.judge(standard.truth * 0).ok


def test_a_wrong_gradient_fails_only_its_pass():
    results = measured(tiny(), [on_cpu("peer", wrong_gradient)])
    assert results["peer", FORWARD].timing
    assert results["peer", BOTH].failure.reason.startswith("dk is off by")


def test_a_refusal_is_contained_and_keeps_its_reasons():
    results = measured(tiny(), [on_cpu("peer", refuses), PEER["sdpa"]])
    assert results["peer", BOTH].failure == Failure("OutOfMemoryError", "no room the head size is odd")
    assert results["sdpa", BOTH].timing


def test_a_crash_is_contained():
    with contextlib.closing(Worker()) as home:
        results = measured(tiny(), [PEER["sdpa"], on_cpu("peer", crashes)], home=home, passes=[FORWARD])
    assert results["peer", FORWARD].failure.kind == "BrokenProcessPool"
    assert results["sdpa", FORWARD].timing


def crashes_when_causal(inputs):
    return crashes(inputs) if inputs.workload.mask == "causal" else PEER["sdpa"].set_up(inputs)


def test_a_peer_that_crashes_while_the_workers_compile_fails_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("headway.bench.crew.workers_for", lambda device, bytes: 1)
    monkeypatch.setattr(runner, "HEADWAY", on_cpu("headway", PEER["sdpa"].set_up))
    monkeypatch.setattr(runner, "PEERS", [on_cpu("peer", crashes_when_causal)._replace(compiles=True)])
    run = Run(CPU, RecordWriter(tmp_path / "out.jsonl", CPU), peers=["peer"])
    runner.run_on_gpu([tiny(mask, backward=False) for mask in ("none", "causal")], run)
    records = [json.loads(line) for line in run.records.path.read_text().splitlines()]
    assert [record["err"] and record["err"]["type"] for record in records] == [None, None, None, "BrokenProcessPool"]
    assert not run.failed


def test_a_stand_in_is_judged_on_its_own_problem():
    def at_mean_length(inputs):
        return unmasked(inputs)._replace(operands=inputs.at_mean_length)

    results = measured(tiny("lengths", kv_len=200), [on_cpu("mean", at_mean_length)])
    assert [result.failure for result in results.values()] == [None, None]


@pytest.mark.parametrize(("cudnn_ms", "fastest", "ratio"), [(3.0, "cudnn", 1.5), (None, "cudnn-mean", 0.5)])
def test_a_stand_in_counts_only_in_its_peers_absence(cudnn_ms, fastest, ratio):
    times = {"headway": 2.0, "cudnn": cudnn_ms, "cudnn-mean": 1.0, "flash2": 4.0}
    row = Row(tiny(), FORWARD, {impl: Result(impl, FORWARD, ms and Timing((ms,))) for impl, ms in times.items()})
    assert (row.fastest_peer, row.ratio(row.fastest_peer)) == (fastest, ratio)


@pytest.mark.parametrize(
    ("name", "peers", "expected"),
    [
        ("self_d64_t512", None, "cudnn flash2 efficient flex flex-flash flash3 flash4"),
        ("flux_4224", None, "cudnn flash2 efficient flex flex-flash sdpa-autotune flash3 flash4"),
        ("selfm_d64_t512", None, "cudnn cudnn-mean flash2 flex flex-flash flash3 flash4"),
        ("selfm_d64_t512", ["cudnn"], "cudnn cudnn-mean"),
        ("self_d64_t512", ["cudnn", "flash2"], "cudnn flash2"),
    ],
)
def test_each_row_gets_its_fair_peers(name, peers, expected):
    run = Run(GPU, RecordWriter(None, CPU), peers)
    assert [c.name for c in runner.contenders_for(all_workloads()[name], run)] == ["headway", *expected.split()]


def test_everything_that_compiles_is_warmed_and_the_slowest_first(monkeypatch):
    monkeypatch.setattr(packages, "import_failure", lambda module: None)
    rows = [all_workloads()[name] for name in ("flux_4224", "flux_4608")]
    tasks = runner.compile_tasks(rows, Run(GPU, RecordWriter(None, CPU)))
    tuned, by_kind = ["flex", "flex-flash", "sdpa-autotune"], ["headway", "flash3", "flash4"]
    assert [entry.contender.name for _, entry in tasks] == tuned * 4 + by_kind * 4
    assert [workload.name for workload, _ in tasks[12:]] == ["flux_4608"] * 6 + ["flux_4224"] * 6


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("mask", "q_len", "kv_len"), [("causal", 512, 512), ("lengths", 256, 640)])
def test_the_block_mask_is_pytorchs_own(mask, q_len, kv_len):
    inputs = Inputs(tiny(mask, q_len=q_len, kv_len=kv_len), CPU)
    ours = compiled.block_mask(inputs)
    theirs = create_block_mask(ours.mask_mod, ours.shape[0], None, q_len, kv_len, device="cpu")
    for kind in ("kv", "full_kv", "q", "full_q"):
        counts = getattr(ours, f"{kind}_num_blocks")
        assert torch.equal(counts, getattr(theirs, f"{kind}_num_blocks"))
        indices = [getattr(blocks, f"{kind}_indices") for blocks in (ours, theirs)]
        live = torch.arange(indices[0].shape[-1]) < counts[..., None]
        assert torch.equal(indices[0][live], indices[1][live])
    q, k, v, _, lengths = inputs.bhsd
    out = inputs.sample({"out": flex_attention(q, k, v, block_mask=ours, enable_gqa=True)}, lengths)["out"]
    assert inputs.standards(lengths)["out"].judge(out).ok


def test_a_failing_row_does_not_end_the_run(tmp_path, monkeypatch):
    def fails_when_causal(inputs):
        return (zeros if inputs.workload.mask == "causal" else PEER["sdpa"].set_up)(inputs)

    monkeypatch.setattr(runner, "HEADWAY", on_cpu("headway", fails_when_causal))
    console = Console(file=io.StringIO(), width=40, markup=False)
    run = Run(CPU, RecordWriter(tmp_path / "out.jsonl", CPU), console=console)
    runner.run_workloads([tiny("causal"), tiny("none")], run)

    assert set(run.failed) == {"tiny_causal"}
    records = [json.loads(line) for line in run.records.path.read_text().splitlines()]
    assert [record["ok"] for record in records if record["impl"] == "headway"] == [False, False, True, True]
    text = console.file.getvalue()
    assert "1 of 2 rows" in text
    assert "headway (tiny_causal fwd): out is off by" in text
    assert "…" not in text  # no figure is cut to fit the terminal


@pytest.mark.gpu
@pytest.mark.parametrize("mask", MASKS)
def test_pytorchs_kernels_run_beside_ours(mask):
    workload = tiny(mask, q_len=256, kv_len=256, head_dim=64, dtype="bf16")
    peers = ["cudnn-mean" if mask == "lengths" else "cudnn", "flash2"]
    for result in measured(workload, [HEADWAY, *(PEER[name] for name in peers)], GPU).values():
        assert result.failure is None
        assert result.timing.note is None
        assert result.peak_bytes >= 3 * 4 * 256 * 64 * 2


def test_a_packed_backward_that_writes_out_of_bounds_is_never_called(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0"))
    with pytest.raises(RuntimeError, match="writes out of bounds"):
        PEER["cudnn"].set_up(Inputs(tiny("lengths"), CPU)).run(BOTH)
