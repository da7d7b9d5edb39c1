"""Writing the output to the caller's tensor."""

import functools

import pytest
import torch

import headway
from tests.paged.harness import BACKENDS, draw


def call_of(backend, packed, function=headway.paged_attention):
    case = draw([600, 9], queries=[3, 1] if packed else 2, kv_heads=1)
    q, bounds = case.packed() if packed else (case.q, None)
    tensors = q, case.k_cache, case.v_cache, case.lengths
    return functools.partial(function, *tensors, block_table=case.table, cu_seqlens_q=bounds, backend=backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("columns", [slice(32), slice(1, 33), slice(None, None, 2)])
def test_it_fills_a_slice_and_nothing_else(backend, packed, columns):
    call = call_of(backend, packed)
    expected = call()
    buffer = expected.new_full((*expected.shape[:-1], 64), 7)
    out = buffer[..., columns]
    assert call(out=out) is out and torch.equal(out, expected)
    assert (buffer == 7).sum() == out.numel()


def test_a_compiled_call_fills_it():
    torch.compiler.reset()
    compiled = torch.compile(headway.paged_attention, fullgraph=True, backend="aot_eager")
    expected = call_of(None, True)()
    out = torch.empty_like(expected)
    call_of(None, True, compiled)(out=out)
    assert torch.equal(out, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_autograd_learns_of_the_write(backend):
    call = call_of(backend, False)
    out = call()
    loss = (out * torch.ones_like(out, requires_grad=True)).sum()
    call(out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_it_must_not_be_an_input():
    call = call_of(None, False)
    with pytest.raises(ValueError, match="out must not share memory with q"):
        call(out=call.args[0])
