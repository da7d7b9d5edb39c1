import json

import torch

from headway.bench import latent, sparse
from headway.bench.latent import contenders
from headway.bench.records import RecordWriter
from headway.bench.run import Run
from headway.report.formats import read_results
from tests.latent.harness import DEVICE


def bench(path, *names, device=DEVICE, benchmark=latent):
    run = Run(torch.device(device), RecordWriter(path, torch.device(device)), peers=[])
    benchmark.run_rows(names, run)
    return run, [json.loads(line) for line in path.read_text().splitlines()]


def test_each_format_and_layout_is_checked_timed_and_shown(tmp_path, capsys):
    run, records = bench(tmp_path / "mla.jsonl", "mla_4x1k")
    assert not run.failed and len({(r["wl"]["layout"], r["wl"]["format"]) for r in records}) == len(records) == 12
    bounds = {"bf16": (0, 0.005), "fp8": (0.01, 0.06), "fp8, q too": (0.01, 0.06), "mxfp4": (0.06, 0.25)}
    for record in records:
        least, most = bounds[record["wl"]["format"]]
        assert record["lat_ms"]["p50"] > 0 and record["floor_ms"] > 0 and least < record["quantisation_error"] < most
    assert capsys.readouterr().out.count("geometric mean") == 3


def test_a_wrong_result_is_not_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(contenders, "ours", lambda q, *_: lambda: torch.zeros_like(q[..., :512]))
    run, records = bench(tmp_path / "mla.jsonl", "mla_4x1k", device="cpu")  # a GPU's rows run in other processes
    assert run.failed == ["mla_4x1k"]
    assert all(record["err"]["type"] == "Inaccurate" and record["lat_ms"] is None for record in records)


def test_sparse_rows_are_checked_timed_and_read_back(tmp_path, capsys):
    names = ["sparse_decode_heads64", "sparse_prefill_heads64"]
    run, records = bench(tmp_path / "sparse.jsonl", *names, benchmark=sparse)
    assert not run.failed and [record["wl"]["format"] for record in records] == ["fp8_blocks", "bf16"]
    assert all(record["lat_ms"]["p50"] > 0 for record in records) and "TFLOP/s" in capsys.readouterr().out
    measurements, complaints = read_results(tmp_path / "sparse.jsonl")
    assert len(measurements) == 2 and not complaints


def test_a_sparse_call_that_misses_some_keys_is_not_timed(tmp_path, monkeypatch):
    ours = sparse.measure._ours
    monkeypatch.setattr(sparse.measure, "_ours", lambda q, cache, indices: ours(q, cache, indices[..., :-8]))
    _, (record,) = bench(tmp_path / "sparse.jsonl", "sparse_decode_heads64", device="cpu", benchmark=sparse)
    assert record["err"]["type"] == "Inaccurate" and record["lat_ms"] is None
