"""The drop-ins' rule for a bias: only -inf hides a key, and the dtype's minimum is added like any other value."""

import pytest
import torch

import headway
from headway.dense import untaped
from headway.dense.api import attend
from tests.dense.harness import DEVICE, HALF, KERNELS, draw, every_backend


def _bias(dtype, rows, keys):
    """Three rows of the minimum, one of -inf, one with both, and others in which the minimum pads."""
    bias = torch.zeros(rows, keys, dtype=dtype, device=DEVICE)
    bias[:3] = bias[4] = bias[5:, ::2] = torch.finfo(dtype).min
    bias[3] = bias[4, :70] = -torch.inf
    return bias


def _added(q, k, v, bias):
    s = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5 + bias
    empty = (bias == -torch.inf).all(-1, keepdim=True)
    return torch.einsum("bhqk,bkhd->bqhd", s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0), v)


def _compare(call, dtype, keys=140):
    q, k, v, dout = draw(1, 20, keys, heads=1, dim=16)
    ours = [x.requires_grad_() for x in (q, k, v, _bias(dtype, 20, keys))]
    plain = [x.detach().float().requires_grad_() for x in ours]
    out, expected = call(*ours[:3], bias=ours[3], finite_minimum=True), _added(*plain)
    results = out, *torch.autograd.grad(out, ours, dout)
    for x, truth in zip(results, (expected, *torch.autograd.grad(expected, plain, dout.float())), strict=True):
        assert (x.float() - truth).abs().max() <= 4 * torch.finfo(HALF).eps * truth.abs().max()


@every_backend
@pytest.mark.parametrize("dtype", [HALF, torch.float32], ids=str)
def test_the_minimum_is_added_in_both_passes(backend, dtype):
    _compare(lambda *x, **options: attend(*x, **options, backend=backend), dtype)


def test_the_operators_carry_the_rule():
    _compare(torch.compile(attend, backend="aot_eager", fullgraph=True), torch.float32)


@pytest.mark.parametrize("backend", KERNELS)
def test_a_split_forward_adds_it_too(backend):
    q, k, v, _ = draw(1, 20, 600, heads=1, dim=16)
    bias = _bias(torch.float32, 20, 600)
    plan = headway.explain(q, k, v, bias=bias, backend=backend).forward._replace(splits=2).name
    _compare(lambda *x, **options: attend(*x, **options, backend=backend, plan=plan), bias.dtype, 600)


def test_the_passes_without_autograd_take_it():
    q, k, v, dout = draw(1, 20, 140, heads=1, dim=16, dtype=torch.float32)
    bias = _bias(torch.float32, 20, 140)
    out, lse = untaped.forward(True, q, k, v, bias=bias)
    expected = _added(q, k, v.requires_grad_(), bias)
    torch.testing.assert_close(out, expected)
    dv = untaped.backward(True, dout, q, k, v, out, lse, bias=bias)[2]
    torch.testing.assert_close(dv, torch.autograd.grad(expected, v, dout)[0])


def test_public_calls_do_not_take_it():
    for call in (headway.attention, headway.explain, headway.functional.forward):
        with pytest.raises(TypeError, match="finite_minimum"):
            call(*draw(1, 4)[:3], finite_minimum=True)
