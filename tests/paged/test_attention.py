"""Shapes, strides and options, against float64."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import headway
from tests.dense.harness import DEVICE, GPU, HALF
from tests.paged.harness import BACKENDS, E4M3, E5M2, FP8, draw, ints, normal

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def restrided(x, how):
    """The same values, stored in another way."""
    if how == "heads first":
        return x.transpose(1, 2).contiguous().transpose(1, 2)
    if how == "columns first":
        return x.transpose(1, 3).contiguous().transpose(1, 3)
    if how == "fused":
        return x.new_zeros(len(x), 2, *x.shape[1:])[:, 1].copy_(x)
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape).copy_(x) if how == "off by one" else x


@st.composite
def cases(draws, packed):
    def pick(*values):
        return draws(st.sampled_from(values))

    def each(low, high):
        return ints([draws(st.integers(low, high)) for _ in lengths], pick(torch.int32, torch.int64))

    lengths = [pick(40, 17, 1, 0, *[64, 129, 500, 3000] * GPU) for _ in range(pick(2, 1))]
    kv_heads, queries, (dim, v_dim) = pick(2, 1), pick(1, 3, 20), pick((32, 32), (64, 16), (40, 48), (7, 19))
    heads, dtype = kv_heads * pick(4, 1, 3), pick(HALF, torch.float16, torch.float32, E4M3, E5M2)
    cache_dtype = pick(HALF if dtype in FP8 else dtype, *FP8)
    case = draw(lengths, pick(16, 1, 5, 256, None), queries, heads, kv_heads, dim, v_dim, dtype, cache_dtype)
    if packed:
        case.counts, case.margins = [pick(queries, 1, 0) for _ in lengths], (pick(0, 2), pick(1, 0))
    drafts = pick(2, 64) if packed else queries
    for name in ("q", "k_cache", "v_cache"):
        how = pick("as it is", "heads first", "fused", "as it is", "columns first", "off by one")
        setattr(case, name, restrided(getattr(case, name), how))
    per_head = pick((), (1,), (kv_heads,), (len(lengths), 1), (len(lengths), kv_heads))
    offered = {
        "causal": False,
        "window": (pick(20, 0, 150, None), pick(None, 0, 2)),
        "q_offset": pick(0, 30, -2) if pick(False, True) else each(-5, 60),
        "q_lengths": each(-1, queries + 1),
        "scale": pick(0.5, -0.1, 0.0),
        "softcap": pick(1.5, 50.0),
        "alibi_slopes": normal(*pick((heads,), (len(lengths), heads)), seed=3).abs() / 50,
        "sinks": 3 * normal(heads, seed=4, dtype=torch.float32 if dtype in FP8 else pick(torch.float32, dtype)),
        "out_dtype": torch.float32,
        "layout": "bhsd",
        "draft_mask": normal(len(lengths), drafts, drafts, seed=8) > -0.5,
        "batch_invariant": True,
    } | ({"max_seqlen_q": pick(1, 4, 1000)} if packed else {})
    for i, (name, stored) in enumerate(zip("qkv", (dtype, cache_dtype, cache_dtype), strict=True)):
        if stored in FP8:
            offered[f"{name}_descale"] = normal(*per_head, seed=5 + i).abs() + 0.2
    case.options = {name: value for name, value in offered.items() if draws(st.booleans())}
    if not case.options.get("causal", True) and not {"window", "alibi_slopes"} & set(case.options):
        case.options.pop("q_offset", None)
    elif "q_lengths" in case.options and (queries > 1 or packed):
        case.options.setdefault("q_offset", case.lengths - queries)
    if dtype in FP8:
        case.options.setdefault("out_dtype", HALF)
    return case


@every_backend
@pytest.mark.parametrize("packed", [False, True])
@settings(max_examples=25 if GPU else 16, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_options_work_together(backend, packed, data):
    data.draw(cases(packed)).check(backend)


@every_backend
@pytest.mark.parametrize(("dim", "v_dim"), [(128, 128), (192, 128), (512, 512), (1, 512), (111, 59)])
def test_head_sizes(backend, dim, v_dim):
    draw([20], dim=dim, v_dim=v_dim, kv_heads=1).check(backend)


@every_backend
@pytest.mark.parametrize(("queries", "heads", "kv_heads"), [(1, 71, 1), (50, 3, 1)])
def test_rows_of_many_heads_and_queries(backend, queries, heads, kv_heads):
    draw([60], queries=queries, heads=heads, kv_heads=kv_heads).check(backend, window=(20, None))


@every_backend
@pytest.mark.parametrize(("dim", "cache_dtype"), [(32, E5M2), (64, E4M3), (128, E4M3)])
def test_a_full_tile_of_rows_over_an_fp8_cache(backend, dim, cache_dtype):
    """On Hopper these take `wgmma`, and ptxas 12.8 assembles the first two wrongly."""
    case = draw([17], None, 20, 3, 1, dim, dim, torch.float16, cache_dtype)
    options = {"causal": False, "window": (20, 0), "q_offset": ints([15]), "scale": -0.1, "softcap": 50.0}
    case.check(backend, **options, out_dtype=torch.float32, layout="bhsd", v_descale=normal(1).abs())


@every_backend
def test_it_agrees_with_attention(backend):
    case = draw([50, 2], queries=4, kv_heads=1, dtype=torch.float32)
    placed = {"causal": True, "kv_lengths": case.lengths, "q_offset": case.lengths - 4}
    dense = headway.attention(case.q, case.k, case.v, window=(30, 0), return_lse=True, backend="reference", **placed)
    torch.testing.assert_close(case.attend(backend, window=(30, 0)), dense)


def test_float64_is_exact_in_the_reference():
    case = draw([90, 2], dtype=torch.float64)
    out, lse = case.attend("reference")
    dense = headway.attention(case.q, case.k, case.v, kv_lengths=case.lengths, return_lse=True)
    torch.testing.assert_close((out, lse), dense, rtol=1e-12, atol=1e-12)


def test_the_reference_joins_its_pieces(monkeypatch):
    monkeypatch.setattr("headway.decode.paged.reference._PIECE", 1)
    draw([90, 20, 0], queries=2).check("reference", window=(60, 0), sinks=normal(4))


@every_backend
@pytest.mark.parametrize("size", [1e-20, 1.0, 1e20])
def test_bfloat16_queries_beyond_float16s_range_meet_an_fp8_cache(backend, size):
    case = draw([40], kv_heads=1, dtype=torch.bfloat16, cache_dtype=E4M3)
    case.q *= size
    case.q[0, 0, 1] = 0
    case.check(backend, scale=0.2 / size, out_dtype=torch.float16)


@every_backend
@pytest.mark.parametrize("descale", [0.013, 37.0])
def test_an_fp8_cache_stands_for_its_dequantised_values(backend, descale):
    scale = torch.tensor(descale, device=DEVICE)
    draw([40], kv_heads=1, cache_dtype=E4M3).check(backend, k_descale=scale, v_descale=scale)


def test_an_fp8_q_gives_bfloat16():
    assert draw([9], dtype=E5M2).check(None)[0].dtype == torch.bfloat16


def test_the_check_fails_on_zeros_and_on_a_mask_off_by_one():
    case = draw([4000], queries=2, dtype=torch.float16)  # one key in 4000 is less than a rounding of bf16
    out, lse = case.check("reference")
    assert set(case.failures(torch.zeros_like(out), lse)) == {"out"}
    assert "out" in case.failures(*case.attend("reference", q_offset=3997))
