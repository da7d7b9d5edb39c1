"""The Hopper kernel, for calls with prompts. With no GPU it runs on the model of Hopper."""

import pytest
import torch

import headway
from headway.decode.paged import ops, prompts
from tests.dense.harness import DEVICE, assert_accurate, on_hopper
from tests.paged.harness import E4M3, E5M2, draw, ints, normal

pytestmark = on_hopper
BF16, FP16 = torch.bfloat16, torch.float16
OPTIONS = [
    {"causal": False},
    {"scale": -0.3},
    {"softcap": 3.0, "window": (200, 0)},
    {"window": (15, 9), "causal": False},
    {"alibi_slopes": (0.5, 0.1, 0.01)},
    {"q_offset": 7},
    {"q_offset": 300, "window": (99, 0)},
    {"q_offset": (600, -20, 0), "q_lengths": (50, 1, 0)},
]


@pytest.fixture
def split_finely(monkeypatch):
    """So many programs, with so few slots, that short sequences are split and some find no slot."""
    steps_for = prompts.steps_for

    def replan(slots):
        monkeypatch.setattr(prompts, "_slots", lambda problem, card: 0 if problem.batch_invariant else slots)
        monkeypatch.setattr(prompts, "steps_for", lambda problem, card: steps_for(problem, card._replace(sms=12)))
        ops._prepare.cache_clear()

    yield replan
    ops._prepare.cache_clear()


@pytest.fixture
def three_groups(monkeypatch):
    """Wherever a call with more rows would have them."""
    groups = prompts._groups
    monkeypatch.setattr(prompts, "_groups", lambda problem, card: groups(problem._replace(batch_invariant=True), card))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "page_size"),
    [(2, 2, 16), (8, 2, 48), (7, 1, 128), (1, 1, None), (3, 1, 320), (4, 2, 1), (2, 1, 7)],
)
def test_prompts_and_decodes(backend, dtype, heads, kv_heads, page_size):
    case = draw([170, 700, 9, 45, 2, 0], page_size, [90, 1, 0, 45, 4, 1], heads, kv_heads, dtype=dtype)
    case.margins = 1, 23
    case.check(backend, sinks=normal(heads))


@pytest.mark.parametrize(("dim", "v_dim"), [(8, 8), (64, 64), (80, 40), (128, 128), (192, 128), (64, 256), (256, 256)])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_head_sizes_and_a_padded_batch(backend, dim, v_dim, layout):
    draw([300, 41], queries=37, kv_heads=1, dim=dim, v_dim=v_dim, dtype=BF16).check(backend, layout=layout)


@pytest.mark.parametrize(
    ("dtype", "dim", "page_size", "options"),
    [(BF16, 64, 16, {}), (FP16, 40, 128, {"window": (200, 0)}), (BF16, 32, None, {"causal": False})],
    ids=str,
)
def test_three_groups_with_splits(backend, split_finely, three_groups, dtype, dim, page_size, options):
    split_finely(8)
    case = draw([370, 1700, 9, 900], page_size, [150, 1, 0, 50], heads=3, kv_heads=1, dim=dim, dtype=dtype)
    case.check(backend, sinks=normal(3), **options)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(backend, options):
    options = {
        name: torch.tensor(x, device=DEVICE) if name != "window" and isinstance(x, tuple) else x
        for name, x in options.items()
    }
    draw([450, 131, 60], queries=[70, 1, 50], heads=3, kv_heads=1, dtype=BF16).check(backend, **options)


@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "dim"), [(BF16, E4M3, 128), (FP16, E4M3, 32), (BF16, E5M2, 64), (FP16, E5M2, 80)]
)
def test_an_fp8_cache_with_descales_of_either_sign(backend, split_finely, dtype, cache_dtype, dim):
    split_finely(8)
    case = draw([170, 1700, 9], queries=[70, 1, 4], dim=dim, dtype=dtype, cache_dtype=cache_dtype)
    k_descale = torch.tensor([[0.5, -1.5], [-0.7, 1], [0, 2]], device=DEVICE)
    case.check(backend, k_descale=k_descale, v_descale=normal(3, 2))
    case.check(backend, scale=-0.1, softcap=9.0, k_descale=k_descale)


@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim", "page_size", "groups"),
    [
        (E4M3, 128, 128, 16, 2),
        (E4M3, 256, 256, 48, 2),
        (E4M3, 64, 64, 5, 2),
        *((E5M2, *sizes, groups) for sizes in ((48, 32, 128), (64, 32, 16)) for groups in (2, 3)),
    ],
    ids=str,
)
def test_fp8_queries_take_the_fp8_tensor_cores(backend, request, split_finely, dtype, dim, v_dim, page_size, groups):
    if groups == 3:
        request.getfixturevalue("three_groups")
    split_finely(8)
    case = draw([170, 1700, 9], page_size, [110, 1, 4], dim=dim, v_dim=v_dim, dtype=dtype)
    (q, bounds), factors = case.packed(), torch.tensor([[0.5, -1.5], [-0.7, 1], [0, 2]], device=DEVICE)
    tensors, descales = (q, case.k_cache, case.v_cache, case.lengths), (factors, factors[0, :1], normal(3, 2))
    placed = {"block_table": case.table, "cu_seqlens_q": bounds, "backend": backend}
    placed |= dict(zip(("q_descale", "k_descale", "v_descale"), descales, strict=True))
    for options in ({}, {"softcap": 9.0, "sinks": normal(4), "window": (300, 0), "out_dtype": FP16}):
        out = headway.paged_attention(*tensors, **placed, **options)
        for b, (rows, keys) in enumerate(zip(case.counts, case.lengths.tolist(), strict=True)):
            own = {name: placed[name].expand(3, 2)[b] for name in placed if name.endswith("descale")} | options
            qkv = case.q[b, None, :rows], case.k[b, None, :keys], case.v[b, None, :keys]
            assert_accurate({"out": out[None, bounds[b] : bounds[b + 1]]}, *qkv, None, causal=True, **own)
    with pytest.raises(ValueError, match="too coarse for the LSE"):
        headway.paged_attention(*tensors, **placed, return_lse=True)


@pytest.mark.parametrize(("dtype", "cache_dtype"), [(FP16, FP16), (BF16, E4M3)], ids=str)
@pytest.mark.parametrize("dominant", [0, 500])
def test_a_tail_keeps_its_weight_in_float16(backend, dtype, cache_dtype, dominant):
    """Only the tail has values. A late dominant key raises the anchors, by another height in each row."""
    q, k = torch.zeros(1, 1, 64, 32, device=DEVICE), torch.zeros(1, 1024, 1, 32, device=DEVICE)
    q[..., 0] = gaps = torch.linspace(1, 15, 64, device=DEVICE).to(dtype)
    k[0, dominant] = 1
    caches = k.to(cache_dtype), (256 * (1 - k)).to(cache_dtype)
    out = headway.paged_attention(q.to(dtype), *caches, ints([1024]), scale=1.0, backend=backend)
    tail = 1023 * (-gaps.float()).exp()
    expected = (256 * tail / (1 + tail))[:, None].expand(out.shape)
    torch.testing.assert_close(out.float(), expected, rtol=2 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.usefixtures("unread_indices")
@pytest.mark.parametrize(
    ("page_size", "left"), [(16, 15), (16, 100), (128, 40), (128, 300), (None, 127), (16, 3), (5, 70)]
)
def test_nothing_behind_a_window_is_read(backend, page_size, left):
    case = draw([500, 333, 129], page_size, [70, 1, 1], kv_heads=1, dtype=BF16)
    for b, (length, count) in enumerate(zip(case.lengths.tolist(), case.counts, strict=True)):
        behind, size = torch.arange(max(0, length - count - left), device=DEVICE), case.k_cache.shape[1]
        pages = case.table[b, behind // size].long() if page_size else b
        case.k_cache[pages, behind % size] = case.v_cache[pages, behind % size] = torch.nan
        if page_size:
            case.table[b, : len(behind) // size] = -1
    case.check(backend, window=(left, 0))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("slots", [2, 5, 64])
def test_long_items_are_split_while_there_are_slots(backend, split_finely, slots, dtype):
    case = draw([2100, 1700, 9, 1500], queries=[50, 1, 2, 1], heads=3, kv_heads=1, dtype=dtype)
    whole = case.check(backend, batch_invariant=True, sinks=normal(3))
    split_finely(slots)
    split = case.check(backend, sinks=normal(3))
    assert slots < 5 or not torch.equal(whole[1], split[1])


@pytest.mark.usefixtures("unread_indices")
@pytest.mark.parametrize("fault", ["page", "length", "bound"])
def test_a_wild_request_spoils_only_itself(backend, split_finely, fault):
    split_finely(64)
    case = draw([200, 1500, 40], queries=[40, 3, 2], kv_heads=1, dtype=BF16)
    q, bounds = case.packed()
    case.packed = lambda: (q, bounds)
    if fault == "page":
        case.table[1, 70] = 2**31 - 1
    elif fault == "length":
        case.lengths[1] = 2**31 - 1
    else:
        bounds[2] = -5
    out, lse = case.attend(backend)
    assert out[1, :3].isnan().all() and lse[1, :, :3].isnan().all()
    assert out[0].isfinite().all() and (fault == "bound" or out[2].isfinite().all())


def test_a_late_key_that_overflows_its_anchor(backend):
    case = draw([600, 500], queries=[40, 1], kv_heads=1, dtype=BF16)
    for b in range(2):
        case.k[b, 300, 0] = case.k_cache[case.table[b, 300 // 16], 300 % 16, 0] = 40 * case.q[b, 0, 0]
    case.check(backend)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("window", [None, (150, 0)])
def test_a_token_has_the_same_bits_in_any_batch(backend, dtype, window):
    case, options = (
        draw([400, 90], queries=[200, 1], heads=3, kv_heads=1, dtype=dtype),
        {"batch_invariant": True, "window": window},
    )
    whole, q = case.check(backend, **options), case.q
    for first, count in ((0, 77), (77, 122), (199, 1), (30, 1)):
        case.q, case.counts, case.lengths = q[:, first : first + count], [count, 0], ints([200 + first + count, 0])
        out, lse = case.attend(backend, **options)
        assert torch.equal(out[0], whole[0][0, first : first + count])
        assert torch.equal(lse[0], whole[1][0, :, first : first + count])


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ({"dtype": E4M3}, {}, "too coarse for the LSE"),
        ({"dtype": E4M3, "cache_dtype": E5M2}, {}, "a cache of its own dtype"),
        ({}, {"out_dtype": torch.float32}, "both in float16"),
        ({"dim": 320}, {}, "up to 256"),
        ({"dim": 256, "cache_dtype": E4M3}, {}, "up to 128"),
        ({"dim": 20}, {}, "16 bytes"),
    ],
)
def test_what_it_cannot_serve_is_refused(backend, shape, options, reason):
    with pytest.raises(ValueError, match=f"backend='hopper' cannot serve.*{reason}"):
        draw([50], queries=20, **shape).attend(backend, **options)
