"""A model that works without `patch()` works within it."""

import contextlib
import warnings
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from headway.compat import _patch
from headway.compat.sdpa import patch
from headway.dense import passes
from tests.compat.harness import DEVICE, assert_close, normal, watching, with_gradients


def wide(size):
    return with_gradients(sdpa, *normal(3, 1, 1, 6, size))


def per_sample_gradients(x):
    return torch.vmap(torch.func.grad(lambda x: sdpa(x, x, x).square().sum()))(x)


def compiled_per_sample_gradients():
    torch.compiler.reset()
    return [torch.compile(per_sample_gradients, backend="aot_eager", fullgraph=True)(normal(2, 2, 6, 8))]


def tangent():
    x, dx = normal(2, 2, 6, 8)
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        return forward_ad.unpack_dual(sdpa(forward_ad.make_dual(x, dx), x, x))


def second_derivative():
    x = normal(1, 2, 6, 8).requires_grad_()
    with sdpa_kernel(SDPBackend.MATH):
        (dx,) = torch.autograd.grad(sdpa(x, x, x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), x)


@torch.inference_mode()
def nested():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 16, batch_first=True, device=DEVICE).eval()
    return layer(torch.nested.nested_tensor([normal(3, 32), normal(5, 32)])).unbind()


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(partial(wide, 640), id="640"),
        pytest.param(partial(wide, 1024), id="1024"),
        pytest.param(lambda: [per_sample_gradients(normal(2, 1, 2, 6, 8))], id="vmap of grad"),
        compiled_per_sample_gradients,
        second_derivative,
        nested,
    ],
)
def test_what_headway_cannot_serve_goes_to_pytorch_with_one_warning(model):
    _patch._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        expected = model()
        with patch():
            assert_close(model(), expected)
            assert_close(model(), expected)
    assert sum("leaves a call to PyTorch" in str(x.message) for x in caught) == 1


def test_a_dual_tensor_is_served():
    expected = tangent()
    with patch(), mock.patch.object(passes, "tangents", wraps=passes.tangents) as tangents:
        assert_close(tangent(), expected)
    assert tangents.call_count == 1


def test_bad_input_gets_pytorchs_error():
    with patch(), pytest.raises(RuntimeError, match="same dtype"):
        sdpa(normal(1, 1, 4, 8), normal(1, 1, 4, 8).double(), normal(1, 1, 4, 8))


@pytest.mark.parametrize(("reentrant", "forward_within"), [(True, True), (False, True), (True, False)])
def test_a_checkpoint_repeats_the_attention_that_it_ran(reentrant, forward_within):
    """The backward is on the other side of the block. With the identity for values, dV follows from the output."""
    q, k, dout = normal(3, 1, 1, 16, 16)
    v = torch.eye(16, device=DEVICE)[None, None].requires_grad_()
    with patch() if forward_within else contextlib.nullcontext():
        out = checkpoint(partial(sdpa, dropout_p=0.5), q, k, v, use_reentrant=reentrant)
    with contextlib.nullcontext() if forward_within else patch():
        out.backward(dout)
    assert_close([v.grad], [out.mT @ dout])
    assert torch.utils.checkpoint.CheckpointFunction.forward.__module__ == "torch.utils.checkpoint"


@pytest.mark.parametrize("kept", [True, False])
def test_selective_checkpointing_can_keep_the_forward(kept):
    operators = [torch.ops.aten.mm.default, *[torch.ops.headway.attention_forward.default] * kept]
    contexts = partial(create_selective_checkpoint_contexts, operators)

    def layer(x):
        return sdpa(x.sin(), x, x, is_causal=True).square()

    x = normal(1, 2, 6, 16)
    with patch(), watching(), mock.patch.object(passes, "forward", wraps=passes.forward) as forwards:
        results = with_gradients(partial(checkpoint, layer, use_reentrant=False, context_fn=contexts), x)
    assert forwards.call_count == (1 if kept else 2)
    assert_close(results, with_gradients(layer, x, dtype=torch.float64))
