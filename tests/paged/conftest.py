import pytest
import torch

from headway.decode.paged import ops
from headway.decode.paged.plan import has_prompts, plan_for


@pytest.fixture(autouse=True)
def modelled_hopper(request, monkeypatch):
    """Without a GPU, tests of the Hopper back end run its kernels on the model of Hopper."""
    if (
        not torch.cuda.is_available()
        and getattr(getattr(request.node, "callspec", None), "params", {}).get("backend") == "hopper"
    ):
        from tests.dense import hopper_model

        hopper_model.install(monkeypatch)


@pytest.fixture
def split(monkeypatch):
    """Share keys among so many runs, with tiles and rounds so small that short sequences take every path."""

    def replan(runs):
        def shrunk(problem, card):
            plan = plan_for(problem, card)
            lists = problem.packed and not has_prompts(problem)
            cut = plan.cut._replace(keys=16, split=True, lanes=2, many=True, lists=lists)
            return plan._replace(cut=cut, runs=runs, merge_rows=2, merge_depth=2)

        monkeypatch.setattr(ops, "plan_for", shrunk)
        ops._prepare.cache_clear()

    yield replan
    ops._prepare.cache_clear()
