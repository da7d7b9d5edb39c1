"""Every persistent Hopper kernel fits shared memory, at every width and beside every option that takes some.

Compiling them all would take an hour. So the model adds up what each allocates, and only the fullest are compiled.
"""

import itertools
import math
from unittest import mock

import pytest
import torch

from headway import Mask
from headway.call.arguments import named_settings
from headway.call.custom.calls import with_function
from headway.call.problem import describe
from headway.call.strides import padded_strides
from headway.dense import passes
from headway.dense.kernels import KERNELS, shapes_for
from headway.dense.launch.operands import Operands
from headway.dense.launch.scores import BiasLayout
from headway.dense.plan.planner import plan, whole_tiling
from headway.runtime import card
from headway.runtime.arguments import Tiles
from headway.runtime.card import H100
from tests.compiling import TRITONS, compile_all

HEADS = [(dim, dim) for dim in (32, 48, 64, 80, 96, 128, 144, 160, 192, 256, 512)]
HEADS += [(192, 128), (256, 128), (128, 256), (64, 256), (256, 64), (64, 128), (512, 128), (128, 512)]
# What the compiler adds: padding, and the arguments that it hands to the groups.
OVERHEAD = 256


def problem_of(dim, v_dim, mask=None, biased=False, **options):
    q, v = (torch.zeros(1, 256, 2, n, dtype=torch.bfloat16) for n in (dim, v_dim))
    ids, bools = torch.zeros(1, 256, dtype=torch.int32), torch.ones(256, 256, dtype=torch.bool)
    masks = {"segments": Mask.from_segments(ids, ids), "bools": bools, None: None}
    options |= {"mask": masks[mask], "bias": bools.to(q.dtype) if biased else None}
    return describe(q, q, v, *named_settings(q, options))


def strides_of(problem):
    return {name: padded_strides(problem, name) for name in ("q", "k", "v", "out", "dout", "dq", "dk", "dv")}


def launches_of(problem):
    bias = BiasLayout((256, 1), True) if problem.has("bias") else None
    call = Operands(problem, plan(problem, H100), strides_of(problem), bias)
    for shape in shapes_for(problem, H100, "hopper"):
        if KERNELS[shape.kernel].persistent:
            yield shape, KERNELS[shape.kernel].launch(call, whole_tiling(problem, H100, shape))


def allocated_bytes(launch):
    from tests.dense.hopper_model import Hopper

    class Counting(Hopper):
        total = 0

        def allocate_shared_memory(self, dtype, shape, layout):
            self.total += math.prod(shape) * dtype.primitive_bitwidth // 8
            return super().allocate_shared_memory(dtype, shape, layout)

        def warp_specialize(self, *_):
            """By now the kernel has allocated all that it needs."""

    machine = Counting({x.name: torch.zeros(4) for x in launch.args if isinstance(x, Tiles)}, None)
    machine.run(launch, 0)
    return machine.total


@pytest.mark.skipif(torch.cuda.is_available(), reason="the model needs Triton's interpreter")
@pytest.mark.parametrize(("dim", "v_dim"), HEADS)
def test_what_each_allocates(dim, v_dim):
    problems = [problem_of(dim, v_dim, *x) for x in itertools.product((None, "segments", "bools"), (False, True))]
    for problem in (*problems, problem_of(dim, v_dim, softcap=5.0)):
        for shape, launch in launches_of(problem):
            assert 2**15 < allocated_bytes(launch) <= H100.shared_bytes - OVERHEAD, (shape, problem.given)


def fullest():
    options = {"window": (9, 0), "softcap": 3.0, "dropout": 0.1, "dropout_seed": torch.tensor(1)}
    options |= {"sinks": torch.zeros(2), "alibi_slopes": torch.zeros(2)}
    for kernel, problem in (
        ("hopper_forward", problem_of(192, 192)),
        ("hopper_dbias", problem_of(128, 128, "segments", True, **options)),
        ("hopper_dkdv", problem_of(256, 256, "segments", True, **options)),
    ):
        yield from ((kernel, launch, 90) for shape, launch in launches_of(problem) if shape.kernel == kernel)


@pytest.mark.parametrize("triton", TRITONS)
def test_the_fullest_compile_and_fit(triton):
    costs = compile_all(fullest, triton)
    assert len(costs) == 3 and all(x.shared_bytes <= H100.shared_bytes for x in costs.values()), costs
    assert not costs["hopper_forward"].spilled_bytes


def with_many_tables():
    """This runs where kernels can be compiled."""
    tables = [torch.zeros(2, 3, 256) for _ in range(8)]

    def backward(count, **options):
        def score_mod(s, b, h, i, j):
            return s + sum(table[h, b, i] for table in tables[:count])

        problem = with_function(problem_of(256, 256, "segments", **options), score_mod, tables[0])
        return passes._operands(problem, strides_of(problem), None, ())

    with mock.patch.multiple(card, interpreting=lambda: True, INTERPRETER=H100):
        assert backward(1).plan.backend == "hopper"
        with pytest.raises(ValueError, match="score_mod reads too many"):
            backward(8, backend="hopper")
        call = backward(8)
    yield from ((x.kernel, KERNELS[x.kernel].launch(call, x), 90) for x in call.plan.backward)


def test_a_function_with_more_arguments_than_fit_takes_the_portable_backward():
    costs = compile_all(with_many_tables, "")
    assert costs.keys() == {"portable_dkdv", "portable_dq"}
    assert all(x.shared_bytes <= H100.shared_bytes for x in costs.values())
