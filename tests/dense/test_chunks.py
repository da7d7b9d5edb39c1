"""Heads that the persistent Hopper kernels hold as two chunks of columns."""

import pytest
import torch

import headway
from tests.dense.harness import DEVICE, assert_accurate, check, check_packed, draw, ints, on_hopper, run

SIZES = [(72, 72), (80, 65), (96, 96), (88, 40), (136, 136), (160, 160), (192, 128), (136, 64), (192, 192)]


@on_hopper
@pytest.mark.parametrize(("dim", "v_dim"), SIZES)
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_size(backend, dim, v_dim, deterministic):
    problem = draw(batch=1, q_len=210, kv_len=270, heads=2, kv_heads=1, dim=dim, v_dim=v_dim, dtype=torch.bfloat16)
    check(backend, *problem, causal=True, q_offset=50, kv_lengths=ints(259), deterministic=deterministic)


@on_hopper
@pytest.mark.parametrize(("dim", "v_dim"), [(80, 80), (96, 96), (160, 160), (192, 128)])
def test_every_candidate(backend, dim, v_dim):
    problem = draw(batch=1, q_len=330, heads=1, dim=dim, v_dim=v_dim, dtype=torch.float16)
    tiles = {name.split("/")[0] for name in headway.explain(*problem[:3], backend=backend).candidates}
    for tile in sorted(x for x in tiles if x.startswith("hopper") and "short" not in x):
        check(backend, *problem, plan=f"{tile}/{1 if 'lean' in tile else 2}")
        check(backend, *problem, window=(100, 0), plan=f"{tile}/1")


@on_hopper
@pytest.mark.parametrize(("dim", "v_dim"), [(80, 80), (192, 128)])
def test_with_options(backend, dim, v_dim):
    problem = draw(batch=1, q_len=140, dim=dim, v_dim=v_dim)
    bias, mask = torch.randn(2, 140, 140, device=DEVICE).to(problem[0].dtype), torch.rand(140, 140, device=DEVICE) < 0.7
    check(backend, *problem, bias=bias, mask=mask, softcap=4.0, sinks=torch.ones(2, device=DEVICE))
    check_packed(backend, *problem, (3, 70, 131), (0, 9, 140), causal=True)


@on_hopper
@pytest.mark.parametrize(("dim", "option"), [(32, "bias"), (40, "bias"), (64, "bias"), (64, "alibi_slopes")])
def test_each_group_adds_a_chunk_of_a_narrow_dq(backend, dim, option):
    problem = draw(1, 150, 260, dim=dim)
    terms = {"alibi_slopes": problem[0].new_full((2,), 0.1), "bias": draw(1, 150, heads=1, dim=260)[0][0, :, 0]}
    given = {option: terms[option]}
    results = run(backend, *problem, causal=True, plan="hopper_backward:64x128/1", **given)
    assert_accurate(results, *problem, causal=True, **given)
