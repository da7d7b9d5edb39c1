"""The flags and the suite that show whether plans generalise."""

import json
import re

import pytest
import torch

import headway
from headway.bench.dense import drawn, measure
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.workloads import all_workloads
from headway.bench.timing import Timing
from tests import commands

CPU = torch.device("cpu")


def test_random_shapes_follow_the_seed_and_span_their_ranges():
    def shapes(seed):
        return [drawn.drawn(row, seed) for row in drawn.ROWS]

    assert shapes(1) == shapes(1) and not {w.name for w in shapes(1)} & {w.name for w in shapes(2)}
    every = [w for seed in range(10) for w in shapes(seed)]
    assert len(every) == 400 and all(drawn.estimated_seconds(w) < 0.02 for w in every)
    for field, least, most in (("batch", 1, 256), ("heads", 1, 64), ("q_len", 16, 131072), ("kv_len", 16, 131072)):
        values = [getattr(w, field) for w in every]
        assert least <= min(values) < 1.2 * least and 0.8 * most < max(values) <= most, field
    assert {w.head_dim for w in every} == {32, 64, 80, 96, 128, 256}
    assert {w.mask for w in every} == {"none", "causal", "lengths"} and any(w.heads > w.kv_heads for w in every)


def test_peaked_inputs_keep_the_lengths_and_widen_the_scores():
    usual = all_workloads()["selfm_d64_t8192"]
    assert usual.peaked().lengths == usual.lengths and usual.peaked().record(CPU)["inputs"] == "peaked"
    q, k, *_ = Inputs(usual.peaked().small(), CPU).bhsd
    assert (q @ k.mT / 8).std() == pytest.approx(8, rel=0.05)


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, rows are measured in another process")
def test_plans_are_each_pinned_checked_and_compared(monkeypatch, tmp_path):
    pinned, attention = set(), headway.attention

    def spy(*qkv, plan=None, **options):
        pinned.add(plan)
        return attention(*qkv, plan=plan, **options)

    def in_turn(calls, device, rivals):
        return {key: Timing((4.0 if i == 0 else 2.0,)) for i, key in enumerate(calls)}

    monkeypatch.setattr(headway, "attention", spy)
    monkeypatch.setattr(measure, "time_calls", in_turn)
    shape, path = "--length 8 --kv-length 130 --head-dim 16 --dtype fp16", tmp_path / "plans.jsonl"
    output = commands.headway(f"bench {shape} --plans --backend triton --peers sdpa --json", path).output
    q, k = (torch.zeros(1, n, 1, 16, dtype=torch.float16) for n in (8, 130))
    plan = headway.explain(q, k, k)
    others = set(plan.candidates) - set(plan.name.split("+"))
    assert others and pinned == {None, *others}
    assert re.search(rf"fwd +{plan.forward.name} \* +4.0000 +2.00x", output)
    assert re.search(r"geometric mean +fwd_bwd +\* +2.00x", output)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert all(record["ok"] and record["wl"]["backend"] == "triton" for record in records)
    assert {record["impl"] for record in records} == {"headway", "sdpa", *(f"headway {name}" for name in others)}
    assert {record["impl"] for record in records if record["fastest_peer"]} == {"sdpa"}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("mla --plans", "--plans: it is for rows of dense attention"),
        ("host --inputs peaked", "--inputs: it is for rows of dense attention"),
        ("flux --backend triton --framework jax", "--backend: it is for --framework torch"),
        ("flux --backend hopper", "--backend: the hopper back end cannot run"),
        ("--length 8 --scale 0 --inputs peaked", "--inputs: scores cannot be peaked"),
    ],
)
def test_a_flag_that_cannot_apply_is_named(monkeypatch, line, words):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert words in commands.refusal(f"bench {line}")
