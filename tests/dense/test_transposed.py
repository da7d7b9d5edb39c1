"""The drop-ins' way in for `[B, H, L, D]` views of tensors that are stored as `[B, L, H, D]`."""

import pytest
import torch

from headway.dense.api import attention_transposed
from tests.dense.harness import DEVICE, assert_accurate, draw, every_backend


@every_backend
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("dim", "v_dim"), [(64, 32), (19, 19)])
def test_results_are_right_and_stored_rows_first(backend, masked, dim, v_dim):
    problem = draw(2, 40, 70, heads=4, kv_heads=2, dim=dim, v_dim=v_dim)
    options = {"causal": True} | ({"mask": torch.arange(70, device=DEVICE) % 3 > 0} if masked else {})
    *leaves, dout = (x.transpose(1, 2).requires_grad_() for x in problem)
    out = attention_transposed(*leaves, backend=backend, **options)
    found = zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, leaves, dout)), strict=True)
    results = {name: x.detach().transpose(1, 2) for name, x in found}
    assert all(x.is_contiguous() for x in results.values())
    assert_accurate(results, *problem, **options)
