"""The Hopper backward's pairs of tiles, and the order in which it then visits their rows."""

import pytest
import torch

import headway
from headway.dense import passes
from headway.dense.plan.planner import plan
from headway.runtime.card import Card
from tests.dense.conftest import forget_plans
from tests.dense.harness import check, draw, on_hopper

# So little L2 that any rows crowd it, and so few SMs that most heads are not in the tail.
CRAMPED, PLAN = Card(90, 2, 227 << 10, 1 << 10), "hopper_backward:64x128/1"
BANDS = [{"causal": True}, {"window": (255, 0)}, {"window": (300, 0), "q_offset": 30}]


@on_hopper
@pytest.mark.parametrize("band", BANDS, ids=str)
def test_they_are_accurate(backend, band, monkeypatch, request):
    monkeypatch.setattr(passes, "plan_for", lambda problem: plan(problem, CRAMPED))
    forget_plans()
    request.addfinalizer(forget_plans)
    problem = draw(1, 700, heads=2, dim=72, dtype=torch.bfloat16)
    (tiling,) = headway.explain(*problem[:3], plan=PLAN, **band).backward
    assert tiling.pairs and tiling.paired_heads
    check(backend, *problem, plan=PLAN, **band)


def test_the_trace_shows_a_pairs_short_tile_going_forwards():
    q = torch.empty(1, 512, 2, 128, dtype=torch.bfloat16, device="meta")
    trace = headway.trace(q, q, q, causal=True, pass_name="dkdv", card=CRAMPED, plan=PLAN)
    firsts = [[tile.q[0] for tile in trace.program(i).tiles] for i in (1, 2)]
    assert firsts == [[448, 384, 320, 256, 192, 128], [256, 320, 384, 448]]
