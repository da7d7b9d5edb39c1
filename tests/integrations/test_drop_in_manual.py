"""The drop-ins' pages and examples run."""

import importlib
import runpy
import sys

import pytest
import torch

from tests.compat.harness import GPU, watching
from tests.compiling import ROOT
from tests.test_docs import examples


def main_of(example):
    return runpy.run_path(str(ROOT / "examples" / f"{example}.py"))["main"]


def test_the_migration_page():
    names = {}
    for block in examples("docs/migration.md"):
        exec(block, names)
    torch.testing.assert_close(names["cached"], names["out"])
    torch.testing.assert_close(names["third"], names["fourth"])
    assert names["layer"].self_attn.in_proj_weight.grad.isfinite().all()


def test_the_integrations_page():
    pytest.importorskip("transformers")
    pytest.importorskip("diffusers")
    names = {}
    with watching() as calls:
        for block in examples("docs/integrations.md"):
            exec(block, names)
    assert calls.call_count == 3 and names["image"].isfinite().all()


@pytest.mark.parametrize(
    ("example", "package", "limit"),
    [
        ("sdpa_patch", "torch", 1e-4),
        ("flash_attn_decoding", "torch", 4e-3 if GPU else 1e-5),
        ("diffusers_flux", "diffusers", 1e-4),
    ],
)
def test_an_example_matches_its_original(example, package, limit):
    pytest.importorskip(package)
    with watching() as calls:
        assert main_of(example)() < limit and calls.called


def test_the_transformers_examples():
    pytest.importorskip("transformers")
    with watching():
        assert main_of("transformers_generation")()
        times = main_of("transformers_speed")("--length 32 --layers 1 --width 128 --tokens 2 --rounds 1".split())  # noqa: SIM905
        assert min(main_of("training_speed")([])["bert_padded"].values()) > 0
    assert len(times) == 4 and all(row["sdpa"] > 0 and row["headway"] > 0 for row in times.values())


@pytest.mark.parametrize("package", ["transformers", "diffusers"])
def test_a_missing_package_says_what_to_install(package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"headway.integrations.{package}", raising=False)
    with pytest.raises(ImportError, match=f"pip install '?{package}"):
        importlib.import_module(f"headway.integrations.{package}")
