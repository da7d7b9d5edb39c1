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


def test_the_readme():
    (block,) = examples("README.md")
    if not torch.cuda.is_available():
        block = block.replace('"cuda"', '"cpu"').replace("4096", "64")
    names = {}
    exec(block, names)
    assert names["q"].grad.isfinite().all() and names["q"].grad.any()
