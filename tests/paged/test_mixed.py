"""Packed queries: decodes and pieces of prompts in one call."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import headway
from headway.bench.graphs import capture
from tests.dense.harness import DEVICE, GPU
from tests.paged.harness import BACKENDS, E4M3, draw, ints, normal

every_backend = pytest.mark.parametrize("backend", BACKENDS)


def attend(case, q, bounds, backend, **options):
    options |= {"block_table": case.table, "cu_seqlens_q": bounds, "return_lse": True, "backend": backend}
    return headway.paged_attention(q, case.k_cache, case.v_cache, case.lengths, **options)


@every_backend
@pytest.mark.parametrize("hint", [None, 0, 1, 2**40])
def test_prompts_and_decodes_together_whatever_the_hint(backend, hint):
    case = draw([70, 300, 9, 45, 2], queries=[30, 1, 0, 45, 4], heads=3, kv_heads=1)
    case.margins = 1, 23
    case.check(backend, max_seqlen_q=hint, sinks=normal(3))


@pytest.mark.parametrize("runs", [1, 2, 5, 40])
def test_items_are_split_among_any_number_of_runs(split, runs):
    split(runs)
    case = draw([70, 150, 9, 33], queries=[9, 1, 0, 2], heads=3, kv_heads=1, cache_dtype=E4M3)
    case.margins = 2, 1
    case.check("triton", max_seqlen_q=1, window=(100, None), sinks=normal(3), v_descale=normal(4, 1).abs())


@pytest.mark.parametrize(("counts", "padding"), [([1, 1, 1], 0), ([3, 3, 0, 0], 6), ([0, 0], 2)])
def test_an_even_batch_needs_no_list(split, monkeypatch, counts, padding):
    split(5)
    if not GPU:
        monkeypatch.delattr("headway.decode.paged.kernels.items._list")
    case = draw([70, 150, 9, 33][: len(counts)], queries=[max(1, *counts)] * len(counts))
    case.counts, case.margins = counts, (0, padding)
    case.check("triton", max_seqlen_q=max(counts), sinks=normal(4))


@pytest.mark.parametrize(
    ("tokens", "bounds"),
    [
        (3, [0, 2, 2, 3]),
        (3, [0, 0, 1, 2]),
        (3, [1, 1, 2, 3]),
        (6, [0, 2, 3, 3]),
        (5, [0, 2, 4, 4]),
        (2, [0, 1, 2, 2]),
        (27, [0, 9, 18, 27]),
        (3, [0, 1, 2, 4]),
        (3, [-1, -1, -1, -1]),
        (3, [0, 1, 2, 2**32 + 3]),
        (3, [0, 2**32 + 1, 2, 3]),
        (130, [*[0] * 129, 5, 0]),
    ],
    ids=str,
)
@pytest.mark.usefixtures("unread_indices")
def test_a_batch_that_is_nearly_even_is_listed(split, tokens, bounds):
    split(3)
    case = draw([70, 40, *[9] * (len(bounds) - 3)], heads=2, kv_heads=1, dtype=torch.float32)
    given = case, normal(tokens, 2, 32), ints(bounds, torch.int64)
    results = (attend(*given, backend, max_seqlen_q=1) for backend in BACKENDS)
    torch.testing.assert_close(*results, equal_nan=True)


def test_more_sequences_than_the_listing_reads_at_once():
    counts = [0] * 300
    counts[5], counts[254], counts[255], counts[256], counts[299] = 2, 1, 20, 3, 1
    draw([3 * n for n in counts], queries=counts, heads=1, kv_heads=1).check("triton", max_seqlen_q=1)


@pytest.mark.usefixtures("unread_indices")
def test_a_bound_that_falls_is_seen_across_the_listings_rounds():
    case = draw([5] * 258, queries=[3] + [0] * 256 + [2], heads=1, kv_heads=1)
    q, bounds = case.packed()
    clean = attend(case, q, bounds, "triton")[0]
    bounds[100:258] = 0
    out = attend(case, q, bounds, "triton")[0]
    assert torch.equal(out[:3], clean[:3]) and out[3:].isnan().all()


@every_backend
@pytest.mark.parametrize(("counts", "group"), [([17] * 5, 1), ([1] * 5, 17), ([1, 33, 17], 1)])
def test_the_list_has_room_for_the_most_items(backend, counts, group):
    """Each segment, the margins too, has one row more than fills its tiles."""
    case = draw([40] * len(counts), queries=counts, heads=group, kv_heads=1)
    case.margins = 1, 1
    case.check(backend, max_seqlen_q=1)


@every_backend
@pytest.mark.parametrize(("tokens", "bounds"), [(3, [0]), (0, [0, 0]), (3, [2, 2])])
def test_a_call_with_no_sequence_or_no_token(backend, tokens, bounds):
    case, sinks = draw([9]), normal(4)
    case.lengths, case.table = case.lengths[: len(bounds) - 1], case.table[: len(bounds) - 1]
    out, lse = attend(case, case.q[0].expand(tokens, -1, -1), ints(bounds), backend, sinks=sinks)
    assert out.shape == (tokens, 4, 32) and not out.any() and torch.equal(lse, sinks[:, None].expand(4, tokens))


@every_backend
def test_a_request_with_no_rows_may_hold_anything(backend):
    case = draw([20, 5, 7], queries=[3, 0, 1], kv_heads=1)
    clean = case.check(backend)
    case.lengths[1], case.table[1] = 2**31 - 1, -7
    torch.testing.assert_close(case.attend(backend), clean, rtol=0, atol=0)


@every_backend
@pytest.mark.parametrize("invariant", [False, True])
def test_freed_pages_behind_a_window_are_never_read(backend, invariant):
    case = draw([150, 90], queries=[20, 1], heads=1, kv_heads=1)
    options = {"window": (33, None), "batch_invariant": invariant}
    clean = case.check(backend, **options)
    for b, first in enumerate([130 - 33, 89 - 33]):
        page, row = divmod(first, 16)
        case.k_cache[case.table[b, page], :row] = case.v_cache[case.table[b, page], :row] = torch.nan
        case.table[b, :page] = -1
    torch.testing.assert_close(case.attend(backend, **options), clean, rtol=0, atol=0)


@every_backend
@pytest.mark.parametrize(
    ("entry", "wild", "spoilt"),
    [
        (2, -1, range(3, 9)),
        (2, 13, range(3, 9)),
        (2, 1, range(3, 9)),
        (2, 2**32 + 5, range(3, 9)),
        (0, -(2**63), range(3)),
        (4, 2**31 - 1, range(9, 12)),
    ],
)
@pytest.mark.usefixtures("unread_indices")
def test_a_wild_bound_spoils_only_the_requests_that_it_bounds(backend, entry, wild, spoilt):
    case = draw([20, 7, 9, 30], queries=[3, 2, 4, 3], heads=2, kv_heads=1)
    (q, bounds), others = case.packed(), [t for t in range(12) if t not in spoilt]
    clean, bounds = attend(case, q, bounds, backend, batch_invariant=True), bounds.long()
    bounds[entry] = wild
    for invariant in (False, True):
        out, lse = attend(case, q, bounds, backend, batch_invariant=invariant)
        assert out[spoilt].isnan().all() and lse[:, spoilt].isnan().all()
        exactly = {"rtol": 0, "atol": 0} if invariant else {}
        torch.testing.assert_close((out[others], lse[:, others]), (clean[0][others], clean[1][:, others]), **exactly)


@every_backend
@pytest.mark.usefixtures("unread_indices")
def test_a_missing_key_spoils_only_its_request(backend):
    case = draw([20, 7, 9], queries=[3, 2, 4], kv_heads=1)
    case.margins = 1, 1
    clean = case.check(backend, batch_invariant=True)
    case.table[0, 0], case.lengths[2] = -1, 10**6
    out, lse = case.attend(backend, batch_invariant=True)
    assert out[0, :3].isnan().all() and lse[2].isnan().all()
    assert torch.equal(out[1], clean[0][1]) and torch.equal(lse[1], clean[1][1])


@pytest.mark.skipif(GPU, reason="needs tensors on the CPU")
@pytest.mark.parametrize(
    ("bounds", "words"), [([0, 4, 3], "entry 2 is 3 after 4"), ([0, 2, 6], "entry 2 is 6 after 2")]
)
def test_on_the_host_a_wild_bound_is_an_error(bounds, words):
    case = draw([20, 7], queries=[3, 2])
    with pytest.raises(ValueError, match=f"cu_seqlens_q must rise within q's 5 rows, but {words}"):
        attend(case, case.packed()[0], ints(bounds), None)


def test_the_reference_needs_no_bound_on_the_host(monkeypatch):
    monkeypatch.setattr("headway.decode.paged.reference._on_host", lambda _: False)
    case = draw([20, 7, 9], queries=[3, 0, 4])
    case.margins = 2, 1
    case.check("reference", window=(5, None), alibi_slopes=normal(3, 4).abs())


@pytest.mark.parametrize("graph", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_one_launch_serves_any_mix(graph):
    case, results = draw([300, 50, 41], queries=[40, 1, 1], heads=2, kv_heads=1), []
    q, bounds = case.packed()

    def replay():
        results.append(attend(case, q, bounds, "triton", max_seqlen_q=14))

    if graph:
        replay = capture(replay, q.device).replay
    for case.counts in ([1, 1, 1], [0, 2, 40], [14, 14, 14]):
        case.margins = 0, 42 - sum(case.counts)
        for x, new in zip((q, bounds), case.packed(), strict=True):
            x.copy_(new)
        replay()
        assert not case.failures(*case.padded(*results[-1]))


def test_it_compiles_whole_for_any_number_of_tokens():
    torch.compiler.reset()
    compiled = torch.compile(headway.paged_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for counts in ([5, 2], [3, 0, 9]):
        case = draw([20] * len(counts), queries=counts)
        case.options = {"max_seqlen_q": max(counts), "draft_mask": normal(len(counts), 3, 3) > 0}
        results = (
            case.attend(None, function, batch_invariant=True) for function in (compiled, headway.paged_attention)
        )
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("device", "pairs"), [(DEVICE, 3 * 40 + 1 * 9), ("meta", 6 * 96)])
def test_its_operations_are_counted(device, pairs):
    case = draw([40, 9], queries=[3, 1])
    case.margins = 0, 2
    given = (*case.packed(), case.k_cache, case.v_cache, case.lengths, case.table)
    q, bounds, case.k_cache, case.v_cache, case.lengths, case.table = (x.to(device) for x in given)
    with FlopCounterMode(display=False) as counter:
        attend(case, q, bounds, None)
    assert counter.get_total_flops() == 2 * 4 * pairs * (32 + 32)


def test_the_check_fails_on_a_diagonal_off_by_one():
    case = draw([30, 9], queries=[5, 1])
    assert "out" in case.failures(*case.attend("reference", q_offset=ints([25, 7])))
