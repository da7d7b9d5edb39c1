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
