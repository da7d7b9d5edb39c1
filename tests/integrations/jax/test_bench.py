import json

import pytest

from headway.dense import untaped
from tests.commands import bench_on_the_cpu, headway, refusal
from tests.integrations.jax.harness import jax

SHAPE = "bench --framework jax --heads 4 --kv-heads 2 --length 24 --kv-lengths 24,9 --head-dim 16 --dtype fp32"


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    bench_on_the_cpu(monkeypatch)


def test_rows_are_checked_timed_and_recorded(tmp_path):
    path = tmp_path / "records.jsonl"
    output = headway(f"{SHAPE} causal_d64_t2048 --json", path).output
    assert "cudnn (every row): needs a GPU" in output and "JAX / PyTorch" in output
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert [r["impl"] for r in records] == ["headway", "cudnn", "xla"] * 4
    for r in records:
        assert (r["wl"]["framework"], r["env"]["jax"]) == ("jax", jax.__version__)
        assert r["ok"] == (r["impl"] != "cudnn") == (r["lat_ms"] is not None)
        assert bool(r.get("torch_ms")) == (r["impl"] == "headway")
        assert set(r["grads"]) == ({"dq", "dk", "dv"} if r["ok"] and r["pass"] == "fwd_bwd" else set())
    assert "causal_d64_t2048_small" in headway("report", path).output


def test_a_wrong_gradient_fails_the_command(monkeypatch):
    backward = untaped.backward
    monkeypatch.setattr(untaped, "backward", lambda *args, **kwargs: backward(*args, **kwargs)[1].zero_())
    assert "dk is off by" in headway(f"{SHAPE} --peers cudnn", status=1).output


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("mla", "has only the suites self"),
        ("variants", "has only the suites self"),
        ("--length 8 --dtype e4m3", "has no fp8"),
        ("--length 8 --layout bhsd", "only the layout bshd"),
        ("flux --peers flash2", "Theirs are: cudnn, xla"),
    ],
)
def test_refusals(line, words):
    assert words in refusal(f"bench --framework jax {line}")
