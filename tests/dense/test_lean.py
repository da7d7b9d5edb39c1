"""The lean Hopper forward, pinned whatever the planner would take."""

import pytest
import torch

from tests.dense.harness import GPU, draw, ints, on_hopper
from tests.dense.test_scores import normal
from tests.dense.test_short import check_each

LEAN = "hopper_lean_forward"
pytestmark = on_hopper


@pytest.mark.parametrize(("dtype", "parts"), [(torch.bfloat16, 1), (torch.float16, 1), (torch.bfloat16, 2)], ids=str)
def test_lengths_that_end_anywhere(backend, dtype, parts):
    problem = draw(3, 400, 330, heads=2, kv_heads=1, dim=80, v_dim=128, dtype=dtype)
    check_each(LEAN, backend, problem, parts, q_lengths=ints(400, 70, 200), kv_lengths=ints(330, 90, 0))


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (70, 9), "scale": -0.1}, {"window": (200, 0)}])
@pytest.mark.parametrize("kv_len", [120, 700])
def test_strips_that_see_different_keys(backend, kv_len, options):
    check_each(LEAN, backend, draw(1, 420, kv_len, heads=1, dim=96, dtype=torch.bfloat16), **options)


@pytest.mark.parametrize("row", [3, 350, 599])
def test_an_item_is_repeated_where_one_row_overflows_its_anchor(backend, row):
    q, k, v, dout = draw(1, 600, 150, heads=60 if GPU else 1, dim=128, dtype=torch.bfloat16)
    q[..., 0] = k[..., 0] = 0
    q[0, row, ::7, 0], k[0, 141, :, 0] = 8, 400
    check_each(LEAN, backend, (q, k, v, dout))


def test_sinks(backend):
    check_each(LEAN, backend, draw(1, 200, 77, dim=128, dtype=torch.bfloat16), sinks=normal(2) + 4)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_len", [40, 77, 300])
def test_many_items_to_a_program(backend, kv_len):
    check_each(LEAN, backend, draw(2, 4000, kv_len, heads=32, kv_heads=8, dim=128))
