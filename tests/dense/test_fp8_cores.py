"""The Hopper forward on the fp8 tensor cores, which serves the fp8 calls that return no LSE."""

import pytest
import torch

import headway
from tests.dense.harness import DEVICE, GPU, assert_accurate, draw, ints, on_hopper, standards_for

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
pytestmark = on_hopper


def draw_fp8(*sizes, dtype=E4M3, **more):
    return [x.to(dtype) for x in draw(*sizes, **more)[:3]]


def check(backend, q, k, v, hidden=None, groups=None, splits=1, **options):
    """The kernel gets the `hidden` keys as NaN."""
    tiling = headway.explain(q, k, v, backend=backend, **options).candidates[0].partition(":")[2]
    rows, keys = tiling.removesuffix("/1").split("x")
    plan = f"hopper_forward:{64 * groups if groups else rows}x{keys}/{splits}"
    given = [x if hidden is None else x.view(torch.uint8).masked_fill(hidden, 255).view(x.dtype) for x in (k, v)]
    out = headway.attention(q, *given, backend=backend, plan=plan, **options)
    assert_accurate({"out": out}, q, k, v, None, **options)


@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim", "groups"),
    [(E4M3, 128, 128, 3), (E5M2, 24, 24, 2), (E4M3, 64, 40, 3), (E4M3, 192, 256, 2), (E5M2, 512, 512, 1)],
    ids=str,
)
def test_each_shape_of_kernel_with_descales_of_either_sign(backend, dtype, dim, v_dim, groups):
    q, k, v = draw_fp8(2, 200, 300, 4, 2, dim, v_dim, dtype=dtype)
    factors = torch.tensor([[1.5, -0.7], [0.0, 0.9]], device=DEVICE)
    lengths = ints(300, 131)
    hidden = (torch.arange(300, device=DEVICE) >= lengths[:, None])[:, :, None, None]
    descales = {"q_descale": factors, "k_descale": factors[0, 1:], "v_descale": factors.flip(0)[:, 1:]}
    check(backend, q, k, v, hidden, groups, kv_lengths=lengths, q_lengths=ints(190, 200), **descales)


def test_every_option_in_parts(backend):
    q, k, v = draw_fp8(1, 150, 400, kv_heads=1)
    values = torch.randn(150, 400, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    options = {"mask": values > -1, "bias": values, "softcap": 9.0, "sinks": values[0, :2], "window": (300, 0)}
    options |= {"alibi_slopes": values[1, :2] / 99, "dropout": 0.2, "dropout_seed": ints(1, dtype=torch.int64)}
    check(backend, q, k, v.mT.contiguous().mT, splits=2, out_dtype=torch.float16, **options)


def test_packed_sequences(backend):
    (q, k, v), starts = draw_fp8(1, 500, dim=128), (3, 140, 140, 269, 490)
    cu = ints(*starts)
    out = headway.attention_varlen(q[0], k[0], v[0], cu, cu, causal=True, backend=backend)[None]
    for rows in map(slice, starts, starts[1:]):
        assert_accurate({"out": out[:, rows]}, q[:, rows], k[:, rows], v[:, rows], None, causal=True)
    assert not out[:, :3].any() and not out[:, 490:].any()


def test_a_long_sum_keeps_growing(backend):
    """With equal weights on values of one sign, a sum kept in the tensor cores would fall short."""
    q, k, v = draw_fp8(1, 64, 2**18 if GPU else 2**10, 1, dim=128)
    q, v = torch.zeros_like(q), v.float().abs().to(E4M3)
    out = headway.attention(q, k, v, backend=backend, plan="hopper_forward:192x128/1")
    torch.testing.assert_close(out.float(), v.float().mean(1, keepdim=True).expand_as(out), rtol=2**-7, atol=0)


def test_one_huge_score_gives_its_value(backend):
    q, k, v = draw_fp8(1, 130, 200, 1, dtype=E5M2)
    q, k = torch.full_like(q, 2.0**14), k.float().index_fill(1, ints(77, dtype=torch.int64), 2.0**14).to(E5M2)
    out = headway.attention(q, k, v, backend=backend, plan="hopper_forward:128x128/1")
    assert torch.equal(out, v[:, 77:78].to(out.dtype).expand_as(out))
    assert standards_for(q, k, v, None)["out"].judge(out.transpose(1, 2)).ok


def test_the_lse_is_refused(backend):
    with pytest.raises(ValueError, match="too coarse for the LSE"):
        headway.attention(*draw_fp8(1, 20), backend=backend, return_lse=True)
