"""Split tiles give the results of whole ones, and any candidate may be pinned."""

import pytest
import torch

import headway
from headway.dense.kernels import kernel_in
from headway.runtime.card import card_of
from tests.dense.harness import (
    DEVICE,
    assert_accurate,
    check_packed,
    draw,
    every_kernel,
    every_plain_kernel,
    ints,
    on_hopper,
    run,
)
from tests.dense.test_masks import prepared
from tests.dense.test_scores import normal


def split(count, backend, q, k, v, **options):
    """The call's own plan, with every kernel's tiles in `count` parts."""
    chosen = headway.explain(q, k, v, backend=backend, **options)
    return "+".join(tiling._replace(splits=count).name for tiling in (chosen.forward, *chosen.backward))


def check_split(count, backend, problem, truth=None, **options):
    results = run(backend, *problem, plan=split(count, backend, *problem[:3], **options), **options)
    assert_accurate(results, *problem, **options | (truth or {}))


@every_kernel
@pytest.mark.parametrize(("q_len", "dim", "v_dim"), [(200, 20, 20), (70, 192, 72)])
def test_lengths_and_a_window(backend, q_len, dim, v_dim):
    """The second sequence has fewer tiles than parts, and NaN past its lengths."""
    problem = draw(2, q_len, 330, heads=1, dim=dim, v_dim=v_dim)
    options = {"q_lengths": ints(200, 9), "kv_lengths": ints(330, 20), "window": (150, 40), "q_offset": ints(140, 0)}
    hidden = [x.clone() for x in problem]
    for x, length in zip(hidden, (9, 20, 20, 9), strict=True):
        x[1, length:] = torch.nan
    results = run(backend, *hidden, plan=split(2, backend, *problem[:3], **options), **options)
    assert_accurate(results, *problem, **options)


@every_kernel
def test_more_parts_than_are_joined_at_once(backend):
    problem = draw(1, 3, 1100, heads=1, dim=16)
    plan = "+".join(name for name in split(9, backend, *problem[:3]).split("+") if not kernel_in(name).by_keys)
    assert_accurate(run(backend, *problem, plan=plan, scale=1.0), *problem, scale=1.0)


@every_plain_kernel
@pytest.mark.parametrize(("splits", "rounds"), [(4, 4), (6, 3)])
def test_rounds_that_halve(backend, splits, rounds):
    """The second sequence runs out of tiles before the last round, and has keys on both sides that no row sees."""
    problem = draw(2, 9, 1400, heads=1, dim=32)
    options = {"kv_lengths": ints(1400, 700), "window": (1250, 0), "q_offset": ints(1391, 1800)}
    chosen = headway.explain(*problem[:3], backend=backend, **options)
    names = [x._replace(splits=splits, rounds=rounds).name for x in (chosen.forward, *chosen.backward) if not x.by_keys]
    pinned = headway.explain(*problem[:3], backend=backend, plan="+".join(names), **options)
    assert (pinned.forward.splits, pinned.forward.rounds) == (splits, rounds)
    assert_accurate(run(backend, *problem, plan=pinned, **options), *problem, **options)


@every_kernel
@pytest.mark.parametrize("kind", ["dense", "segments"])
def test_every_option(backend, kind):
    (mask, bools), problem = prepared(kind), draw(1, 260, 400, heads=2 if kind == "dense" else 1, kv_heads=1, dim=16)
    options = {"sinks": normal(problem[0].shape[2]) + 4, "dropout": 0.2, "dropout_seed": ints(1, dtype=torch.int64)}
    check_split(2, backend, (*problem, normal(1, problem[0].shape[2], 260)), {"mask": bools}, mask=mask, **options)


@on_hopper
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_remainder(backend, deterministic):
    """Each head's first tile is split, and the rest are whole. The second sequence has keys only in that one."""
    problem = draw(2, 270, 300, heads=2, kv_heads=1, dim=32)
    options = {"kv_lengths": ints(300, 100), "sinks": normal(2) + 4, "deterministic": deterministic}
    backward = ["hopper_dkdv", "hopper_dq"] if deterministic else ["hopper_backward"]
    plan = "+".join(["hopper_forward:192x128/2@1", *(f"{kernel}:128x128/4@1" for kernel in backward)])
    chosen = headway.explain(*problem[:3], backend=backend, plan=plan, **options)
    assert chosen.name == plan and all(len(x.parts) == 2 for x in (chosen.forward, *chosen.backward))
    assert_accurate(run(backend, *problem, plan=plan, **options), *problem, **options)


@on_hopper
def test_a_remainder_under_a_window_and_beyond_the_tiles(backend):
    """The forward has only two tiles, so it splits them all."""
    problem, plan = draw(1, 200, 400, heads=1, dim=32), "hopper_forward:192x128/2@2+hopper_backward:128x128/2@2"
    pinned = headway.explain(*problem[:3], backend=backend, plan=plan, window=(150, 0))
    assert (pinned.forward.remainder, pinned.backward[0].remainder) == (0, 2)
    assert_accurate(run(backend, *problem, plan=plan, window=(150, 0)), *problem, window=(150, 0))


@on_hopper
def test_who_takes_no_remainder(backend):
    q, k, v, _ = draw(1, 300, dim=32)
    with pytest.raises(ValueError, match="a remainder needs a persistent kernel"):
        headway.attention(q, k, v, backend=backend, plan="hopper_short_forward:64x64/2@1")
    with pytest.raises(ValueError, match="neither packed nor stacked"):
        cu = ints(0, 300)
        headway.attention_varlen(q[0], k[0], v[0], cu, cu, backend=backend, plan="hopper_forward:192x128/2@1")


@every_kernel
def test_packed(backend):
    problem = draw(1, 150, 300, heads=1, dim=16)
    hints = {"plan": split(2, backend, *problem[:3])}
    check_packed(backend, *problem, [2, 2, 140], [0, 30, 290], hints, causal=True)


@every_kernel
def test_one_part_far_above_the_rest(backend):
    """On Hopper, that part's anchor overflows, and it is repeated."""
    q, k, v, dout = draw(1, 5, 512, heads=1, **{"dtype": torch.bfloat16} if backend == "hopper" else {})
    k[:, 500] = q[:, 0] * 20
    check_split(2, backend, (q, k, v, dout))


@every_kernel
def test_each_kernel_among_the_candidates(backend):
    problem = draw(1, 20, 130, heads=1, dim=32)
    chosen = headway.explain(*problem[:3], backend=backend)
    assert set(chosen.name.split("+")) <= set(chosen.candidates)
    for name in [chosen, *(name for name in chosen.candidates if name.endswith("/1") and name not in chosen.name)]:
        assert_accurate(run(backend, *problem, plan=name), *problem)


FIRST_FORWARD = "ampere_forward" if card_of(torch.device(DEVICE)).by_warps else "portable_forward"


@pytest.mark.parametrize(
    ("plan", "error", "message"),
    [
        (3, TypeError, "plan must be what explain returned"),
        ("fast", ValueError, rf"plan names 'fast'.* can take: {FIRST_FORWARD}:\d+x\d+/N"),
        ("portable_dq:64x64/0", ValueError, "With N from 1 to 64"),
        ("portable_dq:64x64/33x2", ValueError, "With N from 1 to 64"),
    ],
)
def test_bad_plans(plan, error, message):
    with pytest.raises(error, match=message):
        headway.attention(*draw(1, 5)[:3], backend="triton", plan=plan)


def test_a_plan_names_one_kernel_for_a_job():
    forward = headway.explain(*draw(1, 5)[:3], backend="triton").forward
    with pytest.raises(ValueError, match="two kernels for one job"):
        headway.attention(*draw(1, 5)[:3], backend="triton", plan=f"{forward.name}+{forward._replace(splits=2).name}")


def test_only_the_keys_are_split_in_rounds():
    dkdv = headway.explain(*draw(1, 5)[:3], backend="triton").backward[0]
    with pytest.raises(ValueError, match="only a kernel that splits the keys takes rounds"):
        headway.attention(*draw(1, 5)[:3], backend="triton", plan=dkdv._replace(splits=2, rounds=2).name)


def test_the_reference_takes_no_plan():
    with pytest.raises(ValueError, match="plan names kernels, and this call runs the reference"):
        headway.attention(*draw(1, 5)[:3], backend="reference", plan="portable_dq:64x64/1")
