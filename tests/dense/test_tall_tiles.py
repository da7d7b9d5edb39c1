"""The portable kernels' tiles for cards with `mma.sync`, whatever card is here."""

import pytest
import torch

import headway
from headway.dense import passes
from headway.dense.plan.planner import plan
from headway.runtime.card import A100, card_of
from tests.dense.conftest import forget_plans
from tests.dense.harness import assert_accurate, draw, ints, run


@pytest.mark.parametrize("dims", [(8, 64), (32, 64), (32, 128), (64, 128), (128, 32)])
def test_keys_and_values_may_differ_in_width(monkeypatch, dims):
    monkeypatch.setattr(passes, "plan_for", lambda x: plan(x, A100))
    q, v = (torch.empty(2, 4096, 4, dim, dtype=torch.bfloat16, device="meta") for dim in dims)
    chosen = headway.explain(q, q, v, causal=True, backend="triton")
    assert (chosen.backend, max(chosen.width, chosen.v_width)) == ("triton", max(dims))


@pytest.mark.parametrize(("dim", "keys"), [(64, 64), (128, 32)])
def test_they_are_accurate(monkeypatch, request, dim, keys):
    monkeypatch.setattr(passes, "plan_for", lambda x: plan(x, card_of(x.device)._replace(arch=80)))
    request.addfinalizer(forget_plans)
    problem = draw(2, 140, 200, kv_heads=1, dim=dim)
    options = {"window": (150, 0), "q_offset": 60, "kv_lengths": ints(200, 131)}
    pinned = f"portable_forward:128x{keys}/1+portable_dkdv:32x128/1+portable_dq:128x32/2"
    assert_accurate(run("triton", *problem, plan=pinned, **options), *problem, **options)
