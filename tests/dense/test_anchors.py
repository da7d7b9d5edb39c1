"""Rows whose later scores far outgrow their anchor, in the long Hopper forward."""

import pytest
import torch

import headway
from tests.custom.test_max_score import assert_largest, scores
from tests.dense.harness import DEVICE, assert_accurate, draw, on_hopper

pytestmark = on_hopper
BANDS = pytest.mark.parametrize("band", [{}, {"causal": True, "window": (700, 0)}], ids=str)


def rising(rises, dtype):
    """Every 200 keys, the scores of the odd rows rise by the next of those."""
    q, k, v, _ = draw(1, 130, 1000, heads=1, dim=64, dtype=dtype)
    q[..., 0] = torch.arange(130, device=DEVICE)[:, None] % 2 * 8
    k[0, :, 0, 0] = torch.tensor(rises, device=DEVICE).cumsum(0).repeat_interleave(200)
    return q, k, v


@BANDS
@pytest.mark.parametrize("rises", [(0, 9, 3, 0, -20), (0, 12, 30, 14, 1), (0, 0, 75, 0, 0), (0, 0, 0, 200, 0)], ids=str)
def test_float16_raises_its_anchors(backend, band, rises):
    q, k, v = rising(rises, torch.float16)
    options = {"backend": backend, "plan": "hopper_forward:256x64/1", **band}
    assert headway.explain(q, k, v, **options).forward.anchored
    out, lse = headway.attention(q, k, v, return_lse=True, **options)
    assert_accurate({"out": out, "lse": lse}, q, k, v, None, **band)


@BANDS
@pytest.mark.parametrize("splits", [1, 2])
def test_the_largest_score_is_not_the_anchor(backend, band, splits):
    q, k, v = rising((0, 9, 20, -5, -20), torch.bfloat16)
    options = {"backend": backend, "plan": f"hopper_forward:256x64/{splits}", "return_max_score": True, **band}
    assert headway.explain(q, k, v, **options).forward.anchored
    out, lse, largest = headway.attention(q, k, v, return_lse=True, **options)
    assert_accurate({"out": out, "lse": lse}, q, k, v, None, **band)
    assert_largest(largest, scores(q, k, **band))
