"""The manual's examples run."""

import re

import torch

import headway
from tests.compiling import ROOT


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_dense_page():
    _signature, *blocks = examples("docs/attention.md")
    names = {"torch": torch, "headway": headway, "device": "cuda" if torch.cuda.is_available() else "cpu"}
    for block in blocks:
        exec(block, names)
    assert names["dq"].shape == names["q"].shape and names["dq"].isfinite().all()


def test_the_latent_page(monkeypatch):
    first, _signature, fp8, sparse, _sparse_signature, second = examples("docs/latent.md")
    code, names = first + fp8 + sparse + second, {}
    if not torch.cuda.is_available():  # as with no interpreter, which cannot compute in bf16
        code = code.replace('"cuda"', '"cpu"')
        monkeypatch.setattr("headway.runtime.backends.card_of", lambda device: None)
    exec(code, names)
    assert names["out"].shape == (4, 1, 16, 512) and torch.equal(names["values"][1, 6], names["values"][0, 0])
    assert (names["out8"] - names["out"]).abs().max() < 0.2
    assert names["chosen"].shape == (4, 1, 16, 512) and names["chosen"].isfinite().all()


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], (page.name, anchor)


def test_the_readme():
    (block,) = examples("README.md")
    names = {}
    exec(block, names)
    assert names["q"].grad.isfinite().all() and names["q"].grad.any()
