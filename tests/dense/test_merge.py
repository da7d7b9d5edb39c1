import pytest
import torch

import headway
from headway.dense import merge
from headway.runtime.build import build
from headway.testing.accuracy import Standard
from tests.compiling import TRITONS, compile_all
from tests.dense.harness import DEVICE, HALF
from tests.paged.harness import normal
from tests.paged.test_plans import meta


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "thd"])
def test_three_parts_make_the_whole(layout):
    q, k, v = torch.randn(3, 1, 9, 2, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))

    def attend(keys):
        out, lse = headway.attention(q, k[:, keys], v[:, keys], return_lse=True)
        return {"bshd": (out, lse), "bhsd": (out.transpose(1, 2), lse), "thd": (out[0], lse[0])}[layout]

    parts = [attend(keys) for keys in (slice(0, 1), slice(1, 5), slice(5, 9))]
    merged = headway.merge_attention(*zip(*parts, strict=True), layout=layout)
    torch.testing.assert_close(merged, attend(slice(0, 9)), rtol=0, atol=1e-12)


def test_empty_parts_add_nothing_whatever_they_hold():
    """Row 0 is empty in both parts, and row 1 in the first."""
    outs = torch.tensor([[torch.nan, torch.nan], [0, 3]]).view(2, 2, 1, 1).requires_grad_()
    lses = torch.tensor([[-torch.inf, -torch.inf], [-torch.inf, -200]]).view(2, 1, 2).requires_grad_()
    out, lse = headway.merge_attention(outs, lses, layout="thd")
    assert (out.flatten().tolist(), lse.flatten().tolist()) == ([0, 3], [-torch.inf, -200])
    gradients = torch.autograd.grad((out, lse), (outs, lses), (torch.ones_like(out), torch.ones_like(lse)))
    assert [x.flatten().tolist() for x in gradients] == [[0, 0, 0, 1], [0, 0, 0, 1]]


def test_flash_attns_empty_parts_add_nothing():
    """Row 0 is empty in both parts, row 1 in the first, and row 2 has overflowed in the first."""
    outs = torch.tensor([[0, 0, torch.nan], [0, 3, 3]]).view(2, 3, 1, 1).requires_grad_()
    lses = torch.tensor([[torch.inf] * 3, [-torch.inf, -200, 1]]).view(2, 1, 3).requires_grad_()
    out, lse = headway.merge_attention(outs, lses, layout="thd")
    assert (out.flatten()[:2].tolist(), lse.flatten()[:2].tolist()) == ([0, 3], [-torch.inf, -200])
    assert out[2].isnan()
    gradients = torch.autograd.grad((out, lse), (outs, lses), (torch.ones_like(out), torch.ones_like(lse)))
    assert [x.view(2, 3)[:, :2].tolist() for x in gradients] == [[[0, 0], [0, 1]]] * 2


def test_the_tangent_is_right_in_a_compiled_graph():
    def merge(outs, lses):
        return headway.merge_attention(outs, lses, layout="thd")[0]

    def tangent(function, *given):
        return torch.func.jvp(function, given[:2], given[2:])[1]

    given = [torch.randn(shape) for shape in ((2, 3, 1, 4), (2, 1, 3)) * 2]
    expected = tangent(lambda outs, lses: (outs * lses.softmax(0).mT[..., None]).sum(0), *given)
    torch.testing.assert_close(torch.compile(tangent, backend="aot_eager")(merge, *given), expected)


@pytest.fixture
def kernel_only(monkeypatch):
    monkeypatch.setattr(merge, "_composed", None)


def parts_of(count, shape, layout="bshd", dtype=HALF):
    rows = shape[:-1] if layout == "bhsd" else (*shape[:-3], shape[-2], shape[-3])
    return normal(count, *shape, dtype=dtype), 5 * normal(count, *rows[::-1], seed=1).permute(
        0, *range(len(rows), 0, -1)
    )


def assert_merged(results, outs, lses, layout="bshd"):
    def definition(dtype):
        shares = lses.to(dtype).softmax(0)
        return (outs.to(dtype) * (shares if layout == "bhsd" else shares.mT)[..., None]).sum(0), lses.to(
            dtype
        ).logsumexp(0)

    for x, truth, baseline in zip(results, definition(torch.float64), definition(torch.float32), strict=True):
        assert Standard(truth, [baseline.to(x.dtype)], x.dtype, gradient=False).judge(x).ok


@pytest.mark.parametrize(
    ("count", "shape", "layout", "dtype"),
    [(2, (2, 5, 3, 128), "bshd", HALF), (5, (2, 3, 7, 19), "bhsd", torch.float32), (1, (3, 2, 512), "thd", HALF)],
)
@pytest.mark.usefixtures("kernel_only")
def test_with_no_gradient_it_is_one_kernel(count, shape, layout, dtype):
    outs, lses = parts_of(count, shape, layout, dtype)
    assert_merged(headway.merge_attention(outs, lses, layout=layout), outs, lses, layout)


@pytest.mark.usefixtures("kernel_only")
def test_the_kernel_treats_infinities_and_nan_as_the_operators_do():
    inf, nan = torch.inf, torch.nan
    outs = torch.tensor([[nan, nan, 0, 0, nan, 1, 1], [0, 3, 0, 3, 3, 3, 3]], device=DEVICE)
    lses = torch.tensor([[-inf, -inf, inf, inf, inf, nan, 3e38], [-inf, -200, -inf, -200, 1, -inf, 0]], device=DEVICE)
    out, lse = headway.merge_attention(outs.view(2, 7, 1, 1), lses.view(2, 1, 7), layout="thd")
    expected = torch.tensor([[0, 3, 0, 3, nan, nan, 1], [-inf, -200, -inf, -200, 1, nan, 3e38]], device=DEVICE)
    torch.testing.assert_close(torch.stack([out.flatten(), lse[0]]), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("where", ["a part", "a slice", "every other column", "a part transposed"])
def test_the_output_goes_to_out(where):
    outs, lses = parts_of(2, (1, 4, 4, 16))
    given, buffer = outs.clone(), outs.new_zeros(1, 4, 4, 32)
    places = given[1], buffer[..., 3:19], buffer[..., ::2], given[0].transpose(1, 2)
    out = dict(zip(("a part", "a slice", "every other column", "a part transposed"), places, strict=True))[where]
    results = headway.merge_attention(given, lses, out=out)
    assert results[0] is out and buffer.count_nonzero() <= out.numel()
    assert_merged(results, outs, lses)


def test_a_gradient_flows_through_out():
    outs, lses = parts_of(2, (1, 4, 4, 16), dtype=torch.float32)
    out = torch.empty_like(outs[0])
    headway.merge_attention(outs.requires_grad_(), lses, out=out)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), outs)[0][..., 0], lses.softmax(0).mT)


@pytest.mark.parametrize(("count", "shape"), [(33, (1, 2, 2, 4)), (2, (1, 2, 2, 600))])
def test_what_the_kernel_does_not_take_is_merged_too(count, shape):
    outs, lses = parts_of(count, shape)
    assert_merged(headway.merge_attention(outs, lses), outs, lses)


def test_a_wrong_out_is_named():
    outs, lses = parts_of(2, (1, 4, 4, 16))
    with pytest.raises(ValueError, match=r"out must have shape \(1, 4, 4, 16\)"):
        headway.merge_attention(outs, lses, out=outs[0, 0])
    with pytest.raises(ValueError, match="out must not be an expanded tensor"):
        headway.merge_attention(outs, lses, out=outs[0, :, :1].clone().expand(1, 4, 4, 16))
    with pytest.raises(ValueError, match="out must not have axes that overlap"):
        headway.merge_attention(outs, lses, out=outs.new_zeros(1, 4, 40).unfold(-1, 16, 8))


def launches():
    for count in (2, 32):
        tensors = dict.fromkeys([*(f"outs[{i}]" for i in range(count)), "out"], meta(torch.bfloat16, 99, 32, 128))
        tensors |= dict.fromkeys([*(f"lses[{i}]" for i in range(count)), "lse"], meta(torch.float32, 32, 99))
        launch = merge.launch_for(tensors, "thd")
        assert build(launch.variant, 90).asm["ptx"].count("ld.global.v4") == count
        yield str(count), launch, 90


@pytest.mark.parametrize("triton", TRITONS)
def test_the_kernel_compiles_and_fits(triton):
    assert not any(cost.spilled_bytes for cost in compile_all(launches, triton).values())
