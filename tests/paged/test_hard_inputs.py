"""Inputs on which decoding kernels have failed."""

import pytest
import torch

import headway
from tests.dense.harness import DEVICE, HALF
from tests.paged.harness import BACKENDS, E4M3, draw, ints, normal

every_backend = pytest.mark.parametrize("backend", BACKENDS)


@every_backend
def test_an_empty_sequence_gives_zero_and_leaves_its_neighbours(backend):
    case = draw([0, 40, 0], queries=2, kv_heads=1)
    out, lse = case.check(backend)
    assert not out[::2].any() and (lse[::2] == -torch.inf).all()
    sinks = torch.tensor([1.5, -torch.inf, -80.0, 200.0], device=DEVICE)
    out, lse = case.check(backend, sinks=sinks)
    assert not out[0].any() and torch.equal(lse[0, :, 0], sinks)


@every_backend
@pytest.mark.parametrize(
    ("batch", "queries", "heads", "pages", "page_size", "max_pages"),
    [
        (0, 1, 2, 3, 4, 2),
        (2, 0, 2, 3, 4, 2),
        (2, 1, 0, 3, 4, 2),
        (2, 1, 2, 0, 4, 2),
        (2, 1, 2, 3, 0, 2),
        (2, 1, 2, 3, 4, 0),
    ],
)
def test_an_axis_of_size_zero(backend, batch, queries, heads, pages, page_size, max_pages):
    q, cache = normal(batch, queries, heads, 16, dtype=HALF), normal(pages, page_size, 1, 16, dtype=HALF)
    table, lengths = ints([0]).expand(batch, max_pages), ints([3 * (pages * page_size * max_pages > 0)] * batch)
    out, lse = headway.paged_attention(q, cache, cache, lengths, block_table=table, return_lse=True, backend=backend)
    assert out.shape == q.shape and lse.shape == (batch, heads, queries) and not out.any()


@every_backend
@pytest.mark.parametrize("cache_dtype", [HALF, E4M3])
def test_hidden_data_changes_no_bit(backend, cache_dtype):
    """Pages behind the window may have been freed, and reused."""
    case = draw([150, 37], queries=3, kv_heads=1, cache_dtype=cache_dtype)
    options = {"window": (100, None), "q_lengths": ints([3, 1]), "q_offset": case.lengths - 3}
    dirty = draw([150, 37], queries=3, kv_heads=1, cache_dtype=cache_dtype)
    dirty.q[1, 1:] = torch.nan
    for cache in (dirty.k_cache, dirty.v_cache):
        cache[int(dirty.table[0, 2]), :15] = torch.nan  # the first query sees key 47, the last of this page
    dirty.table[0, :2] = -7
    case.k_cache, case.v_cache = (x.float().nan_to_num().to(x.dtype) for x in (case.k_cache, case.v_cache))
    case.table.clamp_(0, len(case.k_cache) - 1)
    torch.testing.assert_close(dirty.attend(backend, **options), case.check(backend, **options), rtol=0, atol=0)


@every_backend
def test_far_offsets_and_windows_do_not_wrap(backend):
    case = draw([50, 50], queries=2, kv_heads=1)
    case.check(backend, q_offset=ints([2**32 + 5, -(2**32) + 20], torch.int64))
    case.check(backend, q_offset=2**40, window=(2**40 - 20, None))
    case.check(backend, causal=False, window=(2**32 + 1, 2**32))


@every_backend
def test_strided_and_lazy_small_tensors(backend):
    case = draw([40, 20])
    case.lengths, case.table = case.lengths.repeat_interleave(2)[::2], case.table.T.contiguous().T
    case.check(backend, sinks=torch._neg_view(normal(4)), alibi_slopes=normal(4, 2).T.abs() / 9)


@every_backend
@pytest.mark.parametrize("kind", ["all low", "one high and late", "climbing", "peaked"])
def test_extreme_scores_across_parts(backend, kind, split):
    split(2)
    case = draw([50], None, heads=1, kv_heads=1)
    scores = {
        "all low": normal(50) - 120,
        "one high and late": normal(50) + 1e4 * (torch.arange(50, device=DEVICE) == 45),
        "climbing": torch.arange(50.0, device=DEVICE) * 30,
        "peaked": 8 * normal(50),
    }[kind]
    case.q[:] = torch.eye(32, device=DEVICE)[0]
    case.k[0, :50, 0, 0] = case.k_cache[0, :50, 0, 0] = scores
    case.check(backend, scale=1.0)


@pytest.mark.parametrize(("runs", "lengths"), [(3, [70, 0, 9, 60, 16]), (6, [2, 60])])
def test_every_way_of_sharing_gives_the_same(split, runs, lengths):
    """A run may end one sequence, hold whole ones and begin another, or be spare. A merge may take several rounds."""
    split(runs)
    draw(lengths, 4, heads=1, kv_heads=1).check("triton", sinks=normal(1))


def test_many_rows_are_merged_where_some_see_nothing_of_a_part(split):
    split(3)
    draw([50], queries=21, heads=1, kv_heads=1).check("triton", window=(20, None))


@every_backend
@pytest.mark.parametrize("table", [True, False])
def test_offsets_beyond_32_bits(backend, table, reserve):
    """Only the pages that are used are touched, so on the CPU the rest takes no memory."""
    pages, stride = (7800, 480 * 1216) if table else (2, 2**32 + 64)
    memory = reserve((pages - 1) * stride + 480 * 64, DEVICE)
    both = torch.tensor([], dtype=E4M3, device=DEVICE).set_(memory, 0, (pages, 480, 2, 32), (stride, 64, 32, 1))
    case = draw([20, 47], None, heads=2, kv_heads=1, cache_dtype=E4M3)
    both[-2:, :50, :1], both[-2:, :50, 1:] = case.k_cache, case.v_cache
    case.k_cache, case.v_cache = both[:, :50, :1], both[:, :50, 1:]
    case.table = ints([[7798], [7799]]) if table else None
    case.check(backend)


@pytest.mark.gpu
def test_a_batch_of_65536():
    lengths = ints([5] * 65536)
    q, k, v = (normal(65536, n, 1, 16, dtype=HALF, seed=i) for i, n in enumerate((1, 8, 8)))
    out, expected = (headway.paged_attention(q, k, v, lengths, backend=backend) for backend in BACKENDS)
    torch.testing.assert_close(out, expected, rtol=2e-2, atol=2e-2)


@every_backend
@pytest.mark.parametrize("dim", [64, 256])
def test_the_lse_of_peaked_rows_in_float32(backend, dim):
    """Summed one term after another, a score of 40 is off by several times what a matrix product's is."""
    case = draw([40, 7, 100], heads=8, dim=dim, dtype=torch.float32)
    case.q *= 16
    case.check(backend)


def test_a_long_sum_in_float32():
    """Values of one sign, whose sum soon dwarfs each of them."""
    q, k, v = (normal(1, n, 1, 16, seed=i) for i, n in enumerate((1, 2**13, 2**13)))
    inputs, lengths = (q / 8, k, v + 50), ints([2**13])
    out = headway.paged_attention(*inputs, lengths, backend="triton")
    truth = headway.paged_attention(*(x.double() for x in inputs), lengths, backend="reference")
    torch.testing.assert_close(out.double(), truth, rtol=4 * torch.finfo(out.dtype).eps, atol=0)


@every_backend
def test_huge_equal_scores_give_the_mean_across_parts_and_beside_a_sink(backend, split):
    split(3)
    case = draw([33], None, heads=2, kv_heads=1)
    case.q[:] = case.k_cache[:] = 1024
    out, _ = case.attend(backend, scale=1.0, sinks=torch.tensor([-torch.inf, 2.0**25], device=DEVICE))
    expected = case.v[0, :33].float().sum(0) / torch.tensor([[33], [34]], device=DEVICE)
    torch.testing.assert_close(out[0, 0].float(), expected, rtol=torch.finfo(HALF).eps, atol=1e-5)


@every_backend
@pytest.mark.parametrize(("dtype", "cache_dtype"), [(torch.float16, torch.float16), (HALF, E4M3)])
def test_a_tail_keeps_its_weight_beside_a_dominant_key(backend, dtype, cache_dtype):
    """Only the tail has values. In float16 its weights are subnormal, or would be 0."""
    q, k = torch.zeros(2, 1, 16, 32, device=DEVICE), torch.zeros(2, 128, 1, 32, device=DEVICE)
    q[..., 0] = gaps = torch.linspace(12, 18, 16, device=DEVICE).to(dtype)
    k[0, 0] = k[1, 100] = 1
    caches = k.to(cache_dtype), (256 * (1 - k)).to(cache_dtype)
    out = headway.paged_attention(q.to(dtype), *caches, ints([128, 128]), scale=1.0, backend=backend)
    tail = 127 * (-gaps.float()).exp()
    expected = (256 * tail / (1 + tail))[:, None].expand(out.shape)
    torch.testing.assert_close(out.float(), expected, rtol=2 * torch.finfo(dtype).eps, atol=0)
