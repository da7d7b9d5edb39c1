import io
import json
from unittest import mock

import pytest
import torch
from rich.console import Console

from headway.bench import depth, registry
from headway.bench.depth import contenders
from headway.bench.depth.measure import measure_workload
from headway.bench.depth.trainer import Trainer
from headway.bench.depth.workloads import BACKWARD, FORWARD, PUBLISHED, ROWS
from headway.bench.records import RecordWriter
from headway.bench.run import Run

CPU = torch.device("cpu")


def test_floors_count_the_necessary_planes():
    assert [sum(row.planes(name) for row in PUBLISHED) for name in (FORWARD, BACKWARD)] == [48, 63]
    assert ROWS["depth_sweep"].planes(BACKWARD) == 63 + 1 + 2 + 3 + 4


def test_the_whole_suite_runs_small_on_the_cpu(tmp_path):
    path, text = tmp_path / "depth.jsonl", io.StringIO()
    run = Run(CPU, RecordWriter(path, CPU), console=Console(file=text))
    depth.run_rows(registry.select(["depth"])["headway.bench.depth"], run)
    records = [json.loads(line) for line in path.read_text().splitlines()]
    timed = {(r["wl"]["name"], r["pass"]) for r in records if r["impl"] == "headway" and r["ok"] and r["lat_ms"]}
    assert run.failed == []
    assert {name for name, _ in timed} == set(ROWS)
    assert len(timed) == 2 * len(ROWS) - 2  # the sweep and the training step have one pass each
    assert "the published five, summed" in text.getvalue()
    assert "fla (every row): needs a GPU" in text.getvalue()


def test_a_wrong_answer_is_not_timed(monkeypatch):
    def wrong(inputs):
        passes = contenders.CONTENDERS["eager"](inputs)
        return passes._replace(backward=lambda: passes.backward() | {"dqueries": [torch.zeros_like(inputs.queries)]})

    monkeypatch.setitem(contenders.CONTENDERS, "headway", wrong)
    forward, backward = measure_workload(ROWS["depth_2x8"].small(), ["headway"], CPU, 0)
    assert forward.timing is not None
    assert backward.timing is None
    assert "dqueries is off" in backward.failure.reason


@pytest.mark.parametrize("name", ["headway", "compiled"])
def test_the_training_check_tells_right_from_wrong(name):
    trainer = Trainer(ROWS["depth_training"].small(), name, CPU, 0)
    assert all(verdict.ok for verdict in trainer.judge().values())
    right, residuals = trainer.loss, trainer.model.residuals

    def with_longer_blocks(*args):
        with mock.patch.object(residuals, "block_size", residuals.block_size + 1):
            return right(*args)

    trainer.loss = with_longer_blocks
    assert not any(verdict.ok for verdict in trainer.judge().values())
