import json
import math

import pytest
import torch

from headway.bench.records import RecordWriter, Result
from headway.bench.timing import Timing
from headway.testing.accuracy import Verdict

CPU = torch.device("cpu")


def test_a_record_is_on_disk_at_once_with_the_fields_of_kernels_benchmarks(tmp_path):
    result = Result("ours", "fwd_bwd", Timing((3.0, 1.0, 2.0), 2), peak_bytes=64, mean_errors=(0.25, 0.125))
    result.judged({"out": Verdict(0.5, 1.0), "dq": Verdict(0.75, 2.0)})
    writer = RecordWriter(tmp_path / "out.jsonl", CPU, {"peers": "a"})
    writer.write({"name": "row"}, result, flops=7)

    record = json.loads(writer.path.read_text())
    assert set(record) >= {"ts", "run", "impl", "tags", "wl", "env", "lat_ms", "compile_ms", "peak_bytes", "ok", "err"}
    assert set(record["env"]) >= {"torch", "cuda", "gpu", "sm", "py", "plat"}
    assert set(record["lat_ms"]) == {"p10", "p50", "p90", "mean", "iqr", "raw_times", "has_warnings", "reps", "warmup"}
    assert record["corr"] == {
        "ok": True,
        "rtol": 0,
        "atol": 1,
        "absmax": 0.5,
        "mae": 0.25,
        "mse": 0.125,
        "ref": "float64",
    }
    assert (record["lat_ms"]["p50"], record["absmax"], record["grads"]["dq"]["absmax"]) == (2, 0.5, 0.75)
    assert (record["format_version"], record["ok"], record["err"], record["flops"]) == (1, True, None, 7)
    assert record["tags"] == {"peers": "a", "pass": "fwd_bwd"}


def test_a_nan_result_is_a_failure_in_strict_json(tmp_path):
    result = Result("ours", "fwd")
    result.judged({"out": Verdict(math.nan, 1.0)})
    writer = RecordWriter(tmp_path / "out.jsonl", CPU)
    writer.write({}, result)
    record = json.loads(writer.path.read_text(), parse_constant=pytest.fail)
    assert (record["ok"], record["absmax"], record["lat_ms"], record["err"]["type"]) == (
        False,
        None,
        None,
        "Inaccurate",
    )


def test_an_existing_file_is_kept(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text("precious")
    with pytest.raises(FileExistsError):
        RecordWriter(path, CPU)
    assert path.read_text() == "precious"
