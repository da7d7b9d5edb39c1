"""The Gluon kernels for `mma.sync`. With no GPU they run on the model, as an A100 and as a GeForce."""

import pytest
import torch

import headway
from headway.runtime.card import A100, RTX_3090, card_of
from tests.dense.conftest import forget_plans
from tests.dense.harness import DEVICE, GPU, check, check_packed, draw, ints, run

pytestmark = pytest.mark.skipif(GPU and not card_of(torch.device(DEVICE)).by_warps, reason="needs --as-card")


@pytest.fixture(autouse=True, params=[None] if GPU else [A100, RTX_3090], ids=lambda card: f"sm_{card and card.arch}")
def card(request, monkeypatch):
    if not GPU:
        from tests.dense import hopper_model

        hopper_model.install(monkeypatch, card=request.param._replace(sms=2))
        forget_plans()
        request.addfinalizer(forget_plans)


def plans(problem, splits=1, **options):
    """Each forward's tile, with a backward's."""
    names = dict.fromkeys(
        x.split("/")[0] for x in headway.explain(*problem[:3], backend="triton", **options).candidates
    )
    forwards, backwards = ([x for x in names if x.startswith(f"ampere_{kind}")] for kind in ("forward", "backward"))
    assert forwards and backwards
    return [f"{x}/{splits}+{backwards[i % len(backwards)]}/{splits}" for i, x in enumerate(forwards)]


@pytest.mark.parametrize(("dim", "v_dim"), [(8, 8), (40, 40), (64, 64), (72, 72), (128, 24), (192, 128), (256, 256)])
def test_head_sizes_and_lengths(dim, v_dim):
    problem = draw(2, 150, 170, heads=2, kv_heads=1, dim=dim, v_dim=v_dim, dtype=torch.bfloat16)
    for plan in plans(problem):
        check("triton", *problem, causal=True, q_offset=20, kv_lengths=ints(170, 99), q_lengths=ints(3, 150), plan=plan)


@pytest.mark.parametrize("splits", [1, 3])
def test_every_option(splits):
    problem = draw(2, 140, heads=4, kv_heads=2, dtype=torch.float16)
    options = {"bias": torch.randn(4, 140, 140, device=DEVICE), "mask": torch.rand(2, 4, 140, 140, device=DEVICE) < 0.7}
    options |= {"sinks": torch.ones(4, device=DEVICE), "alibi_slopes": torch.rand(4, device=DEVICE), "softcap": 4.0}
    options |= {"dropout": 0.2, "dropout_seed": ints(5, dtype=torch.int64)[0], "window": (90, 9)}
    check(
        "triton", *problem, torch.randn(2, 4, 140, device=DEVICE), plan=plans(problem, splits, **options)[0], **options
    )


@pytest.mark.parametrize("splits", [1, 2])
def test_stacked_heads(splits):
    problem, options = draw(2, 17, 150, heads=10, kv_heads=2, dtype=torch.bfloat16), {"window": (70, 0)}
    stacked = [plan for plan in plans(problem, splits, **options) if ":stacked" in plan]
    assert len(stacked) == 2
    for plan in stacked:
        check("triton", *problem, plan=plan, **options)


def test_packed_sequences_are_served_by_default():
    problem = draw(1, 300, dim=96)
    assert headway.explain(*problem[:3], backend="triton").name.count("ampere_") == 2
    check_packed("triton", *problem, (3, 70, 70, 290), (0, 9, 20, 300), causal=True)


@pytest.mark.parametrize("gap", [-200.0, 30.0, 200.0])
@pytest.mark.parametrize("window", [None, (70, 0)])
def test_scores_far_from_the_anchor(gap, window):
    """A row is anchored at its first keys, or at 0 where a window hides those. The later keys score `gap` more."""
    q, k, v, dout = draw(1, 200, heads=1, dtype=torch.bfloat16)
    q[..., 0], k[:, :40, :, 0], k[:, 40:, :, 0] = 8.0, 0.0, gap
    assert headway.explain(q, k, v, backend="triton", window=window).forward.anchored
    check("triton", q, k, v, dout, window=window)


def test_a_nan_key_spoils_no_other_sequence():
    """The rows of dQ's sums that follow a sequence's last are the next one's."""
    q, k, v, dout = draw(2, 70, heads=1)
    clean = run("triton", q, k, v, dout)["dq"][1]
    k[0, 3] = torch.nan
    torch.testing.assert_close(run("triton", q, k, v, dout)["dq"][1], clean)
