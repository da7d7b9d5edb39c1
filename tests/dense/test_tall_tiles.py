"""The portable kernels' tiles for cards with `mma.sync`, whatever card is here."""

import pytest

from headway.dense import passes
from headway.dense.plan.planner import plan
from headway.runtime.card import card_of
from tests.dense.conftest import forget_plans
from tests.dense.harness import assert_accurate, draw, ints, run


@pytest.mark.parametrize(("dim", "keys"), [(64, 64), (128, 32)])
def test_they_are_accurate(monkeypatch, request, dim, keys):
    monkeypatch.setattr(passes, "plan_for", lambda x: plan(x, card_of(x.device)._replace(arch=80)))
    request.addfinalizer(forget_plans)
    problem = draw(2, 140, 200, kv_heads=1, dim=dim)
    options = {"window": (150, 0), "q_offset": 60, "kv_lengths": ints(200, 131)}
    pinned = f"portable_forward:128x{keys}/1+portable_dkdv:32x128/1+portable_dq:128x32/2"
    assert_accurate(run("triton", *problem, plan=pinned, **options), *problem, **options)
