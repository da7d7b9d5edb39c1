import dataclasses
import functools
import io
import json

import pytest
import torch
from rich.console import Console
from torch.nn.attention import SDPBackend

import headway
from headway.bench import dense, registry
from headway.bench.dense import compiled, contenders, preparation, pytorch, runner
from headway.bench.dense.calls import as_packed
from headway.bench.dense.contenders import HEADWAY
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.terms import Terms
from headway.bench.dense.variants import VARIANTS
from headway.bench.dense.workloads import BOTH, FORWARD, all_workloads
from headway.bench.records import RecordWriter
from headway.bench.run import Run
from headway.report.formats import read_results
from tests.bench.test_dense import CPU, GPU, PEER, measured, on_cpu

KINDS = {workload.variant: workload for workload in VARIANTS.values()}
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def tiny(variant, length=None, **changes):
    length = length or (128 if variant == "chosen-blocks" else 64)
    sizes = {"batch": 2, "heads": 2, "kv_heads": 2, "q_len": length, "kv_len": length, "head_dim": 32, "dtype": "fp32"}
    return dataclasses.replace(KINDS[variant], **sizes | changes)


@pytest.fixture(autouse=True)
def quickly(monkeypatch, one_thread):
    """The interpreter would take minutes over all the repeats, and its kernels have tests of their own."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(headway, "attention", functools.partial(headway.attention, backend="reference"))


@pytest.mark.parametrize("variant", KINDS)
def test_each_variant_is_checked_and_timed_and_a_call_without_it_fails(variant):
    def ignoring(inputs):
        setup = HEADWAY.set_up(Inputs(inputs.workload.plain, CPU))
        return setup._replace(attend=lambda *qkv, **learned: setup.attend(*qkv))

    workload = tiny(variant)
    peers = [PEER["sdpa"]] * PEER["sdpa"].counts_on(workload)
    results = measured(workload, [HEADWAY, *contenders.baseline_of(workload), *peers], passes=[BOTH])
    assert [result.failure for result in results.values()] == [None] * len(results)
    assert all(result.timing for result in results.values())
    learned = {"bias": ["dbias"], "sinks": ["dsinks"], "relative-table": ["dtable"]}.get(variant, [])
    assert list(results["headway", BOTH].verdicts) == ["out", "dq", "dk", "dv", *learned]
    if variant not in ("deterministic", "max-score", "tangents"):  # which leave the output as it is
        failure = measured(workload, [on_cpu("plain", ignoring)], passes=[FORWARD])["plain", FORWARD].failure
        assert "out is off by" in failure.reason or "it dropped 0.0000" in failure.reason


@pytest.mark.parametrize("variant", KINDS)
def test_work_counts_only_what_is_seen(variant):
    workload, at = tiny(variant, 128), torch.arange(128)
    seen = Inputs(workload, CPU).seen(torch.arange(2)[:, None, None], 0, at[:, None], at)
    assert workload.pairs == seen.expand(2, -1, -1).sum()


@pytest.mark.parametrize("variant", [variant for variant in KINDS if PEER["flex"].counts_on(KINDS[variant])])
def test_flex_is_given_the_same_problem(variant, monkeypatch):
    monkeypatch.setattr(compiled.inductor, "compiled", lambda function, mode: function)
    inputs = Inputs(tiny(variant), CPU)
    with torch.compiler.set_stance("force_eager"):
        out = inputs.sample(PEER["flex"].set_up(inputs).run(FORWARD), inputs.workload.lengths)["out"]
    assert inputs.standards(inputs.workload.lengths)["out"].judge(out).ok


def test_flex_visits_just_the_chosen_blocks():
    inputs, at = Inputs(tiny("chosen-blocks", 1024), CPU), torch.arange(0, 1024, 64)
    mask = compiled._from_lists(inputs.terms.blocks, inputs)
    assert torch.equal(mask.to_dense()[0, 0].bool(), inputs.seen(0, 0, at[:, None], at)) and mask.sparsity() == 87.5


def test_sdpa_is_given_the_bias_and_packed_peers_the_documents():
    def packed(q, k, v, starts, longest):
        assert longest == starts.diff().max()
        return headway.attention_varlen(q, k, v, starts, starts, causal=True, backend="reference")

    for variant, set_up in {
        "bias": lambda inputs: pytorch.sdpa(SDPBackend.FLASH_ATTENTION, inputs, inputs.bshd),
        "documents": lambda inputs: as_packed(inputs, lambda *qkv: packed(*qkv, *inputs.sequences[1:3])),
    }.items():
        assert measured(tiny(variant), [on_cpu("peer", set_up)], passes=[FORWARD])["peer", FORWARD].failure is None


def test_a_result_that_changes_between_calls_is_not_deterministic():
    def wobbling(inputs):
        setup = PEER["sdpa"].set_up(inputs)
        return setup._replace(attend=lambda q, k, v: setup.attend(q, k, v) + 1e-6 * torch.rand_like(q))

    result = measured(tiny("deterministic"), [on_cpu("peer", wobbling)], passes=[FORWARD])["peer", FORWARD]
    assert result.failure.reason == "out changed between two calls" and not torch.are_deterministic_algorithms_enabled()


def test_a_wrong_mask_is_not_timed_as_prepared():
    inputs = Inputs(dataclasses.replace(preparation.WORKLOAD.small(), q_len=64, kv_len=64), CPU)
    everything = headway.Mask.from_segments(*torch.zeros(2, 1, 64, dtype=torch.int32))
    inputs.terms = Terms(inputs.terms.seen, lambda: everything)
    row = preparation.measure(inputs, {"headway": preparation._ours})
    assert (row.results["headway"].failure.kind, row.ms("headway")) == ("Inaccurate", None)


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ("softcap", "flex flex-flash flash3 flash4"),
        ("dropout", "cudnn flash2 efficient"),
        ("sinks", "headway-plain flex flex-flash flash4"),
        ("documents", "cudnn flash2 efficient flex flex-flash flash3 flash4"),
    ],
)
def test_each_row_gets_the_peers_that_have_its_feature(variant, expected):
    listed = runner.contenders_for(KINDS[variant], Run(GPU, RecordWriter(None, CPU)))
    assert [contender.name for contender in listed] == ["headway", *expected.split()]


def test_baselines_are_shown_and_recorded_but_are_no_peers(tmp_path):
    run = Run(CPU, RecordWriter(tmp_path / "out.jsonl", CPU), console=Console(file=io.StringIO(), markup=False))
    dense.run_rows(["sinks_d128_t4096", "causal_d512_t1024_e5m2", "prepare_documents_t32768"], run)
    records = [json.loads(line) for line in run.records.path.read_text().splitlines()]
    timed = [(r["impl"], r["pass"], r["fastest_peer"]) for r in records if r["ok"] and r["impl"] != "headway"]
    plain = [("headway-plain", FORWARD, False), ("headway-plain", BOTH, False)]
    assert not run.failed and timed == [*plain, ("headway-bf16", FORWARD, False), ("flex", "prepare", True)]
    assert "  headway-bf16" in run.console.file.getvalue()
    measurements, warnings = read_results(run.records.path)
    assert not warnings and len({each.shape for each in measurements}) == 3


def test_a_baseline_is_credited_with_its_own_work(tmp_path):
    run = Run(CPU, RecordWriter(tmp_path / "out.jsonl", CPU), console=Console(file=io.StringIO()), peers=[])
    runner.run_workloads([tiny("chosen-blocks", 512)], run)
    records = [json.loads(line) for line in run.records.path.read_text().splitlines()]
    flops = {r["impl"]: r["flops"] for r in records if r["pass"] == FORWARD}
    assert flops["headway-plain"] == 8 * flops["headway"]


def test_the_new_suites_run_only_when_named():
    default = {row for rows in registry.select([]).values() for row in rows}
    named = {row for rows in registry.select(["variants", "wide", "fp8", "decode"]).values() for row in rows}
    assert not default & named and {"causal_d512_t1024", "self_d128_t8192_e4m3"} <= named & set(all_workloads())


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["documents", "window", "dropout", "deterministic"])
def test_pytorchs_kernel_runs_beside_ours(variant):
    for result in measured(tiny(variant, 256, head_dim=64, dtype="bf16"), [HEADWAY, PEER["flash2"]], GPU).values():
        assert result.failure is None
