import json

import pytest
import torch

from headway.bench import decode
from headway.bench.decode import contenders
from headway.bench.decode.workloads import ROWS, Workload, draw
from headway.bench.records import RecordWriter
from headway.bench.run import Run
from headway.report.formats import read_results

CPU = torch.device("cpu")
pytestmark = pytest.mark.usefixtures("one_thread")


def bench(path, *names):
    run = Run(CPU, RecordWriter(path, CPU), show_all=True)
    decode.run_rows(names, run)
    return run, [json.loads(line) for line in path.read_text().splitlines()]


def test_each_kind_of_row_is_checked_timed_and_readable(tmp_path, capsys):
    names = ["decode_4x1k", "decode_64x8k_e4m3", "decode_page1", "decode_queries4", "decode_window"]
    names += ["serving_chat_page16", "serving_chat_d256_page128", "serving_chat_e4m3"]
    run, records = bench(tmp_path / "out.jsonl", *names)
    ours = [record for record in records if record["impl"] == "headway"]
    assert not run.failed and [record["wl"]["name"] for record in ours] == [f"{name}_small" for name in names]
    assert all(record["lat_ms"]["p50"] > 0 and record["floor_ms"] > 0 and record["corr"]["ok"] for record in ours)
    assert "flashinfer-fa3 (every row): needs a GPU" in capsys.readouterr().out
    measurements, warnings = read_results(tmp_path / "out.jsonl")
    assert not warnings and len({each.shape for each in measurements}) == len(names)


def test_a_wrong_result_is_not_timed(tmp_path, monkeypatch):
    ours = contenders.ours
    monkeypatch.setattr(contenders, "ours", lambda inputs: ours(inputs._replace(workload=ROWS["decode_1x1k"])))
    run, (record, *_) = bench(tmp_path / "out.jsonl", "decode_window")
    assert run.failed == ["decode_window_small"] and (record["err"]["type"], record["lat_ms"]) == ("Inaccurate", None)


def test_work_counts_only_what_is_seen():
    workload = Workload("tiny", (10, 3), queries=2, window=4)
    assert workload.flops == 4 * 32 * 128 * (4 + 4 + 2 + 3)
    assert workload.bytes == 2 * 8 * 128 * 2 * (5 + 3)


@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("queries", [1, 4])
def test_flashinfer_is_given_the_same_problem(queries):
    pytest.importorskip("flashinfer")
    inputs = draw(Workload("tiny", (333, 32), queries, window=100), torch.device("cuda", 0), 0)
    out = contenders.flashinfer(inputs, "fa2")()
    assert all(inputs.standards()[b].judge(out[b]).ok for b in range(2))
