"""The backward for heads of over 256, which passes P and dS through memory a slab of rows at a time."""

import pytest
import torch

import headway
from headway.call.arguments import named_settings
from headway.call.problem import describe
from headway.dense.launch import slabs
from headway.dense.plan.planner import plan
from headway.runtime.card import H100
from tests.dense.conftest import forget_plans
from tests.dense.harness import DEVICE, assert_accurate, check, check_packed, draw, ints, run

PLAN = "slab_backward:128x128/1"


@pytest.fixture
def depth(request, monkeypatch):
    """So many tiles of rows in a slab."""
    monkeypatch.setattr(slabs, "_FEWEST", getattr(request, "param", 2))
    monkeypatch.setattr(slabs, "_MOST", getattr(request, "param", 2))
    forget_plans()
    request.addfinalizer(forget_plans)


@pytest.mark.parametrize(("dim", "v_dim", "depth"), [(512, 512, 2), (264, 24, 1), (40, 300, 3)], indirect=["depth"])
def test_head_sizes_and_lengths(depth, dim, v_dim):
    problem = draw(2, 270, 150, heads=2, kv_heads=1, dim=dim, v_dim=v_dim)
    assert headway.explain(*problem[:3], backend="triton").name.endswith(PLAN)
    check("triton", *problem, causal=True, q_offset=-9, kv_lengths=ints(150, 99), q_lengths=ints(3, 270))


def test_every_option(depth):
    problem = draw(1, 260, heads=2, kv_heads=1, dim=264, v_dim=16)
    mask = torch.rand(1, 2, 260, 260, device=DEVICE) < 0.7
    mask[:, 0, 128:256, :128] = False
    options = {"bias": torch.randn(2, 260, 260, device=DEVICE), "mask": mask, "softcap": 4.0, "window": (190, 9)}
    options |= {"sinks": torch.ones(2, device=DEVICE), "alibi_slopes": torch.rand(2, device=DEVICE)}
    options |= {"dropout": 0.2, "dropout_seed": ints(5, dtype=torch.int64)[0]}
    check("triton", *problem, torch.randn(1, 2, 260, device=DEVICE), plan=PLAN, **options)


def test_packed_sequences_and_documents(depth):
    problem = draw(1, 400, heads=1, dim=264, v_dim=16)
    check_packed("triton", *problem, (3, 70, 70, 390), (0, 9, 20, 400), causal=True)
    ids = (torch.arange(400, device=DEVICE) // 170)[None]
    results = run("triton", *problem, mask=headway.Mask.from_segments(ids, ids), plan=PLAN)
    assert_accurate(results, *problem, mask=ids == ids.T)


def test_a_tile_that_only_the_keys_range_includes():
    """The first keys are seen by the first and the last block of rows, and so they visit the middle one too."""
    problem, start = draw(1, 257, 129, heads=1, dim=264, v_dim=16), torch.arange(257, device=DEVICE)[None] & 128
    mask = headway.Mask.from_ranges(start, start + 9)
    assert_accurate(run("triton", *problem, mask=mask, plan=PLAN), *problem, mask=mask.to_dense(129))


@pytest.mark.parametrize("length", [4096, 65536])
def test_the_scratch_is_linear_in_length(length):
    q, k = (torch.empty(1, length, heads, 512, dtype=torch.bfloat16, device="meta") for heads in (16, 2))
    problem = describe(q, k, k, *named_settings(q, {"causal": True}))
    sizes = slabs.scratch(problem, *plan(problem, H100).backward)
    assert sizes == {"slab_p": q.numel(), "slab_ds": q.numel(), "carried_dk": k.numel(), "carried_dv": k.numel()}


def test_it_takes_no_splits():
    with pytest.raises(ValueError, match="plan names 'slab_backward:128x128/2', but that kernel takes no splits"):
        headway.explain(*draw(dim=512)[:3], plan="slab_backward:128x128/2")
