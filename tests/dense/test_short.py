"""The Hopper kernels for few keys and for few rows, pinned whatever the planner would take."""

import pytest
import torch

import headway
from headway.dense.kernels import KERNELS, kernel_in
from tests.dense.harness import assert_accurate, check_packed, draw, every_kernel, ints, on_hopper, run
from tests.dense.test_scores import normal


def candidates(kernel, backend, q, k, v, parts=1):
    names = headway.explain(q, k, v, backend=backend).candidates
    chosen = [f"{name[:-1]}{parts}" for name in names if kernel_in(name) is KERNELS[kernel] and name.endswith("/1")]
    assert chosen
    return chosen


def check_each(kernel, backend, problem, parts=1, **options):
    """With NaN past the lengths."""
    hidden = [x.clone() for x in problem]
    for x, name in zip(hidden, ("q_lengths", "kv_lengths", "kv_lengths", "q_lengths"), strict=False):
        for entry, length in enumerate(options.get(name, ())):
            x[entry, length:] = torch.nan
    for plan in candidates(kernel, backend, *problem[:3], parts):
        assert_accurate(run(backend, *hidden, plan=plan, **options), *problem, **options)


@on_hopper
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(
    ("kv_len", "dim", "v_dim"), [(100, 32, 32), (620, 40, 64), (120, 64, 64), (200, 128, 96), (100, 80, 80)]
)
def test_forward_with_keys_that_stay_and_that_stream(backend, kv_len, dim, v_dim, parts):
    problem = draw(3, 300, kv_len, heads=2, kv_heads=1, dim=dim, v_dim=v_dim)
    lengths = {"q_lengths": ints(300, 70, 200), "kv_lengths": ints(kv_len, min(90, kv_len - 9), 0)}
    check_each("hopper_short_forward", backend, problem, parts, **lengths)


@on_hopper
@pytest.mark.parametrize("options", [{"causal": True}, {"window": (70, 9), "scale": -0.1}, {"window": (400, 0)}])
@pytest.mark.parametrize("kv_len", [120, 700])
def test_forward_strips_that_see_different_keys(backend, kv_len, options):
    check_each("hopper_short_forward", backend, draw(1, 290, kv_len, heads=1, dim=32), **options)


@on_hopper
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(("kv_len", "dim"), [(200, 32), (330, 64), (100, 64), (64, 128)])
@pytest.mark.parametrize("row", [3, 169])
def test_forward_repeats_where_one_row_overflows_its_anchor(backend, row, kv_len, dim, parts):
    q, k, v, dout = draw(2, 170, kv_len, heads=1, dim=dim, dtype=torch.bfloat16)
    q[..., 0] = k[..., 0] = 0
    q[0, row, :, 0], k[0, kv_len - 9, :, 0] = 8, 200
    check_each("hopper_short_forward", backend, (q, k, v, dout), parts, kv_lengths=ints(kv_len, 70))


ONE_LOOP = pytest.mark.parametrize(("kernel", "dim"), [("hopper_short_forward", 32), ("hopper_lean_forward", 128)])


@on_hopper
@ONE_LOOP
@pytest.mark.parametrize("score", [-120, -70, 120])
def test_forward_rows_that_see_none_of_the_keys_of_an_anchor(backend, kernel, dim, score):
    q, k, v, dout = draw(1, 130, heads=1, dim=dim, dtype=torch.bfloat16)
    q[..., 0], k[..., 0] = dim**0.5, score
    check_each(kernel, backend, (q, k, v, dout), window=(5, 5))


@on_hopper
@ONE_LOOP
def test_forward_packed(backend, kernel, dim):
    problem = draw(1, 400, 300, heads=1, dim=dim)
    for plan in candidates(kernel, backend, *problem[:3]):
        check_packed(backend, *problem, [2, 2, 300, 390], [0, 30, 290, 300], {"plan": plan}, causal=True)


@on_hopper
@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize(("q_len", "dim", "v_dim"), [(250, 32, 20), (100, 64, 64), (9, 96, 128)])
def test_backward_over_few_rows_with_lengths(backend, q_len, dim, v_dim, parts):
    problem = (*draw(3, q_len, 450, heads=1, dim=dim, v_dim=v_dim), normal(3, 1, q_len))
    lengths = {"q_lengths": ints(q_len, 5, 0), "kv_lengths": ints(450, 70, 200)}
    check_each("hopper_short_q_backward", backend, problem, parts, **lengths)


@on_hopper
@pytest.mark.parametrize("parts", [1, 2])
def test_backward_clears_the_keys_on_both_sides_of_a_window(backend, parts):
    problem = draw(1, 130, 600, heads=2, dim=32)
    check_each("hopper_short_q_backward", backend, problem, parts, window=(100, 3), q_offset=250, scale=-0.2)


@on_hopper
@pytest.mark.parametrize("parts", [1, 3, 4])
@pytest.mark.parametrize(("kv_len", "dim", "v_dim"), [(250, 32, 20), (77, 64, 64), (9, 96, 128)])
def test_backward_over_few_keys_with_lengths(backend, kv_len, dim, v_dim, parts):
    problem = (*draw(3, 330, kv_len, heads=2, kv_heads=1, dim=dim, v_dim=v_dim), normal(3, 2, 330))
    lengths = {"q_lengths": ints(330, 70, 200), "kv_lengths": ints(kv_len, 5, 0)}
    check_each("hopper_short_kv_backward", backend, problem, parts, **lengths)


@on_hopper
@pytest.mark.parametrize("parts", [1, 4])
def test_backward_clears_the_rows_on_both_sides_of_a_window(backend, parts):
    problem = draw(1, 600, 130, heads=4, kv_heads=2, dim=32)
    check_each("hopper_short_kv_backward", backend, problem, parts, window=(100, 3), q_offset=-200, scale=-0.2)


FOLDING = pytest.mark.parametrize("kernel", [name for name, kernel in KERNELS.items() if kernel.folds])


@on_hopper
@FOLDING
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("shift", "scale"), [(0, 1e-29), (0, 9.0), (3000, 0.25), (-3000, 0.25)])
def test_narrow_heads_fold_statistics_of_any_size(backend, kernel, dtype, shift, scale):
    q, k, v, dout = draw(2, 100, 150, heads=1, dim=32, dtype=dtype)
    q[..., 0], k[..., 0] = 4, shift
    lengths = {"q_lengths": ints(100, 30), "kv_lengths": ints(150, 1)}
    check_each(kernel, backend, (q, k, v, dout, normal(2, 1, 100)), scale=scale, **lengths)


@on_hopper
@FOLDING
def test_folded_deltas_cancel_in_rows_with_one_key(backend, kernel):
    q, k, v, dout = draw(1, 200, 1, heads=1, dim=32)
    check_each(kernel, backend, (q, k, v.round(), dout.mul(64).round()))


@every_kernel
@pytest.mark.parametrize("parts", [1, 2, 4, 6])
def test_the_parts_of_a_backward_divide_a_groups_heads(backend, parts):
    kernel = "hopper_backward" if backend == "hopper" else "portable_dkdv"
    problem = draw(1, 150, 70, heads=8, kv_heads=2, dim=16)
    plan = headway.explain(*problem[:3], backend=backend, plan=candidates(kernel, backend, *problem[:3], parts)[0])
    assert plan.backward[0].teams == {6: 2}.get(parts, parts)
    check_each(kernel, backend, problem, parts, causal=True)
