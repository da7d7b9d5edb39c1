import pytest

from headway.dense import passes, plan
from tests.dense.harness import GPU


def forget_plans():
    for cache in (plan.plan, plan._quickest, passes._prepare, passes._prepare_plain):
        cache.cache_clear()


@pytest.fixture(autouse=True)
def modelled_hopper(request, monkeypatch):
    """Without a GPU, tests of the Hopper back end run its kernels on `hopper_model`.

    The planner would give most of them short kernels. It is swayed to those for long walks, unless a test is `short`.
    """
    backend = getattr(getattr(request.node, "callspec", None), "params", {}).get("backend")
    if not GPU and backend == "hopper":
        from tests.dense import hopper_model

        hopper_model.install(monkeypatch)
    if backend == "hopper":
        duration, short = plan.duration, request.node.get_closest_marker("short") is not None

        def swayed(problem, card, tiling, *widths):
            return duration(problem, card, tiling, *widths) * (1 if tiling.short == short and not tiling.lean else 1e6)

        monkeypatch.setattr(plan, "duration", swayed)
        forget_plans()
        request.addfinalizer(forget_plans)
