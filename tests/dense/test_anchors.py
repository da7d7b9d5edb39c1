"""Rows whose later scores far outgrow their anchor, in the Hopper forwards."""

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
@pytest.mark.parametrize("kernel", ["forward:256x64", "short_forward:64x64"])
def test_float16_raises_its_anchors(backend, band, rises, kernel):
    q, k, v = rising(rises, torch.float16)
    options = {"backend": backend, "plan": f"hopper_{kernel}/1", **band}
    assert headway.explain(q, k, v, **options).forward.anchored
    out, lse = headway.attention(q, k, v, return_lse=True, **options)
    assert_accurate({"out": out, "lse": lse}, q, k, v, None, **band)


@pytest.mark.parametrize("kernel", ["forward:128x64", "lean_forward:128x64", "short_forward:64x128"])
@pytest.mark.parametrize("level", [-14, -3000, 3000])
def test_float16_far_from_zero(backend, kernel, level):
    """The window hides a later row's first keys, which leaves it no anchor. One key stands out for the odd rows."""
    q, k, v, _ = draw(1, 200, heads=1, dim=128, dtype=torch.float16)
    q[..., 0], k[..., 0], k[..., 1] = 32, level * 128**0.5 / 32, 0
    q[:, 1::2, :, 1], k[:, 130, :, 1] = 16, 11
    band = {"causal": True, "window": (90, 0)}
    out, lse = headway.attention(q, k, v, return_lse=True, backend=backend, plan=f"hopper_{kernel}/1", **band)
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
