"""What the plans and their launches promise on real cards. No GPU is needed."""

import itertools
import math

import pytest
import torch

from headway.depth import launches, plan
from headway.depth.plan import Shape
from headway.runtime.build import build
from headway.runtime.card import A100, H100, INTERPRETER, RTX_3090
from tests.compiling import TRITONS, compile_all, compiled_for

CUDA = torch.device("cuda", 0)
CARDS = {card.arch: card for card in (A100, RTX_3090, H100)}
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def attend(shape, tokens, card, carried=False):
    problem = launches.Problem(shape, tokens, shape.dtype, CUDA)
    given = launches.Given((True,) * shape.queries, (True,) * shape.queries, (carried,) * shape.sources)
    return (
        launches.forward(problem, 1e-6, plan.plan_forward(shape, card), card),
        launches.backward(problem, given, plan.plan_backward(shape, card, carried), card),
    )


def merge(dim, dtype, tokens, card):
    problem = launches.Merge(tokens, dim, dtype, dtype, True, dtype, CUDA)
    return (
        launches.forward_merge(problem, True, 1e-6, 1e-6, plan.plan_merge_forward(dim)),
        launches.backward_merge(problem, True, plan.plan_merge_backward(dim, dtype, card), card),
    )


def passes(shape, tokens):
    return (*attend(shape, tokens, H100), *merge(shape.dim, shape.dtype, tokens, H100))


every_shape = pytest.mark.parametrize(
    "shape", [Shape(5, 1, 59, BF16), Shape(4, 8, 512, BF16), Shape(8, 24, 7168, BF16)], ids=str
)


@every_shape
def test_a_new_token_count_compiles_nothing(shape):
    first, *others = (
        [compiled_for(launch) for steps in passes(shape, tokens) for launch in steps.launches]
        for tokens in (1, 7, 16, 1000, 2**20)
    )
    assert all(other == first for other in others)


@every_shape
def test_scratch_for_query_gradients_does_not_grow_with_tokens(shape):
    few, many = ([steps.scratch["partials"] for steps in passes(shape, tokens)[1::2]] for tokens in (2**15, 2**24))
    assert few == many
    assert all(4 * math.prod(partials) < 16 << 20 for partials in many)


@pytest.mark.parametrize("card", [INTERPRETER, *CARDS.values()], ids=str)
def test_every_shape_has_tiles_that_a_product_can_take(card):
    counts = (1, 2, 3, 8, 9, 24, 64)
    for *sizes, dtype, carried in itertools.product(counts, counts[1:], (1, 512, 16384), (BF16, FP32), (False, True)):
        shape = Shape(*sizes, dtype)
        tile = plan.plan_backward(shape, card, carried).main
        assert min(tile.width, tile.tokens * tile.sources, tile.tokens * tile.queries) >= 16, shape
        assert tile.sources >= shape.sources and tile.queries >= shape.queries, shape


def named(label, card, both):
    for launch in (launch for steps in both for launch in steps.launches):
        ptx = build(launch.variant, card.arch).asm["ptx"]
        assert "ld.global.b16" not in ptx, f"{launch.kernel.__name__} ({label}) loads one value at a time"
        yield f"{card.arch} {launch.kernel.__name__} {label}", launch, card.arch


def main_plans():
    yield from named("published", H100, attend(Shape(4, 8, 512, BF16), 64, H100))
    yield from named("one query", H100, attend(Shape(9, 1, 7168, BF16), 64, H100))
    yield from named("many queries", H100, attend(Shape(8, 24, 7168, BF16), 64, H100))
    yield from named(
        "training", H100, [attend(Shape(8, 6, 2048, BF16), 64, H100, True)[1], *merge(2048, BF16, 64, H100)]
    )


def other_plans():
    """Every kernel once more, for older cards and where shared memory is tightest."""
    yield from named("fp16", A100, [*attend(Shape(2, 8, 512, FP16), 64, A100, True), *merge(576, FP16, 64, A100)])
    yield from named("one query", A100, attend(Shape(2, 1, 7168, FP32), 64, A100, True))
    yield from named("many planes", A100, attend(Shape(16, 64, 576, BF16), 64, A100, True))
    yield from named("lone source", RTX_3090, attend(Shape(1, 8, 512, FP16), 64, RTX_3090, True)[1:])


@pytest.mark.parametrize("triton", TRITONS)
@pytest.mark.parametrize("plans", [main_plans, other_plans])
def test_kernels_compile_and_fit(triton, plans):
    costs = compile_all(plans, triton)
    for name, cost in costs.items():
        assert cost.shared_bytes <= CARDS[int(name.split()[0])].shared_bytes, name
        assert not cost.serialised_wgmma, name
        assert cost.spilled_bytes == 0 or plans is other_plans, name
