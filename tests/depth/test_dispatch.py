"""Attention over depth where something traces, wraps or counts its calls."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import headway
from headway.depth import Norm, attend_block, merge_running_sum
from tests.dense.test_dispatch import WAYS, counts, on_its_way
from tests.depth.checks import every_backend, normals


def phases(x, backend="triton"):
    """`x` has two sources, a running sum and a query."""
    (out,), (lse,), _ = attend_block([x[0], x[1]], x[3, :1], backend=backend)
    return merge_running_sum(out, lse, x[2], x[3, 0], norm=Norm(None, 1e-6), backend=backend)[0]


def draw(seed=0):
    return normals(torch.float32, seed)(4, 3, 16)


@pytest.mark.parametrize("way", WAYS)
def test_a_tangent_is_an_error_and_not_zero(way):
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        WAYS[way](phases, draw())


def test_a_tangent_of_the_outputs_gradient_is_an_error():
    x = draw().requires_grad_()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        phases(x).backward(forward_ad.make_dual(*draw()[:2]))


def test_a_graph_that_was_traced_with_no_backward_has_one():
    x = draw(1).requires_grad_()
    traced, eager = make_fx(lambda x: phases(x))(draw())(x), phases(x)
    torch.testing.assert_close(traced, eager)
    torch.testing.assert_close(*(torch.autograd.grad(out, x, draw(2)[0]) for out in (traced, eager)))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_jit_trace():
    torch.testing.assert_close(
        torch.jit.trace(lambda x: phases(x), draw(), check_trace=False)(draw(1)), phases(draw(1))
    )


@pytest.mark.parametrize("where", ["input", "gradient", "unpack hook"])
def test_wrappers_are_as_plain_tensors(where):
    def results(wrap):
        x = (wrap(draw()) if where == "input" else draw()).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, wrap if where == "unpack hook" else lambda x: x):
            out = phases(x)
        (dx,) = torch.autograd.grad(out, x, wrap(draw(1)[0]) if where == "gradient" else draw(1)[0])
        return out + 0, dx + 0

    torch.testing.assert_close(results(on_its_way), results(lambda x: x))


def test_an_unpack_hook_that_changes_the_dtype_is_an_error():
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, lambda x: x):
        out = phases(draw().requires_grad_())
    with pytest.raises(RuntimeError, match="unpack hook"):
        out.sum().backward()


@every_backend
def test_flops(backend):
    x, products = draw(), 4 * 3 * 2 * 16
    counted = counts(lambda *x: headway.depth_attention(*x, backend=backend), x, x[0, :2].clone())
    assert counted == (4 * products, 8 * products)
