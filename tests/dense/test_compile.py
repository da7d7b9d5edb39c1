"""Every kernel family compiles and fits, with no GPU, under each Triton."""

import pytest
import torch

from headway.dense.launches import Launches
from headway.dense.options import settings
from headway.dense.plan import plan
from headway.dense.problem import describe
from headway.device.card import A100, H100, RTX_3090
from tests.compiling import TRITONS, compile_all

CARDS = {card.arch: card for card in (A100, RTX_3090, H100)}


def problem_of(backend, dim, kind):
    """A "main" problem is plain bf16. "rare" has every option that changes code, and values of another size."""
    if kind == "rare":
        q, v = (torch.empty(9000, 8, n, dtype=torch.float16, device="meta") for n in (dim, 72))
        cu = torch.empty(4, dtype=torch.int64, device="meta")
        return describe(
            q, q, v, *settings(q, "thd", True, (9, None), scale=-1.0, backend=backend, packing=(cu, cu, None, None))
        )
    q = torch.empty(4, 8192, 8, dim, dtype=torch.bfloat16 if kind == "main" else torch.float32, device="meta")
    return describe(q, q, q, *settings(q, backend=backend))


def launches(backend, arch, cases):
    for dim, kind in cases:
        problem = problem_of(backend, dim, kind)
        names = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
        strides = {name: torch.empty(problem.shape_of(name), device="meta").stride() for name in names}
        every = Launches(problem, plan(problem, CARDS[arch]), strides)
        for launch in (every.forward(), *every.backward(["dlse"])):
            yield f"{kind} {launch.kernel.__name__} {dim}", launch, arch


@pytest.mark.parametrize("triton", TRITONS)
@pytest.mark.parametrize(
    ("backend", "arch", "cases"),
    [
        pytest.param("hopper", 90, [(32, "main"), (64, "main")], id="hopper narrow"),
        pytest.param("hopper", 90, [(128, "main"), (256, "main")], id="hopper wide"),
        pytest.param("hopper", 90, [(192, "rare")], id="hopper rare"),
        pytest.param("triton", 80, [(64, "main"), (128, "main"), (40, "rare")], id="sm_80"),
        pytest.param("triton", 86, [(256, "main"), (256, "float32")], id="sm_86"),
        pytest.param("triton", 90, [(128, "main")], id="sm_90"),
    ],
)
def test_kernels_fit(triton, backend, arch, cases):
    for name, cost in compile_all(launches, triton, backend, arch, cases).items():
        assert cost.shared_bytes <= CARDS[arch].shared_bytes, (name, cost)
        assert not cost.serialised_wgmma, (name, cost)
        assert not (name.startswith("main") and cost.spilled_bytes), (name, cost)
