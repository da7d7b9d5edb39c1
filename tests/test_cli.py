"""The command, run as a user would run it. The GPU is hidden: these tests are of the command, not of speed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import headway
from headway.cli import app

ROOT = Path(__file__).parents[1]


def run(*args, cwd):
    env = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "HEADWAY_LOCKED")}
    env |= {"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return subprocess.run([ROOT / "run", *args], cwd=cwd, env=env, capture_output=True, text=True, timeout=300)


def records_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_the_default_run_on_the_cpu(tmp_path):
    done = run("bench", "--json", "out.jsonl", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    for words in ("No GPU", "Forward plus backward", "geometric mean", "Host time", "cudnn (every row): needs a GPU"):
        assert words in done.stdout
    assert "[1/" in done.stderr

    records = records_in(tmp_path / "out.jsonl")
    assert len({record["run"] for record in records}) == 1
    assert len({(record["wl"]["name"], record["impl"], record["pass"]) for record in records}) == len(records)
    grouped = {(r["impl"], r["pass"]): r for r in records if r["wl"]["name"] == "llama3_8b_small"}
    ours = grouped["headway", "fwd_bwd"]
    assert ours["ok"]
    assert set(ours["grads"]) == {"dq", "dk", "dv"}
    assert (ours["wl"]["mask"], ours["wl"]["kv_heads"], ours["wl"]["kv_len"]) == ("causal", 2, 256)
    assert grouped["sdpa", "fwd"]["fastest_peer"]
    assert grouped["cudnn", "fwd"]["err"] == {"type": "Unavailable", "msg": "needs a GPU"}


def test_chosen_rows_and_peers(tmp_path):
    done = run("bench", "self_d?2_t512", "--all", "--peers", "sdpa,flex", "--seed", "3", "--json", "o", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Peers restricted to sdpa, flex" in done.stdout
    assert re.search(r"^ +sdpa +\d", done.stdout, re.MULTILINE)
    assert re.search(r"^ +flex +n/a", done.stdout, re.MULTILINE)
    records = records_in(tmp_path / "o")
    assert {record["impl"] for record in records} == {"headway", "sdpa", "flex"}
    assert {(r["wl"]["name"], r["wl"]["seed"], r["tags"]["peers"]) for r in records} == {
        ("self_d32_t512_small", 3, "sdpa,flex")
    }


def test_the_version_is_shown():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"headway {headway.__version__}\n")


def test_our_failure_sets_the_exit_status(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("headway.attention", lambda q, k, v, **options: q + k + v)
    result = CliRunner().invoke(app, ["bench", "self_d32_t512", "host"])
    assert result.exit_code == 1
    assert "headway failed on: self_d32_t512_small, host_d64_t128_small" in result.output


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["casual"], ["SUITE", "casual"]),
        (["flux", "--peers", "cudnn,nobody"], ["--peers", "nobody"]),
        (["flux", "--peers", ""], ["--peers"]),
        (["flux", "--seed", "-1"], ["--seed"]),
        (["flux", "--json", "kept"], ["--json", "exists"]),
        (["flux", "--json", "no/folder"], ["--json", "create"]),
    ],
)
def test_a_bad_argument_is_named(args, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("kept").write_text("precious")
    result = CliRunner().invoke(app, ["bench", *args])
    assert result.exit_code == 2
    plain = re.sub(r"\x1b\[[\d;]*m", "", result.output)  # typer colours its errors under some CI systems
    assert all(word in plain for word in words)
    assert Path("kept").read_text() == "precious"


@pytest.mark.parametrize(("args", "words"), [([], "usage"), (["benhc"], "usage"), (["lint", "src"], "no arguments")])
def test_the_run_script_refuses_what_it_does_not_know(args, words, tmp_path):
    done = run(*args, cwd=tmp_path)
    assert done.returncode == 2
    assert words in done.stderr


@pytest.mark.parametrize("lock", sorted((ROOT / "locks").glob("*.txt")), ids=lambda path: path.name)
def test_locks_hold_only_exact_versions(lock):
    lines = [line for line in lock.read_text().splitlines() if not line.startswith("#")]
    assert lines
    assert all(re.fullmatch(r"[\w-]+==[\d.]+(post\d+)?", line) for line in lines)
