import dataclasses
import functools
import json
import statistics

import pytest
import torch
from torch.nn.attention import SDPBackend
from torch.nn.attention.flex_attention import create_block_mask

import headway
from headway.bench import dense
from headway.bench.dense import compiled, pytorch, runner
from headway.bench.dense.contenders import HEADWAY
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.models import MODELS
from headway.bench.dense.workloads import BOTH, FORWARD
from headway.bench.records import RecordWriter
from headway.bench.run import Run
from headway.report.formats import read_results
from tests.bench.test_dense import CPU, GPU, PEER, measured, on_cpu
from tests.commands import bench_on_the_cpu
from tests.commands import headway as command

KINDS = ["llama3_8b_packed", "qwen_vl_vision", "mistral_window", "bert_padded", "swin", "deepseek_v3", "generate_gqa"]
pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("ignore:flex_attention called without")]


def tiny_model(name, length=150, **changes):
    w = MODELS[name].small()
    sizes = {"q_len": length if w.backward else 1, "kv_len": length, "window": w.window and (20, 0)}
    return dataclasses.replace(w, **sizes | changes)


@pytest.fixture
def on_the_reference(monkeypatch):
    for name in ("attention", "attention_varlen"):
        monkeypatch.setattr(headway, name, functools.partial(getattr(headway, name), backend="reference"))


def test_the_suite_has_its_masks_sizes_and_passes():
    assert len(MODELS) == 31 and set(dense.DEFAULT_ROWS) < set(MODELS)
    assert (MODELS["gemma3_local"].mask, MODELS["gemma3_local"].window) == ("causal", (1023, 0))
    assert [name for name, w in MODELS.items() if BOTH not in w.passes] == ["generate_gqa", "generate_gqa_one"]
    assert MODELS["deepseek_v3"].flops(FORWARD) == 2 * 64 * (192 + 128) * 4096 * 4097 // 2
    assert MODELS["deepseek_v3"].bytes(FORWARD) == 2 * 2 * 64 * 4096 * (192 + 128)


@pytest.mark.parametrize(
    ("name", "median", "spread"),
    [("llama3_8b_packed", 2000, 1.0), ("llama3_8b_short_documents", 250, 0.8), ("qwen_vl_vision", 1500, 0.6)],
)
def test_packed_lengths_are_log_normal_and_fill_the_row(name, median, spread):
    lengths = dataclasses.replace(MODELS[name], q_len=2**23, kv_len=2**23)._documents
    assert sum(lengths) == 2**23 and statistics.median(lengths) == pytest.approx(median, rel=0.1)
    assert float(torch.tensor(lengths).log().std()) == pytest.approx(spread, rel=0.1)


@pytest.mark.parametrize("name", KINDS)
def test_work_counts_only_what_is_seen(name):
    w = tiny_model(name)
    seen = Inputs(w, CPU).seen(
        torch.arange(w.batch)[:, None, None], 0, torch.arange(w.q_len)[:, None], torch.arange(150)
    )
    assert w.pairs == seen.expand(w.batch, w.q_len, -1).sum()


@pytest.mark.parametrize("name", KINDS)
def test_flex_is_given_the_same_problem(name, monkeypatch):
    monkeypatch.setattr(compiled.inductor, "compiled", lambda function, mode: function)
    inputs = Inputs(tiny_model(name), CPU)
    with torch.compiler.set_stance("force_eager"):
        out = inputs.sample(PEER["flex"].set_up(inputs).run(FORWARD), inputs.workload.lengths)["out"]
    assert inputs.standards(inputs.workload.lengths)["out"].judge(out).ok


def test_a_block_mask_made_by_strips_is_pytorchs_own():
    inputs = Inputs(tiny_model("mistral_window", 700, window=(300, 0)), CPU)
    ours, theirs = compiled.block_mask(inputs), create_block_mask(inputs.seen, 1, None, 700, 700, device="cpu")
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(ours, name), getattr(theirs, name))


@pytest.mark.parametrize("name", ["mistral_window", "generate_gqa"])
def test_groups_become_batch_entries_for_a_peer_without_them(name):
    regrouped = on_cpu("peer", functools.partial(pytorch.efficient, backend=SDPBackend.FLASH_ATTENTION))
    w = tiny_model(name, batch=2)
    assert all(result.timing for result in measured(w, [regrouped], passes=w.passes).values())


def test_a_key_mask_reaches_headway_unprepared_in_every_call(monkeypatch):
    masks = []
    monkeypatch.setattr(headway, "attention", lambda q, k, v, mask, **options: masks.append(mask) or q)
    HEADWAY.set_up(Inputs(tiny_model("bert_padded"), CPU)).run(FORWARD)
    assert (masks[0].dtype, masks[0].shape) == (torch.bool, (2, 1, 1, 150))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama3_8b_packed", "cudnn flash2 efficient flex flex-flash flash3 flash4"),
        ("mistral_window", "cudnn flash2 efficient flex flex-flash flash3 flash4"),
        ("bert_padded", "cudnn efficient flex flex-flash"),
        ("swin", "cudnn efficient flex flex-flash"),
    ],
)
def test_each_row_gets_the_peers_that_can_serve_it(name, expected):
    listed = runner.contenders_for(MODELS[name], Run(GPU, RecordWriter(None, CPU)))
    assert [contender.name for contender in listed] == ["headway", *expected.split()]


def test_each_kind_of_row_is_checked_timed_and_reported(tmp_path, monkeypatch, on_the_reference):
    bench_on_the_cpu(monkeypatch)
    names, out = [*KINDS, "llama3_8b_short_documents"], tmp_path / "out.jsonl"
    command("bench --peers sdpa --json", out, *names)
    records = [json.loads(line) for line in out.read_text().splitlines()]
    assert {r["wl"]["name"] for r in records if not r["ok"]} == {"swin_small"}  # where the CPU's SDPA is no peer
    assert [set(r["grads"]) for r in records if r["ok"] and r["wl"]["name"] == "swin_small"][1] >= {"dbias"}
    measurements, warnings = read_results(out)
    assert not warnings and len({each.shape for each in measurements}) == len(names)
    shown = command("report", out).stdout
    assert all(f"{name}_small" in shown for name in names)


@pytest.mark.gpu
@pytest.mark.parametrize("name", KINDS)
def test_the_memory_efficient_kernel_runs_beside_ours(name):
    w = tiny_model(name, 256, dtype="bf16")
    for result in measured(w, [HEADWAY, PEER["efficient"]], GPU, passes=w.passes).values():
        assert result.failure is None
