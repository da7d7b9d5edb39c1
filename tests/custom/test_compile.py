"""Score functions compile into the Hopper kernels, the portable ones and the paged one."""

import pytest
import torch

from headway.call.arguments import named_settings
from headway.call.custom.calls import with_function
from headway.call.custom.program import PRIMITIVES, parse
from headway.call.problem import describe
from headway.decode.paged.launches import steps_for
from headway.decode.paged.plan import plan_for
from headway.dense import sequence
from headway.dense.launch.operands import Operands
from headway.dense.plan.planner import plan
from headway.runtime.card import A100, H100
from tests.compiling import TRITONS, compile_all
from tests.custom.test_attention import relative, relative_tensors
from tests.custom.test_functions import FUNCTIONS
from tests.dense.harness import DEVICE
from tests.paged.test_plans import problem as paged_problem


def dense(card, score_mod, dim, **options):
    q = torch.empty(4, 8192, 2, dim, dtype=torch.bfloat16, device=DEVICE)
    problem = with_function(describe(q, q, q, *named_settings(q, options)), score_mod, q)
    strides = dict.fromkeys(("q", "k", "v", "out", "dout", "dq", "dk", "dv"), q.stride())
    return Operands(problem, plan(problem, card), strides)


def main_kernels():
    def capped_and_sloped(s, b, h, i, j):
        return 30 * torch.tanh(s / 30) + (j - i) * torch.exp2(-(h + 1) / 2)

    def gated_prefix(s, b, h, i, j):
        return torch.where(j < 16, -s * gate[j], s)

    table, gate = relative(**relative_tensors()), torch.empty(16, device=DEVICE)
    yield "forward", sequence.forward(dense(H100, table, 64))[0], 90
    yield "backward", sequence.backward(dense(H100, capped_and_sloped, 128))[2], 90
    yield "unchosen", sequence.backward(dense(H100, gated_prefix, 64))[2], 90
    steps = sequence.backward(dense(A100, table, 64, deterministic=True), ["captured_sums0", "captured_sums1"])
    yield from ((f"stage {i}", x, 80) for i, x in enumerate(steps[-2:]))


def every_primitive():
    """In the paged kernel's smallest tile, where a thread has two scores."""

    def everything(s, *indices):
        return sum(function(s.clone(), *indices) for function in FUNCTIONS.values())

    call = with_function(paged_problem(batch=1, length=16), everything, torch.empty(0, device=DEVICE))
    assert set(PRIMITIVES) <= {step.op for step in parse(call.custom.text)[0].steps}
    smallest = (chosen := plan_for(call, A100))._replace(cut=chosen.cut._replace(keys=16))
    yield "paged", steps_for(call, smallest).launches[0], 80


@pytest.mark.parametrize("triton", TRITONS)
def test_kernels_fit(triton):
    for name, cost in compile_all(main_kernels, triton).items():
        assert cost.shared_bytes <= H100.shared_bytes and not cost.serialised_wgmma, (name, cost)
        assert name != "forward" or not cost.spilled_bytes, cost


@pytest.mark.parametrize("triton", TRITONS[:1])
def test_every_primitive_compiles(triton):
    assert compile_all(every_primitive, triton)
