import pytest
import torch

import headway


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
