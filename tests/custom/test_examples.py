"""The examples and the manual's page."""

import re
import runpy

import pytest
import torch

import headway
from tests.compiling import ROOT
from tests.dense.harness import DEVICE, draw, ints
from tests.paged.harness import normal

EXAMPLE = str(ROOT / "examples/score_functions.py")


def t5_bias(table):
    modeling = pytest.importorskip("transformers.models.t5.modeling_t5")
    ahead = ints(*range(49)).long() - ints(*range(49))[:, None]
    return table[:, modeling.T5Attention._relative_position_bucket(ahead, bidirectional=False)]


def swin_bias(table):
    places = torch.cartesian_prod(*[ints(*range(7))] * 2)
    offsets = places[:, None] - places + 6
    return table[:, offsets[..., 0], offsets[..., 1]]


@pytest.mark.parametrize(
    ("name", "shapes", "bias", "options"),
    [
        ("t5", [(2, 32)], t5_bias, {"causal": True, "scale": 1.0}),
        ("swin", [(2, 13, 13)], swin_bias, {}),
        ("triangle", [(2, 49, 49), (3, 49)], lambda pair, by_key: pair + by_key[:, None, None], {}),
    ],
)
def test_each_is_its_bias_written_out(name, shapes, bias, options):
    *qkv, dout = draw(3, 49, dim=16, dtype=torch.float32)
    learned = [normal(*shape).requires_grad_() for shape in shapes]
    outs = runpy.run_path(EXAMPLE)[name](*qkv, *learned), headway.attention(*qkv, bias=bias(*learned), **options)
    torch.testing.assert_close(*((out, *torch.autograd.grad(out, learned, dout)) for out in outs), rtol=1e-4, atol=1e-4)


def test_the_script_runs(capsys):
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert len(re.findall(r"norm \d+\.\d", capsys.readouterr().out)) == 3


def test_the_manuals_examples_run():
    names = {"torch": torch, "headway": headway, "device": DEVICE}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/custom.md").read_text(), re.DOTALL):
        exec(block, names)
    assert names["table"].grad.any() and names["largest"].isfinite().all()
