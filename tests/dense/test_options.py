"""Every option against float64, forward and backward, on every back end."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import headway
from tests.dense.harness import (
    DEVICE,
    GPU,
    HALF,
    assert_accurate,
    check,
    check_packed,
    differentiate,
    draw,
    every_backend,
    every_plain_backend,
    every_plain_kernel,
    ints,
    run,
    visibility,
)


@every_plain_backend
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "q_offset": 0},
        {"causal": True, "q_offset": -70},
        {"causal": True, "q_offset": 127},
        {"window": (40, None), "causal": True},
        {"window": (150, 30)},
        {"window": (0, 0)},
        {"window": (None, 5)},
        {"window": (3, None), "q_offset": 250},
        {"window": (2**70, 2**70)},
        {"scale": 0.3},
    ],
    ids=str,
)
def test_masks(backend, options):
    truth = {"window": None} if options.get("window") == (2**70, 2**70) else options
    problem = draw(1, 200, 330)
    assert_accurate(run(backend, *problem, **options), *problem, **truth)


@every_plain_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("dim", [32, 128, 256])
def test_dtypes(backend, dtype, dim):
    if (backend, dtype, dim) == ("hopper", torch.float32, 256) or (backend, dtype, GPU) == (
        "triton",
        torch.bfloat16,
        False,
    ):
        with pytest.raises(ValueError, match=f"backend='{backend}' cannot serve"):
            run(backend, *draw(dim=dim, dtype=dtype))
    else:
        check(backend, *draw(1, 400 if GPU else 70, dim=dim, dtype=dtype), causal=True)


def test_float64_passes_gradcheck():
    inputs = [x.requires_grad_() for x in draw(2, 5, 7, heads=2, kv_heads=1, dim=3, v_dim=2, dtype=torch.float64)[:3]]
    options = {"causal": True, "q_offset": 1, "kv_lengths": ints(4, 7), "return_lse": True, "backend": "reference"}
    assert torch.autograd.gradcheck(lambda *qkv: headway.attention(*qkv, **options), inputs)


@every_backend
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_heads(backend, kv_heads):
    check(backend, *draw(2, 70, 140, heads=4, kv_heads=kv_heads), causal=True)


@every_plain_backend
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_lengths_and_offsets(backend, dtype):
    q_lengths, kv_lengths = ints(70, 0, 33, 64, dtype=dtype), ints(200, 90, 0, 128, dtype=dtype)
    problem = draw(4, 70, 200, heads=1)
    check(backend, *problem, q_lengths=q_lengths, kv_lengths=kv_lengths)
    check(backend, *problem, q_lengths=q_lengths, kv_lengths=kv_lengths, causal=True, q_offset=kv_lengths - 70)


@every_plain_kernel
def test_a_band_that_ends_at_each_place_beside_a_tiles_corner(backend):
    """One key too many in a tile's corner is too small an error for the rule. Here every result is an exact count."""
    options = {"window": (128, 64), "q_offset": ints(126, 127, 128, 129, 130)}
    q, k = (torch.full((5, n, 1, 16), x, dtype=torch.float16, device=DEVICE) for n, x in ((128, 0), (320, 1)))
    seen = visibility(128, 320, **options)(torch.arange(128, device=DEVICE)[:, None], torch.arange(320, device=DEVICE))
    options |= {"scale": 1.0, "backend": backend}
    _, lse = headway.functional.forward(q, k, k, **options)
    assert torch.equal(lse.exp().round().long(), seen.sum(3))
    dq, _, dv = headway.functional.backward(q + 1, q, k, k / 16, q, lse * 0, **options)  # every P and dS is 1
    assert torch.equal(dq[..., 0].mT.long(), seen.sum(3)) and torch.equal(dv[..., 0].mT.long(), seen.sum(2))


@every_backend
def test_lengths_do_not_move_the_diagonal(backend):
    check(backend, *draw(2, 140, heads=1), kv_lengths=ints(50, 139), causal=True)


@every_plain_backend
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_lengths_and_offsets_out_of_range_are_clamped(backend, dtype):
    problem, limits = draw(3, 70, heads=1), torch.iinfo(dtype)
    wild = ints(limits.min, limits.max, -1, dtype=dtype)
    results = run(backend, *problem, q_lengths=wild.flip(0), kv_lengths=wild, causal=True, q_offset=wild)
    assert_accurate(results, *problem, kv_lengths=ints(0, 70, 0))


@every_backend
def test_strided_lengths(backend):
    check(backend, *draw(2, 70, heads=1), kv_lengths=ints(5, 0, 66, 0)[::2])


@every_backend
def test_heads_first_layout(backend):
    problem = draw(2, 70, 140, heads=4, kv_heads=2)
    results = run(backend, *(x.transpose(1, 2).contiguous() for x in problem), layout="bhsd", causal=True)
    assert all(x.is_contiguous() for x in results.values())
    assert_accurate({n: x if n == "lse" else x.transpose(1, 2) for n, x in results.items()}, *problem, causal=True)


@every_plain_backend
@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window": (20, 3)}, {"causal": True, "q_offset": 0}], ids=str
)
def test_packed(backend, options):
    problem = draw(1, 300, 330, heads=2, kv_heads=1)
    check_packed(backend, *problem, [0, 1, 131, 131, 200, 300], [0, 70, 200, 210, 210, 330], **options)


@every_backend
def test_packed_with_lengths_and_offsets(backend):
    options = {"q_lengths": ints(60, 500), "kv_lengths": ints(3, 70), "q_offset": ints(0, 9), "causal": True}
    check_packed(backend, *draw(1, 150, heads=1), [0, 70, 150], [0, 10, 150], **options)


@every_backend
@pytest.mark.parametrize("hint", [0, 1, 10**6])
def test_wrong_hints_change_nothing(backend, hint):
    hints = {"max_seqlen_q": hint, "max_seqlen_k": hint}
    check_packed(backend, *draw(1, 150, heads=1), [0, 140, 150], [0, 140, 150], hints, causal=True)


@every_plain_backend
@pytest.mark.parametrize("cu", [(-5, 40, 10**9), (60, 10, 30), (2**31 - 1, -(2**31), 7)], ids=str)
def test_nonsense_boundaries_write_nothing_outside(backend, cu):
    q, k, v, dout = (x[0] for x in draw(1, 70, heads=1))
    arena = torch.full((4, 270, 1, 64), 7.0, dtype=HALF, device=DEVICE)
    out, dq, dk, dv = arena[:, 100:170]
    options = {"cu_seqlens_q": ints(*cu), "cu_seqlens_k": ints(*cu[::-1]), "causal": True, "backend": backend}
    _, lse = headway.functional.forward(q, k, v, out=out, **options)
    headway.functional.backward(dout, q, k, v, out, lse, dq=dq, dk=dk, dv=dv, **options)
    assert (arena[:, :100] == 7).all() and (arena[:, 170:] == 7).all()


@every_plain_backend
def test_lse_gradient(backend):
    q, k, v, dout = draw(2, 70, 140)
    dlse = torch.randn(2, 70, 2, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(1)).mT
    check(backend, q, k, v, dout, dlse, causal=True)
    assert_accurate(run(backend, q, k, v, None, dlse), q, k, v, torch.zeros_like(dout), dlse)


@every_backend
def test_merged_halves_have_the_gradients_of_the_whole(backend):
    def halves(q, k, v):
        options = {"causal": True, "return_lse": True, "backend": backend}
        parts = [
            headway.attention(q, k[:, at : at + 70], v[:, at : at + 70], q_offset=-at, **options) for at in (0, 70)
        ]
        return headway.merge_attention(*zip(*parts, strict=True))

    problem = draw(1, 140)
    assert_accurate(differentiate(halves, *problem), *problem, causal=True)


@every_backend
@settings(max_examples=60 if GPU else 12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_options_together(backend, data):
    batch, kv_heads, group = (data.draw(st.integers(1, n)) for n in ((3, 3, 3) if GPU else (2, 1, 2)))
    q_len, kv_len = (data.draw(st.integers(1, 900 if GPU else 150)) for _ in range(2))

    def by_entry(low, high):
        return st.lists(st.integers(low, high), min_size=batch, max_size=batch).map(lambda values: ints(*values))

    side = st.none() | st.integers(0, kv_len)
    options = {
        "causal": data.draw(st.booleans()),
        "window": data.draw(st.none() | st.tuples(side, side)),
        "q_lengths": data.draw(st.none() | by_entry(0, q_len)),
        "kv_lengths": data.draw(st.none() | by_entry(0, kv_len)),
    }
    if options["causal"] or options["window"]:
        options["q_offset"] = data.draw(st.integers(-q_len, kv_len) | by_entry(-q_len, kv_len))
    problem = draw(batch, q_len, kv_len, kv_heads * group, kv_heads, data.draw(st.sampled_from([64, 128])))
    orders = [data.draw(st.permutations(range(3))) for _ in problem]
    strided = [
        x.permute(*order, 3).contiguous().permute(*map(order.index, range(3)), 3)
        for x, order in zip(problem, orders, strict=True)
    ]
    check(backend, *strided, **options)
