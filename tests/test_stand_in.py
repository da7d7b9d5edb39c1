"""A Hopper GPU runs the code that is built for an older card, and says so."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from headway.bench import registry
from headway.bench.records import RecordWriter
from headway.bench.run import Run
from headway.call.arguments import Options
from headway.check.jobs import Job, Setting
from headway.check.report import command_for
from headway.decode.paged.launches import steps_for
from headway.decode.paged.plan import plan_for
from headway.decode.paged.problem import describe
from headway.runtime import stand_in
from headway.runtime.build import build
from headway.runtime.card import A100, H100, card_of
from headway.runtime.card import refusal as why_not
from headway.runtime.resources import sass
from headway.testing.environment import stand_in_for
from headway.testing.tables import new_table
from tests.commands import bench_on_the_cpu, headway, refusal
from tests.compiling import TRITONS, compile_all
from tests.dense.harness import HOPPER
from tests.paged.test_plans import meta

GPU = torch.device("cuda", 0)


@pytest.fixture
def h100(monkeypatch):
    """What torch would say of one. A test may change it before the first question."""
    gpu = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132, L2_cache_size=50 << 20)
    gpu.shared_memory_per_block_optin = 227 << 10
    monkeypatch.setenv(stand_in.VARIABLE, "")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    monkeypatch.setattr("torch.backends.cudnn.version", lambda: None)
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: gpu)
    card_of.cache_clear()
    yield gpu
    card_of.cache_clear()


@pytest.mark.parametrize(("name", "arch", "kilobytes"), [("a100", 80, 163), ("l40s", 89, 99)])
def test_plans_see_the_older_card_with_this_ones_sms(h100, name, arch, kilobytes):
    assert card_of(GPU) == H100
    stand_in_for(name)
    assert card_of(GPU) == H100._replace(arch=arch, shared_bytes=kilobytes << 10)
    assert "--as-card" in why_not("hopper", GPU) and why_not("triton", GPU) is None


def test_records_tables_and_failures_say_so(h100, capsys):
    stand_in_for("l40s")
    records = RecordWriter(None, GPU)
    assert records.env["gpu"] == "H100, standing in for an L40S"
    Run(GPU, records).show(new_table("times", ["row"]))
    assert "A stand-in: this GPU ran the code that headway builds for an L40S." in capsys.readouterr().out
    assert command_for(Job("dense", "triton", 0, range(1)), 0, Setting(GPU, 0, 16)).endswith(" --as-card l40s")


def test_the_peers_are_those_with_the_same_instructions():
    dense, decode, latent, depth = (f"headway.bench.{name}" for name in ("dense", "decode", "latent", "depth"))
    assert registry.older_peers([dense, decode]) == ["flash2", "efficient", "flashinfer-fa2", "flashinfer-cuda-cores"]
    assert registry.older_peers([latent]) == ["flashinfer-fa2", "flashinfer-fa2-fp8"]
    assert registry.older_peers([depth]) == registry.load(depth).PEERS


def test_the_benchmark_tags_its_records(monkeypatch, tmp_path):
    bench_on_the_cpu(monkeypatch)
    monkeypatch.setattr("headway.testing.environment.stand_in_for", lambda name: None)
    headway("bench host --as-card A100 --json", tmp_path / "run.jsonl")
    records = [json.loads(line) for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    assert {record["tags"]["as_card"] for record in records} == {"a100"}


@pytest.mark.parametrize("command", ["bench", "check"])
def test_refusals(h100, monkeypatch, command):
    assert "--as-card: 'v100' is not one of a100, l40s" in refusal(f"{command} --as-card v100")
    monkeypatch.setattr("triton.__version__", "4.0.0")
    assert "--as-card: it needs Triton 3.9.x or older" in refusal(f"{command} --as-card a100")
    h100.major = 8
    card_of.cache_clear()
    assert "--as-card: it needs a Hopper GPU" in refusal(f"{command} --as-card a100")
    assert not stand_in.older_card()


def test_it_is_not_for_jax():
    assert "--as-card: it is for --framework torch" in refusal("bench --as-card a100 --framework jax")


def launches():
    q, cache = meta(torch.float16, 1, 8, 1, 64), meta(torch.float16, 1, 1, 64, 64)
    tensors = {"q": q, "k_cache": cache, "v_cache": cache, "kv_lengths": meta(torch.int32, 1)}
    call = describe(tensors, Options("bhsd", 0, 0, None, 0.1))
    (decode,) = steps_for(call, plan_for(call, A100)).launches
    compiled = build(decode.variant, 80)
    os.environ[stand_in.VARIABLE] = "a100"
    code = sass(compiled)
    assert "sm_90" in code and "HMMA" in code and "LDGSTS" in code and "HGMMA" not in code
    del os.environ[stand_in.VARIABLE]
    assert "sm_80" in sass(compiled), "Triton's cache must keep the older card's own binary"
    yield "decode", decode, 80


@pytest.mark.parametrize("triton", TRITONS)
def test_the_older_instructions_are_assembled_for_hopper(triton):
    assert compile_all(launches, triton)["decode"].shared_bytes <= A100.shared_bytes


@pytest.mark.skipif(not HOPPER, reason="needs sm_90")
@pytest.mark.parametrize("name", stand_in.OLDER_CARDS)
def test_the_check_passes_on_the_stand_in(name):
    command = [sys.executable, "-m", "headway", "check", "--as-card", name, "--variants", "6", "--problems", "12"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "A stand-in" in done.stdout, done.stdout + done.stderr
