import torch

import headway
from tests.depth.checks import DEVICE
from tests.test_docs import examples


def test_the_manuals_examples_run():
    names = {"torch": torch, "headway": headway, "device": DEVICE}
    for block in examples("docs/depth.md"):
        exec(block, names)
    assert names["residuals"].queries.grad.any()
    torch.testing.assert_close(names["out"], torch.stack(names["outs"]))
