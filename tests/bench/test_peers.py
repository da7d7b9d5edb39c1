"""Each peer from another package is given the row's own problem. On the CPU, stand-ins take the packages' places."""

import contextlib
import dataclasses
import functools
import json

import pytest
import torch

from headway.bench import decode, latent, serving, sparse
from headway.bench.crew import Crew
from headway.bench.decode.workloads import Workload as Paged
from headway.bench.dense import inductor
from headway.bench.dense.workloads import FORWARD
from headway.bench.latent.standards import all_fp8_standard
from headway.bench.latent.workloads import Workload as Latent
from headway.bench.records import RecordWriter
from headway.bench.run import Run
from headway.report.formats import read_results
from tests.bench import stand_ins
from tests.bench.test_dense import CPU, PEER, measured, tiny
from tests.bench.test_models import tiny_model
from tests.bench.test_variants import tiny as tiny_variant

ROWS = [
    *(tiny(mask, scale=0.4) for mask in ("none", "causal", "lengths")),
    tiny(name="both_sides", window=(3, 5), v_dim=8),
    *map(tiny_model, ("llama3_8b_packed", "qwen_vl_vision", "mistral_window", "generate_gqa")),
    *map(tiny_variant, ("documents", "window", "deterministic")),
]


@pytest.fixture(autouse=True)
def with_stand_ins(monkeypatch, one_thread):
    stand_ins.install(monkeypatch)
    monkeypatch.setattr("headway.bench.timing.MOST_ROUNDS", 5)


@pytest.mark.parametrize("workload", ROWS, ids=lambda workload: workload.name)
def test_flash_attention_is_given_the_dense_problem(workload):
    results = measured(workload, [PEER["flash3"], PEER["flash4"]], passes=workload.passes)
    assert [result.failure for result in results.values()] == [None] * 2 * len(workload.passes)


def test_what_a_build_lacks_is_a_refusal_and_flash4_has_caps_and_sinks():
    results = measured(tiny_variant("softcap"), [PEER["flash3"], PEER["flash4"]])
    assert results.pop(("flash3", FORWARD)).failure.kind == "Unavailable" and results["flash4", FORWARD].timing
    assert all(result.timing for result in measured(tiny_variant("sinks"), [PEER["flash4"]]).values())


def peers_on(operator, workload, tmp_path):
    chosen = [entry for entry in operator.entries(workload) if entry.impl != "headway"]
    operator.rehearse(workload, CPU, 0, chosen[-1])
    return operator.measure(workload, CPU, 0, chosen, tmp_path / "trail").results


@pytest.mark.parametrize(
    ("changes", "timed"),
    [
        ({}, "flashinfer-xqa flash3 flash4"),
        ({"queries": 4, "window": 9}, "flashinfer-xqa flash3 flash4"),
        ({"page_size": 1}, "flash3 flash4"),
        ({"cache_dtype": torch.float8_e4m3fn}, "flashinfer-xqa"),
        ({"new": (9, 1), "heads": 4, "kv_heads": 1, "dim": 64}, "flash3 flash4"),
        ({"new": (3, 3)}, "flashinfer-xqa flash3 flash4"),
    ],
)
def test_paged_peers_are_given_the_same_problem(changes, timed, tmp_path):
    results = peers_on(decode.measure, Paged("tiny", (37, 16), **changes), tmp_path)
    assert {result.failure.reason for result in results.values() if result.failure} == {"absent"}
    assert [entry.impl for entry, result in results.items() if result.timing] == timed.split()


def test_an_invariant_row_faces_flash3_with_one_split(tmp_path, monkeypatch):
    monkeypatch.setattr(stand_ins.Flash3, "paged_splits", 1)
    results = peers_on(decode.measure, Paged("tiny", (37, 16), new=(9, 1), invariant=True), tmp_path)
    assert [entry.impl for entry, result in results.items() if result.timing] == ["flash3"]


@pytest.mark.parametrize("queries", [1, 2])
def test_latent_peers_are_given_the_same_problem(queries, tmp_path):
    results = peers_on(latent.measure, Latent("tiny", (70, 5), heads=2, queries=queries), tmp_path)
    assert [result.failure for result in results.values()] == [None] * 12


@pytest.mark.parametrize("name", ["sparse_decode_heads128", "sparse_prefill_heads64"])
def test_flashmla_is_given_the_same_sparse_problem(name, tmp_path):
    (result,) = peers_on(sparse.measure, sparse.ROWS[name].small(), tmp_path).values()
    assert result.timing and not result.failure


def test_the_standard_for_fp8_weights_fails_a_wrong_output_over_many_keys():
    generator = torch.Generator().manual_seed(0)
    q, keys = torch.randn(1, 4, 576, generator=generator).bfloat16(), torch.randn(8192, 576, generator=generator)
    standard = all_fp8_standard(q, keys, 1 / 24, 512)
    assert standard.judge(standard.truth * 1.02).ok and not standard.judge(standard.truth * 0.8).ok


def test_each_latent_format_faces_its_fastest_peer_in_the_table_and_the_records(tmp_path, monkeypatch, capsys):
    def here(operator, workload, *_):
        chosen = [x for x in operator.entries(workload) if x.impl in ("headway", "flash3", "flashmla-fp8")]
        outcome = operator.measure(workload, CPU, 0, chosen, tmp_path / "trail")
        for entry, result in outcome.results.items():
            ms = {"headway": 1.0, "flash3": 4.0, "flashmla-fp8": 2.0}[entry.impl]
            result.timing = dataclasses.replace(result.timing, times=(ms,))
        return outcome

    monkeypatch.setattr(serving, "_measure", here)
    latent.run_rows(["mla_4x1k"], Run(CPU, RecordWriter(tmp_path / "out", CPU), show_all=True))
    progress = capsys.readouterr().err
    assert "page 1: bf16 1000.0 us (4.00x), fp8 1000.0 us (4.00x)" in progress
    quantised = ", ".join(f"{name} 1000.0 us (2.00x)" for name in ("fp8", "fp8, q too", "mxfp4"))
    assert f"page 64: bf16 1000.0 us (4.00x), {quantised}" in progress
    records = [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()]
    flagged = {(r["impl"], r["wl"]["format"]) for r in records if r.get("fastest_peer")}
    assert flagged == {("flash3", "bf16"), ("flashmla-fp8", "fp8")} and not read_results(tmp_path / "out")[1]


def test_a_peer_that_cannot_build_is_tried_once_for_each_kind_of_row():
    """The stand-ins do not reach another process, so there FlashInfer cannot be imported, or has no GPU."""
    rows, run = [Paged("large", (64,)), Paged("small", (16,))], Run(CPU, RecordWriter(None, CPU))
    entries = [serving.Entry("headway"), serving.Entry("flashinfer-xqa")]
    with contextlib.closing(Crew(CPU, 1)) as crew:
        homes = serving.prepare(decode.measure, dict.fromkeys(rows, entries), run, crew)
        ours, peer = serving._measure(
            decode.measure, rows[0], entries, run, homes[rows[0]], crew.failures
        ).results.values()
    assert ours.timing and peer.failure is crew.failures[rows[1], entries[1]]


def test_the_approximate_tanh_has_the_true_ones_gradient():
    x = torch.linspace(-3, 3, 7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(inductor.approximate_tanh, x)


def test_processes_that_tune_take_turns():
    def try_the_lock(choice):
        with open(inductor.__file__) as file, pytest.raises(BlockingIOError):
            inductor.fcntl.flock(file, inductor.fcntl.LOCK_EX | inductor.fcntl.LOCK_NB)
        return len(calls)

    calls = []
    assert inductor.in_turn(try_the_lock)(functools.partial(calls.append, None)) == 1
