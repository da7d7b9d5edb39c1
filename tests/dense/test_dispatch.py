"""Calls that are traced, counted or differentiated in ways that the plain eager path never sees."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import headway
from headway.compat.sdpa import scaled_dot_product_attention as sdpa
from tests.dense.harness import DEVICE, assert_accurate, draw, every_backend, ints


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def with_a_dual(call, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(forward_ad.make_dual(x, x))).tangent


WAYS = {
    "dual": with_a_dual,
    "compiled jvp": lambda call, x: compiled(lambda x: torch.func.jvp(call, (x,), (x,)))(x),
    "whole compiled jvp": lambda call, x: compiled(lambda x: torch.func.jvp(call, (x,), (x,)), fullgraph=True)(x),
    "dual made in a graph": lambda call, x: compiled(with_a_dual)(call, x),
    "dual given to a graph": lambda call, x: with_a_dual(compiled(call), x),
    "jvp of vmap": lambda call, x: torch.func.jvp(torch.vmap(call), (x[None],), (x[None],)),
    "vmap of jvp": lambda call, x: torch.vmap(lambda x: torch.func.jvp(call, (x,), (x,)))(x[None]),
    "dual given to vmap": lambda call, x: with_a_dual(torch.vmap(call), x[None]),
    "jvp of per-sample gradients": lambda call, x: torch.func.jvp(
        torch.vmap(torch.func.grad(lambda x: call(x).sum())), (x[None],), (x[None],)
    ),
    "hessian": lambda call, x: torch.func.hessian(lambda y: call(x * y).sum())(x.new_ones(())),
    "jvp of a traced graph": lambda call, x: torch.func.jvp(make_fx(lambda x: call(x))(x), (x,), (x,)),
}


@pytest.mark.parametrize("way", [way for way in WAYS if "traced" not in way])  # that holds attention's own operator
def test_a_tangent_without_autograd_is_an_error_and_not_zero(way):
    def call(x):
        return headway.functional.forward(x, x, x)[0]

    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        WAYS[way](call, draw(1, 6, dim=16)[0])


def on_its_way(x):
    """A wrapper with no memory of its own, as collectives return."""
    wrapper = AsyncCollectiveTensor(x.detach())
    wrapper.completed = True
    return wrapper


@every_backend
@pytest.mark.parametrize("name", ["dout", "out", "lse", "dlse", "dq"])
def test_functional_takes_a_wrapper_anywhere(backend, name):
    q, k, v, dout = draw(1, 20, dim=16)
    out, lse = headway.functional.forward(q, k, v, backend=backend)
    given = {"dout": dout, "out": out, "lse": lse, "dlse": torch.zeros_like(lse), "dq": torch.empty_like(q)}
    headway.functional.backward(q=q, k=k, v=v, backend=backend, **given | {name: on_its_way(given[name])})
    assert_accurate({"dq": given["dq"]}, q, k, v, dout)


@every_backend
@pytest.mark.parametrize("axes", [1, 3, 4], ids=["lengths", "lse", "operands"])
def test_an_unpack_hook_may_return_a_wrapper(backend, axes):
    q, k, v, dout = draw(1, 20, dim=16)
    options = {"kv_lengths": ints(15)} if axes == 1 else {}
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: on_its_way(x) if x.ndim == axes else x):
        out = headway.attention(q.requires_grad_(), k, v, backend=backend, **options)
    assert_accurate({"dq": torch.autograd.grad(out, q, dout)[0]}, q, k, v, dout, **options)


def test_an_unpack_hook_that_changes_the_dtype_is_an_error():
    q, k, v, dout = draw(1, 20, dim=16, dtype=torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, lambda x: x):
        out = headway.attention(q.requires_grad_(), k, v)
    with pytest.raises(RuntimeError, match="unpack hook"):
        out.backward(dout)


def counts(call, *tensors):
    with FlopCounterMode(display=False) as forward:
        out = call(*(x.requires_grad_() for x in tensors))
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


def test_flops_are_counted_as_pytorch_counts_its_own():
    assert counts(sdpa, *torch.empty(3, 1, 12, 64, 64, device="meta")) == (12_582_912, 31_457_280)
    q, k, v, _ = draw(2, 5, 7, heads=4, kv_heads=2, dim=16, v_dim=8)
    pairs = 2 * 4 * 5 * 7
    assert counts(headway.attention, q, k, v) == (2 * pairs * 24, 2 * pairs * 64)


def test_flops_of_a_packed_call_stay_within_its_sequences():
    q, k, v, _ = (x[0] for x in draw(1, 10, dim=16))
    pairs, cu = 2 * (3 * 6 + 7 * 4), (ints(0, 3, 10), ints(0, 6, 10))
    assert counts(lambda *x: headway.attention_varlen(*x, *cu), q, k, v) == (4 * pairs * 16, 10 * pairs * 16)


def _hints(x, ids):
    cu = torch.stack([ids[0], (ids == 0).sum(), (ids >= 0).sum()])
    longest = cu.diff().max().item()
    return headway.attention_varlen(x, x, x, cu, cu, max_seqlen_q=longest, max_seqlen_k=longest)


def _band(x, ids):
    n = ids.sum().item()
    return headway.attention(x[None], x[None], x[None], window=(n, 0), q_offset=n - 4)


def _documents(x, ids):
    cu = torch.nn.functional.pad(ids.diff(), (1, 1), value=1).nonzero()[:, 0]
    return headway.attention_varlen(x, x, x, cu, cu)


def _kept_tokens(x, ids):
    kept = x[ids == 0][None]
    return headway.attention(x[None], kept, kept, bias=x[:, 0, :1])


def _kept_tokens_in_the_drop_in(x, ids):
    kept = x[ids == 0][None].transpose(1, 2)
    return sdpa(kept, kept, kept, kept[0, 0, :, 0] < 9)


@pytest.mark.parametrize("call", [_hints, _band, _documents, _kept_tokens, _kept_tokens_in_the_drop_in])
@torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_data_make_one_graph(call):
    x, graph = draw(1, 10, dim=16)[0][0], compiled(call, fullgraph=True)
    for i, first in enumerate((4, 7)):
        ids = (torch.arange(10, device=DEVICE) >= first).long()
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            torch.testing.assert_close(graph(x, ids), call(x, ids))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "make",
    [lambda x: headway.Mask.from_segments(x, x), lambda x: headway.Mask.from_ranges(x, x + 9)],
    ids=["segments", "ranges"],
)
def test_a_mask_is_exported_for_lengths_on_both_sides_of_a_block(make, strict):
    class Model(torch.nn.Module):
        def forward(self, x, ids):
            return headway.attention(x, x, x, mask=make(ids))

    def inputs(n):
        return draw(2, n, heads=1, dim=16)[0], torch.arange(2 * n, device=DEVICE).view(2, n) // 50

    length = {1: torch.export.Dim("length", min=2, max=1024)}
    graph = torch.export.export(Model(), inputs(200), dynamic_shapes=(length, length), strict=strict).module()
    for n in (2, 128, 129):
        torch.testing.assert_close(graph(*inputs(n)), Model()(*inputs(n)))
