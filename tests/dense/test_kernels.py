"""The table of kernels: its allow-lists keep an option away from every kernel that would ignore it."""

import pytest
import torch

from headway.call.arguments import ARGUMENTS, named_settings
from headway.call.problem import Problem, describe
from headway.dense.kernels import KERNELS, PLAIN, STEADY, shapes_for
from headway.dense.plan.planner import plan, whole_tiling
from headway.runtime.card import H100
from tests.dense.conftest import forget_plans

SHORTCUTS = {"hopper_lean_forward", "hopper_short_forward", "hopper_short_q_backward", "hopper_short_kv_backward"}


def small_problem(dim, **options):
    """It is short enough for every kernel."""
    q = torch.empty(64, 64, 8, dim, dtype=torch.bfloat16, device="meta")
    return describe(q, q, q, *named_settings(q, options))


def offered(dims=(32, 64, 128, 256)):
    problems = map(small_problem, dims)
    return [whole_tiling(problem, H100, shape) for problem in problems for shape in shapes_for(problem, H100, "hopper")]


@pytest.fixture
def unknown_option(monkeypatch):
    """Call it to give every problem an option that the table has never heard of."""
    given = Problem.given.fget
    forget_plans()
    yield lambda: monkeypatch.setattr(Problem, "given", property(lambda problem: given(problem) | {"temperature"}))
    forget_plans()


def test_an_unknown_option_reaches_no_short_or_lean_kernel_anchor_or_fold(unknown_option):
    without = offered()
    assert {x.kernel for x in without} > SHORTCUTS
    assert any(x.anchored for x in without) and any(x.folded for x in without)
    unknown_option()
    assert {x.kernel for x in offered()} == {x.kernel for x in without} - SHORTCUTS
    assert not any(x.anchored or x.folded for x in offered())
    chosen = plan(small_problem(128), H100)
    assert chosen.forward.kernel == "hopper_forward" and not chosen.forward.anchored


@pytest.mark.parametrize("kernel", sorted(SHORTCUTS))
def test_an_unknown_option_cannot_pin_such_a_kernel(kernel, unknown_option):
    name = next(x.name for x in offered([128]) if x.kernel == kernel)
    unknown_option()
    with pytest.raises(ValueError, match=f"plan names '{kernel}"):
        plan(small_problem(128, plan=name), H100)


def test_the_allow_lists_name_real_options_and_a_plain_one_changes_no_score():
    lists = [x for kernel in KERNELS.values() for x in (kernel.takes, kernel.anchors, kernel.folds) if x]
    assert {PLAIN, STEADY} <= set(lists) and frozenset().union(*lists) <= ARGUMENTS.keys()
    assert not any(ARGUMENTS[name].changes_scores for name in PLAIN)
