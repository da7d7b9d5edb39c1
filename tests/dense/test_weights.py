"""Rows whose weights are hard to round, to sum or to keep in range."""

import pytest
import torch

import headway
from tests.dense.harness import (
    DEVICE,
    GPU,
    HALF,
    assert_accurate,
    draw,
    every_backend,
    every_kernel,
    every_plain_backend,
    every_plain_kernel,
    ints,
    on_hopper,
    recovered_keep,
    run,
)

ANCHORED = pytest.mark.parametrize(
    ("dim", "forward"),
    [
        (64, "hopper_forward:256x64"),
        (128, "hopper_forward:128x128"),
        (128, "hopper_lean_forward:128x64"),
        (64, "hopper_short_forward:64x64"),
    ],
)


def scored(added, rows=70, heads=1, dim=64, dtype=torch.bfloat16):
    """A problem at scale 1 in which every row gives key `j` the score `added[j]`."""
    q, k, v, dout = draw(1, rows, len(added), heads, dim=dim, dtype=dtype)
    q, k = torch.zeros_like(q), torch.zeros_like(k)
    q[..., 0], k[..., 0] = 1, added.to(DEVICE)[:, None]
    return q, k, v, dout


def in_parts(count, backend, q, k, v, **options):
    return headway.explain(q, k, v, backend=backend, **options).forward._replace(splits=count, rounds=1).name


@on_hopper
@ANCHORED
@pytest.mark.parametrize(
    ("repeats", "gap", "options"),
    [
        (slice(128, None), 30, {}),
        (slice(128, None), 12, {"causal": True}),
        (slice(131, None, 3), 30, {"window": (505, 0)}),
        (slice(201, 238), 30, {}),
        (slice(140, None, 131), 30, {}),
    ],
    ids=str,
)
def test_a_repeated_token_gives_its_value(backend, dim, forward, repeats, gap, options):
    """Its weights are all rounded alike, and by a different amount in each row."""
    q, k, v, dout = scored(torch.zeros(512), dim=dim)
    k[:, repeats, :, 0] = gap
    q[0, :, 0, 0] = torch.linspace(0.8, 1.3, 70)
    v[:, repeats] = value = 1 + v[:, :1].abs()
    results = run(backend, q, k, v, dout, scale=1.0, plan=f"{forward}/1", **options)
    assert torch.equal(results["out"], value.expand_as(dout))
    assert results["dq"].abs().max() < 1e-3
    assert_accurate(results, q, k, v, dout, scale=1.0, **options)


@on_hopper
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("gap", [6, 14, 70])
def test_dropout_beside_an_anchor(backend, dtype, gap):
    """Two neighbouring keys outweigh the anchor. Rows keep either, both or neither, and each is judged by itself."""
    q, k, v, dout = scored(torch.tensor([0.0] * 200 + [gap, gap - 0.5] + [0.0] * 190), rows=40, dtype=dtype)
    q[0, :, 0, 0] = torch.linspace(0.8, 1.3, 40)
    options = {"scale": 1.0, "dropout": 0.5, "dropout_seed": ints(7, dtype=torch.int64)}
    assert headway.explain(q, k, v, backend=backend, **options).forward.anchored
    results = run(backend, q, k, v, dout, plan="hopper_forward:128x128/1", **options)
    assert_accurate(results, q, k, v, dout, **options)
    keep = recovered_keep(1, 1, 40, 392, dropout=0.5, dropout_seed=options["dropout_seed"])
    assert len(keep[0, 0, :, 200:202].unique(dim=0)) == 4
    for row in (slice(i, i + 1) for i in range(40)):
        assert_accurate({"out": results["out"][:, row]}, q[:, row], k, v, None, keep=keep[:, :, row], **options)


@on_hopper
@ANCHORED
def test_a_row_with_one_key_gives_its_value(backend, dim, forward):
    """Most such rows see none of their tile's first keys, and so have no anchor of their own."""
    q, k, v, _ = draw(1, 200, heads=1, dim=dim, dtype=torch.bfloat16)
    assert torch.equal(headway.attention(q, k, v, window=(0, 0), backend=backend, plan=f"{forward}/1"), v)


@on_hopper
@ANCHORED
def test_an_overflow_changes_no_other_head(backend, dim, forward):
    q, k, v, _ = draw(*((9, 1100, 700, 16) if GPU else (3, 70, 300, 2)), dim=dim, dtype=torch.bfloat16)
    options = {"backend": backend, "plan": f"{forward}/1", "q_lengths": ints(*[q.shape[1] - 1] * len(q))}
    q[..., 0], k[..., 0] = dim**0.5, 0
    before = headway.attention(q, k, v, **options)
    k[0, :128, 0, 0] = k[-1, :128, -1, 0] = -70
    after = [headway.attention(q, k, v, **options) for _ in range(20 if GPU else 2)]
    assert all(torch.equal(x, after[0]) for x in after)
    assert_accurate({"out": after[0]}, q, k, v, None, q_lengths=options["q_lengths"])
    before[0, :, 0], before[-1, :, -1] = after[0][0, :, 0], after[0][-1, :, -1]
    assert torch.equal(before, after[0])


@on_hopper
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (400, 0)}], ids=str)
def test_an_overflow_that_a_later_key_hides(backend, options):
    """The sum of the weights stays finite, and the last tile shrinks it, but their product with V does not."""
    q, k, v, _ = scored((torch.arange(500) == 300) * 84.0 + (torch.arange(500) == 499) * 86, rows=1)
    v[:, 300] = 1e4
    out = headway.attention(q, k, v, scale=1.0, backend=backend, plan="hopper_forward:256x64/1", **options)
    assert_accurate({"out": out}, q, k, v, None, scale=1.0, **options)


@every_plain_kernel
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("value", [300.0, 61000.0])
def test_equal_huge_scores_give_the_mean(backend, parts, value):
    q, k, v, _ = draw(1, 130, 330, heads=1, dtype=torch.bfloat16 if backend == "hopper" else HALF)
    q, k = torch.full_like(q, value), torch.full_like(k, value)
    out = headway.attention(q, k, v, backend=backend, plan=in_parts(parts, backend, q, k, v))
    assert_accurate({"out": out}, q * 0, k, v, None)


@pytest.mark.parametrize(("backend", "parts"), [("triton", 1), ("triton", 3), ("reference", None)])
def test_equal_huge_scores_in_float32(backend, parts):
    q, k, v, dout = draw(1, 130, heads=1, dtype=torch.float32)
    q, k = torch.full_like(q, 133120), torch.full_like(k, 133120)
    results = run(backend, q, k, v, dout, plan=parts and in_parts(parts, backend, q, k, v))
    torch.testing.assert_close(results["out"], v.mean(1, keepdim=True).expand_as(v))
    torch.testing.assert_close(results["dv"], dout.mean(1, keepdim=True).expand_as(v))


@every_backend
@pytest.mark.parametrize("kind", ["tiles", "float32 and a sink", "parts"])
def test_nan_beside_a_bias_is_seen(backend, kind):
    q, k, v, _ = draw(2, 70, 200, heads=1, dtype=torch.bfloat16 if backend == "hopper" else HALF)
    q[0, 3] = k[1] = torch.nan
    options = {"bias": torch.zeros(70, 200, dtype=q.dtype, device=DEVICE)}
    if kind == "float32 and a sink":
        options = {"bias": options["bias"].float(), "sinks": torch.ones(1, device=DEVICE)}
    if backend != "reference":
        options["plan"] = in_parts(2 if kind == "parts" else 1, backend, q, k, v, **options)
    out, lse = headway.attention(q, k, v, return_lse=True, backend=backend, **options)
    spoilt = torch.zeros(2, 70, dtype=torch.bool, device=DEVICE)
    spoilt[0, 3] = spoilt[1] = True
    assert torch.equal(out.isnan().all(-1)[..., 0], spoilt) and torch.equal(lse.isnan()[:, 0], spoilt)


@every_plain_backend
def test_one_nan_key_reaches_every_gradient_of_its_head(backend):
    q, k, v, dout = draw(1, 70, 200, heads=1, dim=32)
    k[0, 150] = torch.nan
    assert all(x.isnan().all() for x in run(backend, q, k, v, dout).values())


@every_kernel
def test_a_nan_descale_is_seen(backend):
    q, k, v = (x.to(torch.float8_e4m3fn) for x in draw(1, 9, 70, heads=1)[:3])
    nan = ints(2**31 - 1).view(torch.float32)
    assert headway.attention(q, k, v, q_descale=nan, backend=backend).isnan().all()


@on_hopper
@pytest.mark.parametrize("sink", [0, 1000, -1])
def test_a_tail_behind_a_sink_keeps_its_weight_in_fp8(backend, sink):
    """V's first column is 1, and its others show the tail alone. Only the sink's own tile of 128 keys may be lost."""
    keys = 131072 if GPU else 8192
    added = torch.randn(keys, generator=torch.Generator().manual_seed(0)) / 2
    added[sink] = 13
    q, k, v, _ = scored(added, rows=5, dim=128, dtype=torch.float32)
    v += 2
    v[..., 0], v[:, sink, :, 1:] = 1, 0
    q, k, v = (x.to(torch.float8_e4m3fn) for x in (q, k, v))
    truth = headway.attention(q.cpu().double(), k.cpu().double(), v.cpu().double(), scale=1.0, backend="reference")
    for parts in (1, 4):
        options = {"backend": backend, "plan": f"hopper_forward:192x128/{parts}", "out_dtype": torch.float16}
        errors = (headway.attention(q, k, v, scale=1.0, **options).cpu() / truth - 1).abs()
        assert errors[..., 0].max() <= 2**-9 and errors.max() <= 128 / keys + 2**-7
