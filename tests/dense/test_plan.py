import pytest
import torch

import headway
from headway.call.arguments import named_settings
from headway.call.problem import describe
from headway.dense import sequence
from headway.dense.kernels import KERNELS
from headway.dense.launch.operands import Operands
from headway.dense.plan.planner import _quickest, plan
from headway.runtime.card import A100, H100, Card
from tests.dense.harness import HOPPER, draw


def planned(card, batch=4, length=4096, kv_len=None, heads=8, dim=128, dtype=torch.bfloat16, group=1, **options):
    q = torch.empty(batch, length, heads, dim, dtype=dtype, device="meta")
    k = q.new_empty(batch, kv_len or length, heads // group, dim)
    return plan(describe(q, k, k, *named_settings(q, options)), card)


@pytest.mark.parametrize(
    ("card", "change", "backend", "reason"),
    [
        (H100, {}, "hopper", "hopper is faster"),
        (H100, {"dtype": torch.float32}, "hopper", "forward: hopper_float32_forward"),
        (H100, {"dtype": torch.float32, "dim": 129}, "triton", "no kernel for float32 heads of over 128"),
        (H100, {"dtype": torch.float64}, "reference", "no kernel for torch.float64"),
        (H100, {"dim": 257}, "hopper", "backward: slab_backward"),
        (H100, {"dtype": torch.float8_e4m3fn}, "triton", "too coarse for the LSE"),
        (H100, {"length": 2**30, "batch": 1, "heads": 1}, "reference", "lengths up to"),
        (H100, {"batch": 2**16}, "reference", "rows over all heads"),
        (H100, {"backend": "triton"}, "triton", "backend='triton' was named"),
        (A100, {}, "triton", "needs sm_90, and this GPU is sm_80"),
        (Card(75, 40, 64 << 10, 4 << 20), {}, "reference", "needs sm_80 or later"),
        (None, {}, "reference", "needs an NVIDIA GPU"),
    ],
)
def test_the_back_end_and_why_not_the_others(card, change, backend, reason):
    chosen = planned(card, **change)
    assert chosen.backend == backend
    assert len(chosen.passed_over) == 2 and reason in str(chosen)


def test_deterministic_calls_take_the_kernels_without_atomics():
    def repeatable(chosen):
        return not chosen.forward.anchored and [x.kernel for x in chosen.backward] == ["hopper_dkdv", "hopper_dq"]

    assert repeatable(planned(H100, deterministic=True)) and not repeatable(planned(H100))
    torch.use_deterministic_algorithms(True)
    try:
        assert repeatable(planned(H100)) and not repeatable(planned(H100, deterministic=False))
    finally:
        torch.use_deterministic_algorithms(False)


def test_work_is_scheduled_dynamically_if_uneven_tiles_outnumber_the_sms_or_even_ones_do_by_far():
    assert planned(H100, causal=True).forward.dynamic_schedule
    assert not planned(H100).forward.dynamic_schedule
    assert planned(H100, batch=32).forward.dynamic_schedule
    assert not planned(H100, batch=1, length=256, causal=True).forward.dynamic_schedule


@pytest.mark.parametrize("card", [H100, A100])
def test_the_long_axis_is_split_where_the_short_one_cannot_fill_the_card(card):
    few_rows, few_keys = planned(card, 1, 16, 100_000), planned(card, 1, 100_000, 100)
    assert few_rows.forward.work_tiles > card.sms * 0.7 and few_rows.backward[-1].work_tiles > card.sms * 0.7
    assert few_keys.backward[0].work_tiles > card.sms * 0.7 and few_keys.forward.splits == 1
    for square in (planned(card), planned(card, causal=True), planned(card, 1, 200)):
        assert {tiling.splits for tiling in (square.forward, *square.backward)} == {1}


def test_long_block_ranges_of_uneven_lengths_are_split_in_rounds():
    chosen = planned(H100, 4, 16, 100_000, kv_lengths=torch.empty(4, dtype=torch.int32, device="meta"))
    assert chosen.forward.rounds > 1 and chosen.forward.work_tiles > 2 * H100.sms
    assert planned(H100, 1, 16, 100_000, plan=chosen).name == chosen.name
    assert planned(H100, 4, 16, 1000).forward.rounds == 1


def test_only_what_whole_waves_leave_over_is_split():
    chosen = planned(H100, 1, 4352, heads=24)
    for tiling in (chosen.forward, *chosen.backward):
        whole, split = tiling.parts
        assert whole.work_tiles == 6 * H100.sms and H100.sms * 0.7 < split.work_tiles <= H100.sms
    assert planned(H100, 1, 4224, heads=24).name.count("/1") == 2
    assert planned(H100, 1, 4352, heads=24, plan=chosen).name == chosen.name


@pytest.mark.parametrize(("rows", "keys", "dim"), [(131072, 32768, 128), (126869, 50432, 64), (35623, 32504, 128)])
@pytest.mark.parametrize("batch", [1, 2])
def test_splits_raise_the_peak_memory_by_at_most_a_tenth(batch, rows, keys, dim):
    q, k = (torch.empty(batch, n, 1, dim, dtype=torch.bfloat16, device="meta") for n in (rows, keys))
    problem = describe(q, k, k, *named_settings(q, {"kv_lengths": q.new_empty(batch, dtype=torch.int32)}))
    call = Operands(problem, plan(problem, H100), {})
    forward, backward = (4 * sum(sequence.scratch(call, x).values()) for x in (False, True))
    results, unsplit = 2 * q.nbytes + 2 * k.nbytes, 4 * q.nbytes + 2 * k.nbytes  # the second has dQ's sums
    assert max(q.nbytes + forward, results + backward) < 1.11 * unsplit + (2 << 20)  # with each row's delta


def test_a_causal_backward_pairs_its_tiles_where_a_groups_rows_outgrow_l2():
    def pairs(card=H100, length=8192, **options):
        (tiling,) = planned(card, 3, length, heads=48, group=6, **options).backward
        assert tiling.parts[0].splits == 1
        return tiling.pairs

    assert (pairs(causal=True), pairs(length=40_000, window=(4000, 0))) == (32, 16)
    assert pairs() == pairs(H100._replace(l2_bytes=1 << 30), causal=True) == 0


def test_the_backward_for_mma_sync_takes_one_head_at_a_time_where_a_groups_rows_outgrow_l2():
    (tiling,) = planned(A100._replace(sms=132), 2, 8192, heads=16, dim=256, group=8, causal=True).backward
    assert (tiling.kernel, tiling.splits, tiling.teams) == ("ampere_backward", 8, 8)


def test_long_rows_of_a_padded_narrow_head_are_not_fetched_again_for_every_64_queries():
    assert planned(H100, 8, dim=40, dtype=torch.float16).forward.rows > 64


@pytest.mark.parametrize("card", [A100, A100._replace(arch=120)])
def test_with_mma_sync_the_gluon_kernels_serve_what_they_can(card):
    assert (
        kernels(planned(card)) == kernels(planned(card, dim=72, softcap=9.0)) == ["ampere_forward", "ampere_backward"]
    )
    assert kernels(planned(card, deterministic=True)) == ["ampere_forward", "portable_dkdv", "portable_dq"]
    assert {kernels(planned(card, **x))[0] for x in ({"dim": 59}, {"dtype": torch.float32})} == {"portable_forward"}
    long, short = (planned(card, 256, length, dim=64) for length in (4096, 40))
    assert (long.forward.rows, long.backward[0].keys, short.forward.rows, short.backward[0].keys) == (128, 128, 64, 64)
    assert planned(card, dim=64, plan=short).name == short.name


def test_hopper_takes_them_only_for_many_tiny_sequences_with_options():
    assert kernels(planned(H100, 4096, 49, softcap=9.0)) == ["ampere_forward", "ampere_backward"]
    for chosen in planned(H100, 4096, 49), planned(H100, 4, 49, softcap=9.0), planned(H100, 4096, 65, softcap=9.0):
        assert all(name.startswith("hopper") for name in kernels(chosen))


def test_the_gradient_of_a_small_shared_bias_fills_the_card():
    def tiling(batch, *shape):
        bias = torch.empty(shape, dtype=torch.bfloat16, device="meta")
        return planned(H100, batch, shape[-1], heads=4, dim=32, bias=bias).bias_backward

    assert min(tiling(4096, 4, 49, 49).programs, tiling(4096, 4, 64, 64).programs) > 2 * H100.sms
    assert {x.splits for x in (tiling(4, 4, 49, 49), tiling(64, 64, 4, 49, 49), tiling(64, 4, 1025, 1025))} == {1}


def kernels(chosen):
    return [x.kernel for x in (chosen.forward, *chosen.backward)]


def test_short_axes_take_the_kernels_with_the_least_overhead():
    assert kernels(planned(H100, 64, 4096, 256, dim=32)) == ["hopper_short_forward", "hopper_short_kv_backward"]
    assert kernels(planned(H100, 64, 100, 30_000, dim=64))[1:] == ["hopper_short_q_backward"]
    assert kernels(planned(H100, 4, 16384, 256))[1:] == ["hopper_dkdv", "hopper_dq"]
    assert kernels(planned(H100, 64, 100, 100, softcap=9.0))[0] == "hopper_forward"
    for dim in (32, 64, 128):
        assert kernels(planned(H100, length=8000, dim=dim)) == ["hopper_forward", "hopper_backward"]


def test_wide_heads_over_few_keys_take_the_forwards_with_little_code():
    chosen = {keys: planned(H100, 8, 30_000, keys).forward for keys in (30, 77, 160, 3000)}
    assert KERNELS[chosen[30].kernel].short and chosen[30].rows > 64
    assert [chosen[keys].kernel for keys in (77, 160, 3000)] == ["hopper_lean_forward"] * 2 + ["hopper_forward"]
    in_chunks = [planned(H100, 8, 30_000, keys, dim=80).forward for keys in (77, 160, 3000)]
    assert [x.kernel for x in in_chunks] == ["hopper_short_forward", "hopper_lean_forward", "hopper_forward"]
    assert in_chunks[0].rows > 64 and {x.width for x in in_chunks} == {80}


def test_a_kernel_that_keeps_an_axis_on_chip_refuses_a_longer_one():
    chosen = planned(H100, 64, 4096, 256, dim=32)
    with pytest.raises(ValueError, match="plan names 'hopper_short_"):
        planned(H100, 64, 4096, 257, dim=32, plan=chosen)


def test_a_pinned_kernel_leaves_the_others_to_the_planner():
    free, pinned = planned(H100), planned(H100, plan="hopper_forward:128x128/5")
    assert pinned.forward.splits == 5 and pinned.backward == free.backward
    assert planned(H100, 1, 777, plan=pinned).name == pinned.name
    assert [x.kernel for x in planned(H100, plan="portable_dq:128x64/1").backward] == ["hopper_dkdv", "portable_dq"]
    with pytest.raises(ValueError, match="plan names 'hopper_backward"):
        planned(H100, plan=free, deterministic=True)


def test_a_mask_of_ranges_keeps_the_anchor_and_one_of_bools_does_not():
    ids, bools = (torch.empty(1, 4096, dtype=dtype, device="meta") for dtype in (torch.int32, torch.bool))
    assert planned(H100, mask=headway.Mask.from_segments(ids, ids)).forward.anchored
    assert not planned(H100, mask=bools).forward.anchored


def test_float16_is_anchored_only_where_the_kernel_can_raise_its_anchors():
    assert planned(H100, dtype=torch.float16).forward.anchored
    assert planned(A100).forward.anchored and not planned(A100, dtype=torch.float16).forward.anchored


def test_a_running_maximum_takes_wider_tiles():
    assert planned(H100, causal=True).forward.keys == 64
    assert planned(H100, causal=True, deterministic=True).forward.keys == 128


@pytest.mark.parametrize("dim", [32, 64, 128, 256])
def test_shapes_share_a_few_kernels(dim):
    plans = [planned(H100, batch, length, dim=dim) for batch in (1, 3, 64) for length in (1, 100, 777, 2048, 30001)]
    assert len({tiling[:5] for p in plans for tiling in (p.forward, *p.backward)}) <= (9 if dim <= 128 else 5)


def test_explain_names_the_kernels_and_tiles():
    chosen = headway.explain(*draw()[:3], causal=True)
    assert chosen.backend == ("hopper" if HOPPER else "triton")
    assert f"{chosen.forward.kernel}: {chosen.forward.rows} rows x {chosen.forward.keys} keys" in str(chosen)


@pytest.mark.parametrize(("name", "dtype"), [(None, None), ("bias", torch.float32), ("mask", torch.bool)])
def test_a_growing_cache_is_weighed_once_in_128_tokens(name, dtype):
    before = _quickest.cache_info().misses
    for keys in range(1025, 1025 + 256):
        planned(H100, 3, 1, keys, **{name: torch.empty(3, 1, 1, keys, dtype=dtype, device="meta")} if name else {})
    assert _quickest.cache_info().misses - before == 2


def packed_backward(sequences, longest, group):
    q, bounds = (torch.empty(x, device="meta") for x in ((32768, 32, 128), sequences + 1))
    q, bounds, options = q.bfloat16(), bounds.int(), {"layout": "thd", "causal": True}
    k = q.new_empty(32768, 32 // group, 128)
    settings = named_settings(q, options, (bounds, bounds, longest, longest))
    return [x.kernel for x in plan(describe(q, k, k, *settings), H100).backward]


@pytest.mark.parametrize("group", [1, 4])
def test_packed_sequences_are_planned_by_the_lengths_that_have_the_work(group):
    assert packed_backward(15, 5000, group) == packed_backward(200, 28000, group) == ["hopper_backward"]
    assert packed_backward(100, 1300, group) == ["hopper_dkdv", "hopper_dq"]


def test_a_backward_gives_up_the_room_for_its_next_keys_only_where_that_repays():
    assert [planned(H100, 4, rows, 16384, dim=64).backward[0].folded for rows in (256, 4096)] == [False, True]
    assert planned(H100, 4, 256, 16384, dim=64, plan="hopper_backward:128x128/1").backward[0].folded
    assert [planned(H100, **options).backward[0].stages for options in ({}, {"softcap": 5.0})] == [3, 2]
