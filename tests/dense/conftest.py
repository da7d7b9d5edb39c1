import pytest
import torch

from headway.dense import passes
from headway.dense.kernels import KERNELS
from headway.dense.plan import planner


def forget_plans():
    for cache in (planner.plan, planner._quickest, passes._prepare, passes._prepare_plain):
        cache.cache_clear()


@pytest.fixture(autouse=True)
def modelled_hopper(request, monkeypatch):
    """Without a GPU, tests of the Hopper back end run its kernels on `hopper_model`.

    The planner would give most of them short kernels. It is swayed to the persistent ones, unless a test is `short`.
    """
    backend = getattr(getattr(request.node, "callspec", None), "params", {}).get("backend")
    if not torch.cuda.is_available() and backend == "hopper":
        from tests.dense import hopper_model

        hopper_model.install(monkeypatch)
    if backend == "hopper":
        duration, short = planner.duration, request.node.get_closest_marker("short") is not None

        def swayed(problem, card, tiling, *widths):
            kernel = KERNELS[tiling.kernel]
            return duration(problem, card, tiling, *widths) * (1 if kernel.short == short and kernel.splits else 1e6)

        monkeypatch.setattr(planner, "duration", swayed)
        forget_plans()
        request.addfinalizer(forget_plans)
