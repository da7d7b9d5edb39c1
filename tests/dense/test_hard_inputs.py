"""Inputs on which other attention kernels have gone wrong."""

import re

import pytest
import torch

import headway
from tests.dense.harness import (
    DEVICE,
    GPU,
    HALF,
    assert_accurate,
    check,
    check_packed,
    draw,
    every_backend,
    every_kernel,
    every_plain_backend,
    every_plain_kernel,
    ints,
    run,
    verdicts,
)

DTYPES = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16][: 1 + GPU], ids=str)
LONG = 700 if GPU else 300


@every_plain_backend
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_hidden_data_reaches_nothing(backend, poison):
    clean, q_lengths, kv_lengths = draw(3, 140, heads=1), (70, 140, 1), (129, 5, 140)
    q, k, v, dout = (x.clone() for x in clean)
    dlse = torch.zeros(3, 1, 140, device=DEVICE)
    for i in range(3):
        q[i, q_lengths[i] :] = dout[i, q_lengths[i] :] = dlse[i, :, q_lengths[i] :] = poison
        k[i, kv_lengths[i] :] = v[i, kv_lengths[i] :] = poison
    options = {"q_lengths": ints(*q_lengths), "kv_lengths": ints(*kv_lengths)}
    results = run(backend, q, k, v, dout, dlse, **options)
    assert_accurate(results, *clean, **options)
    assert torch.equal(results["out"], run(backend, *clean, **options)["out"])
    for i in range(3):
        assert not results["out"][i, q_lengths[i] :].any() and not results["dq"][i, q_lengths[i] :].any()
        assert not results["dk"][i, kv_lengths[i] :].any() and not results["dv"][i, kv_lengths[i] :].any()


@every_plain_backend
def test_rows_outside_every_sequence_are_zero(backend):
    problem = draw(1, 300, heads=1)
    for x in problem:
        x[:, :10] = x[:, 150:] = torch.nan
    check_packed(backend, *problem, [10, 75, 150], [10, 20, 150], causal=True)


@every_plain_backend
def test_nan_in_one_sequence_spares_its_neighbours(backend):
    problem = draw(1, 150, heads=1)
    for x in problem:
        x[:, 30:45] = torch.nan
    results = check_packed(backend, *problem, [0, 30, 45, 150], [0, 30, 45, 150], only=(0, 2))
    assert results["out"][:, 30:45].isnan().all()


@every_plain_backend
def test_hidden_rows_stay_zero_beside_a_visible_nan(backend):
    q, k, v, dout = draw(1, 70, heads=1)
    q[:, 0] = k[:, 0] = v[:, 0] = dout[:, 0] = torch.nan
    results = run(backend, q, k, v, dout, q_lengths=ints(9), kv_lengths=ints(9))
    assert not any(results[name][:, 9:].any() for name in ("out", "dq", "dk", "dv"))


def with_scores(added, dtype):
    """A problem in which key `j` scores `added[j]` more than it would, in every row."""
    q, k, v, dout = draw(1, 70, len(added), heads=1, dtype=dtype)
    q[..., 0], k[..., 0] = 8, added.to(DEVICE)[:, None]
    return q, k, v, dout


@every_plain_backend
@DTYPES
@pytest.mark.parametrize(
    "added",
    [
        pytest.param(torch.full((LONG,), -120.0), id="all near -120"),
        pytest.param((torch.arange(LONG) == LONG - 150) * 1e4, id="one late and 1e4 above"),
        pytest.param((torch.arange(LONG) == LONG - 150) * 50.0, id="one late and 50 above"),
        pytest.param((torch.arange(LONG) == LONG - 150) * 20.0, id="one late and 20 above"),
        pytest.param((torch.arange(LONG) == LONG - 1) * 300.0 + (torch.arange(LONG) == 200) * 100, id="two jumps"),
        pytest.param(torch.arange(LONG) // 64 * 200.0, id="climbing"),
        pytest.param(torch.arange(LONG) // 64 * -200.0, id="falling"),
    ],
)
def test_extreme_scores(backend, dtype, added):
    check(backend, *with_scores(added, dtype))


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_one_huge_score_in_float32(backend):
    check(backend, *with_scores((torch.arange(200) == 150) * 1e4, torch.float32))


@pytest.mark.gpu
@every_kernel
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (600, 100)}], ids=str)
def test_overflow_in_some_items_of_a_persistent_grid(backend, options):
    q, k, v, dout = draw(6, 1500, heads=8, dim=128)
    q[..., 0], k[..., 0] = 8, 0
    for entry, head in ((0, 0), (2, 5), (5, 7)):
        k[entry, 700, head, 0] = 300
    results = run(backend, q, k, v, dout, **options)
    for entry in (0, 2, 3, 5):
        at = slice(entry, entry + 1)
        assert_accurate({name: x[at] for name, x in results.items()}, q[at], k[at], v[at], dout[at], **options)


@every_plain_backend
@DTYPES
def test_peaked_rows(backend, dtype):
    q, k, v, dout = draw(1, 70, 4096 if GPU else 300, dtype=dtype)
    check(backend, q * 8, k, v, dout)


@pytest.mark.parametrize(("q_len", "kv_len"), [(2**16 if GPU else 2**12, 1), (1, 2**12)])
def test_long_sums_in_float32(q_len, kv_len):
    """Terms of one sign, whose sum soon dwarfs each of them."""
    q, k, v, dout = draw(1, q_len, kv_len, heads=1, dim=16, dtype=torch.float32)
    whole = re.sub(r"/\d+", "/1", headway.explain(q, k, v, backend="triton").name)
    problem = (q / 8, k, v + 50 * (kv_len > 1), dout + (q_len > 1))
    results = run("triton", *problem, plan=whole)
    assert_accurate(results, *problem)
    name = "out" if kv_len > 1 else "dv"  # as near as a GPU's sum by a tree, which is its baseline for one row or key
    assert verdicts(results, *problem)[name].error <= 2 * torch.finfo(q.dtype).eps * results[name].abs().max()


@every_kernel
@pytest.mark.parametrize("dim", [256, 512])
def test_a_row_with_one_key_passes_its_scores_no_gradient(backend, dim):
    """dP comes from the tensor cores, and delta must cancel it."""
    q, k, v, dout = draw(64 if GPU else 1, 1, heads=2, dim=dim)
    check(backend, q, k, v * 4, dout, bias=torch.zeros(1, 1, device=DEVICE))


@every_plain_backend
@pytest.mark.parametrize("scale", [0.0, -0.2, 1e-44])
def test_scales_that_are_not_positive(backend, scale):
    check(backend, *draw(1, 140, 300, heads=1), scale=scale, causal=True)


@every_plain_backend
def test_rows_that_see_no_key(backend):
    problem = draw(1, 200, 60, heads=1)
    dlse = torch.zeros(1, 1, 200, device=DEVICE)
    dlse[..., :140] = torch.nan  # what logsumexp sends back to an LSE of -inf
    results = run(backend, *problem, dlse, causal=True)
    assert_accurate(results, *problem, causal=True)
    assert not results["out"][:, :140].any() and not results["dq"][:, :140].any()
    assert (results["lse"][..., :140] == -torch.inf).all()


@every_plain_backend
def test_empty_sequences(backend):
    cu = [0, 0, 1208, 2048, 2048] if GPU else [0, 0, 151, 256, 256]
    check_packed(backend, *draw(1, cu[-1], heads=1), cu, cu, causal=True)


@every_backend
def test_no_sequences(backend):
    check_packed(backend, *draw(1, 70, heads=1), [0], [0])


@every_backend
@pytest.mark.parametrize("shape", [(2, 5, 0), (2, 0, 5), (0, 5, 5)], ids=str)
def test_empty_tensors(backend, shape):
    q, k, v, dout = draw(*shape)
    results = run(backend, q, k, v, dout, causal=True)
    for name, like in (("out", dout), ("dq", q), ("dk", k), ("dv", v)):
        assert torch.equal(results[name], torch.zeros_like(like))
    assert torch.equal(results["lse"], torch.full((shape[0], 2, shape[1]), -torch.inf, device=DEVICE))


def off_alignment(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


@every_plain_backend
@pytest.mark.parametrize("kind", ["fused", "expanded dout", "expanded heads", "off alignment", "transposed", "stepped"])
def test_views(backend, kind):
    q, k, v, dout = problem = draw(2, 70)
    views = {
        "fused": lambda: [*torch.stack([q, k, v], 2).unbind(2), dout],
        "expanded dout": lambda: [q, k, v, dout.new_ones(()).expand_as(dout)],
        "expanded heads": lambda: [q[:, :1].expand_as(q), k[:, :, :1].expand_as(k), v[:1].expand_as(v), dout],
        "off alignment": lambda: [off_alignment(x) for x in problem],
        "transposed": lambda: [x.transpose(1, 3).contiguous().transpose(1, 3) for x in problem],
        "stepped": lambda: [x.repeat_interleave(2, -1)[..., ::2] for x in problem],
    }[kind]()
    results = check(backend, *views, causal=True)
    if backend != "reference":  # whose products may be summed in another order
        assert torch.equal(results["out"], run(backend, *(x.contiguous() for x in views), causal=True)["out"])


@every_plain_backend
@pytest.mark.parametrize(
    ("dim", "v_dim"), [(n, n) for n in (1, 40, 59, 72, 80, 96, 111, 160)] + [(192, 128), (24, 64), (64, 256)]
)
def test_odd_head_sizes(backend, dim, v_dim):
    check(backend, *draw(1, 200 if GPU else 40, heads=2, kv_heads=1, dim=dim, v_dim=v_dim), causal=True)


@every_plain_backend
@pytest.mark.parametrize("length", [1, 2, 3, 63, 65, 127, 129])
def test_odd_lengths(backend, length):
    check(backend, *draw(2, length, heads=1), causal=True)
    check(backend, *draw(1, 130 - length, length, heads=1))


@pytest.mark.gpu
@every_kernel
@pytest.mark.parametrize("dim", [32, 64, 128, 256])
@pytest.mark.parametrize("causal", [False, True])
def test_many_rounds_of_the_grid(backend, dim, causal):
    check(backend, *draw(5, 1100, heads=12, kv_heads=6, dim=dim), causal=causal)


@pytest.mark.gpu
@every_plain_backend
def test_batch_beyond_the_grid_limit(backend):
    check(backend, *draw(65536, 3, heads=1))


@pytest.mark.large
@every_backend
def test_many_sequences_of_one_row_need_little_scratch(backend):
    problem = draw(8300, 1, heads=16, dim=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = run(backend, *problem)
    if backend != "reference":
        assert torch.cuda.max_memory_allocated() - before < 7 * problem[0].nbytes
    assert_accurate(results, *problem)


@pytest.mark.large
@every_kernel
def test_packed_gradient_with_a_row_stride_past_32_bits(backend):
    rows = 410923
    q, k, v, dout = draw(1, rows, heads=16, dim=96)
    dout = torch.empty(1, rows, 9728, dtype=HALF, device=DEVICE)[..., :1536].view(1, rows, 16, 96).copy_(dout)
    cu = [*range(0, rows, 1000), rows]
    check_packed(backend, q, k, v, dout, cu, cu, only=(0, 221, len(cu) - 2), causal=True)


@pytest.mark.large
@every_plain_kernel
def test_keys_past_32_bits(backend):
    q, _, _, dout = draw(33, 70, 1, heads=8, dim=128)
    k, v = (torch.randn(33, 65536, 8, 128, dtype=HALF, device=DEVICE) for _ in range(2))
    assert k.numel() > 2**31
    last = {name: x[-1:].clone() for name, x in run(backend, q, k, v, dout).items()}
    assert_accurate(last, q[-1:], k[-1:], v[-1:], dout[-1:])


@pytest.mark.xdist_group("large")
@every_plain_kernel
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["entries", "rows", "heads"])
def test_a_stride_past_32_bits(backend, axis, reserve):
    """Only the rows that are used are touched, so on the CPU the rest takes no memory."""
    problem = draw(2, 2, heads=2)
    strides = [256, 128, 64, 1]
    strides[axis] = 2**31 + 4096
    memory = reserve(2 * (2**31 + 8192), DEVICE)
    check(backend, *(x.new_empty(0).set_(memory, 512 * i, x.shape, strides).copy_(x) for i, x in enumerate(problem)))


@every_plain_backend
@pytest.mark.parametrize("dim", [59, 64])
def test_callers_buffers_are_filled_and_nothing_beside_them(backend, dim):
    q, k, v, dout = draw(2, 70, dim=dim)
    arena = torch.full((4, 2, 72, 2, 80), 7.0, dtype=HALF, device=DEVICE)
    out, dq, dk, dv = inside = arena[:, :, 1:71, :, 8 : 8 + dim]
    lse = torch.empty(2, 70, 2, device=DEVICE).mT
    options = {"causal": True, "backend": backend}
    returned = headway.functional.forward(q, k, v, out=out, lse=lse, **options)
    returned += headway.functional.backward(dout, q, k, v, out, lse, dq=dq, dk=dk, dv=dv, **options)
    assert all(x is y for x, y in zip(returned, (out, lse, dq, dk, dv), strict=True))
    assert_accurate({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}, q, k, v, dout, causal=True)
    inside.fill_(7)
    assert (arena == 7).all()
