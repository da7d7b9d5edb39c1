"""A few of the models that `tools/transformers_sweep.py` runs, one for each unusual use of attention."""

import importlib
import json
import sys
from unittest import mock

import pytest

from tests.compiling import ROOT
from tests.integrations.transformers.harness import transformers

# isort: split
from headway.integrations.transformers import attention


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module("transformers_sweep")


@pytest.mark.parametrize("name", ["llama4_text", "deepseek_v32", "recurrent_gemma", "inkling2_text", "doge"])
def test_a_model_matches_eager_attention(name, sweep):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers does not have it")
    record = sweep.sweep_model(name, ("padded", "packed", "cached step"), seconds=600)
    assert record["reached"] and {verdict for verdict, _ in record["results"].values()} == {"matches"}, record


def test_a_wrong_result_fails_the_sweep_and_its_resumption(sweep, tmp_path, monkeypatch):
    path, run = tmp_path / "sweep.jsonl", attention._run
    monkeypatch.setattr(sys, "argv", ["sweep", "llama", "--no-compile", "--json", str(path)])
    monkeypatch.setattr(transformers.logging, "set_verbosity", mock.Mock())
    for fault in (lambda q, *rest: run(q * 1.1, *rest), run):
        monkeypatch.setattr(attention, "_run", fault)
        with pytest.raises(SystemExit, match="True"):
            sweep.main()
    assert {verdict for verdict, _ in json.loads(path.read_text())["results"].values()} == {"WRONG"}
