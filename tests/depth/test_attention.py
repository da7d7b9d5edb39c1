import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import headway
from headway.depth import attend_block
from headway.testing import depth_definition
from tests.depth.checks import (
    DEVICE,
    GPU,
    HALF,
    assert_accurate,
    defined,
    draw,
    every_backend,
    every_dtype,
    normals,
    ours,
)

# Sources, queries and width that between them reach every kernel, and every way through each.
PATHS = {
    "one query": (3, 1, 72),
    "narrow": (3, 6, 72),
    "wide": (9, 3, 540),
    "lone source": (1, 2, 540),
}
every_path = pytest.mark.parametrize(("sources", "queries", "dim"), PATHS.values(), ids=PATHS)


@every_backend
@every_dtype
@every_path
def test_matches_the_definition(backend, dtype, sources, queries, dim):
    results = assert_accurate(ours(backend), defined, *draw(sources, queries, (3, 3), dim, dtype))
    assert {name: x.dtype for name, x in results.items() if x.dtype != dtype} in ({}, {"lse": torch.float32})
    assert results["lse"].dtype == torch.float32


@every_backend
@every_path
def test_stacked_sources(backend, sources, queries, dim):
    assert_accurate(ours(backend, stacked=True), defined, *draw(sources, queries, (5,), dim))


def test_persistent_programs_take_several_tiles():
    for sources, queries in ((2, 1), (3, 2)):
        assert_accurate(ours("triton"), defined, *draw(sources, queries, (75,), 300))


def test_the_rule_rejects_zeros_and_a_missing_source():
    inputs, gradients = draw(4, 2, (9,), 64)
    standards = depth_definition.standards(defined, inputs, gradients)
    assert not any(standard.judge(torch.zeros_like(standard.truth)).ok for standard in standards.values())
    short = depth_definition.differentiate(lambda sources, queries: defined(sources[:-1], queries), inputs, gradients)
    assert not any(standards[name].judge(x).ok for name, x in short.items())


@pytest.mark.parametrize("dim", [1, 59, 576, 2880, 5120, 7168, 16384])
@pytest.mark.parametrize("queries", [1, 3])
def test_widths(dim, queries):
    assert_accurate(ours("triton"), defined, *draw(3, queries, (2,), dim))


@pytest.mark.parametrize(("sources", "queries"), [(64, 1), (1, 64), (64, 64), (33, 2), (8, 24), (2, 8), (5, 17)])
def test_counts(sources, queries):
    assert_accurate(ours("triton"), defined, *draw(sources, queries, (5,), 40))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("sources", "queries"), [(1, 8), (1, 16), (2, 8), (2, 16), (4, 16)])
def test_tiles_that_shared_memory_narrows(sources, queries, dtype):
    assert_accurate(ours("triton"), defined, *draw(sources, queries, (1100 if GPU else 3,), 520, dtype))


@every_backend
@every_path
def test_float32_queries_and_another_eps(backend, sources, queries, dim):
    inputs, gradients = draw(sources, queries, (5,), dim)
    inputs["queries"] = inputs["queries"].float()
    results = assert_accurate(ours(backend, eps=0.5), functools.partial(defined, eps=0.5), inputs, gradients)
    assert results["dqueries"].dtype == torch.float32


@every_backend
@every_path
@pytest.mark.parametrize("tokens", [(), (0,), (2, 0)], ids=str)
def test_one_row_or_none(backend, sources, queries, dim, tokens):
    assert_accurate(ours(backend), defined, *draw(sources, queries, tokens, dim))


@every_backend
@every_path
def test_zero_queries_give_the_mean(backend, sources, queries, dim):
    inputs, gradients = draw(sources, queries, (5,), dim)
    inputs["queries"].zero_()
    results = assert_accurate(ours(backend), defined, inputs, gradients)
    mean = inputs["sources"].float().mean(0).expand(queries, -1, -1)
    torch.testing.assert_close(results["out"].float(), mean, rtol=0, atol=4 * torch.finfo(HALF).eps)


@every_backend
@every_dtype
@every_path
def test_a_source_of_zeros_has_finite_gradients(backend, dtype, sources, queries, dim):
    """Its reciprocal RMS is 1000, which takes the products inside the backward pass beyond fp16's range."""
    inputs, gradients = draw(sources, queries, (5,), dim, dtype)
    inputs["sources"][0] = 0
    inputs["queries"].zero_()
    results = assert_accurate(ours(backend), defined, inputs, {name: 100 * g for name, g in gradients.items()})
    assert all(x.isfinite().all() for x in results.values())


@every_backend
@every_path
@pytest.mark.parametrize(("scaled", "by"), [("queries", 8), ("queries", 1000), ("sources", 1000)])
def test_large_values(backend, sources, queries, dim, scaled, by):
    inputs, gradients = draw(sources, queries, (9,), dim)
    inputs[scaled] *= by
    assert_accurate(ours(backend), defined, inputs, {name: g / 64 for name, g in gradients.items()})


@every_backend
@pytest.mark.parametrize(("queries", "dim"), [(1, 72), (2, 72), (2, 540)])
def test_one_source_is_the_output_and_the_lse_still_has_gradients(backend, queries, dim):
    inputs, gradients = draw(1, queries, (5,), dim)
    results = assert_accurate(ours(backend), defined, inputs, {"lse": gradients["lse"]})
    assert torch.equal(results["out"], inputs["sources"].expand(queries, -1, -1))
    assert results["dsources"].any()
    assert results["dqueries"].any()


@every_backend
@every_path
def test_results_that_the_loss_ignores(backend, sources, queries, dim):
    def some(outs, lses):
        return {"out": outs[-1]} | ({"lse": lses[0]} if queries > 1 else {})

    def compute(sources, queries):
        return some(*headway.depth_attention(sources.unbind(), queries, return_lse=True, backend=backend))

    inputs, gradients = draw(sources, queries, (5,), dim)
    assert_accurate(compute, lambda **x: some(*defined(**x).values()), inputs, some(*gradients.values()))


@every_path
def test_views_give_what_copies_give(sources, queries, dim):
    inputs, gradients = draw(sources, queries, (5,), dim)
    gradients = {name: g[:, :1].expand_as(g) for name, g in gradients.items()}
    views = {
        "sources": torch.cat([inputs["sources"].new_zeros(1), inputs["sources"].flatten()])[1:].view(sources, 5, dim),
        "queries": inputs["queries"].T.contiguous().T,
    }
    expected = depth_definition.differentiate(
        ours("triton"), inputs, {name: g.contiguous() for name, g in gradients.items()}
    )
    for stacked in (False, True):
        results = depth_definition.differentiate(ours("triton", stacked), views, gradients)
        torch.testing.assert_close(results, expected, rtol=0, atol=0)


@every_path
def test_a_token_of_nan_stays_out_of_the_others_outputs(sources, queries, dim):
    inputs, _ = draw(sources, queries, (5,), dim)
    clean = ours("triton")(**inputs)
    inputs["sources"][:, 2] = torch.nan
    for name, x in ours("triton")(**inputs).items():
        assert torch.equal(x[:, [0, 1, 3, 4]], clean[name][:, [0, 1, 3, 4]])
        assert x[:, 2].isnan().all()


@every_backend
@every_path
def test_handed_back_sources_sum_their_gradients(backend, sources, queries, dim):
    """The later call reads every source but the last, so one carried gradient is missing."""

    def compute(sources, queries):
        outs, _, views = attend_block(sources.unbind(), queries, backend=backend)
        later = headway.depth_attention(views[:-1] or views, -queries, backend=backend)
        return {"out": torch.stack(outs), "later": torch.stack(later)}

    def define(sources, queries):
        return {
            "out": defined(sources, queries)["out"],
            "later": defined(sources[: len(sources) - 1 or 1], -queries)["out"],
        }

    inputs, gradients = draw(sources, queries, (5,), dim)
    assert_accurate(compute, define, inputs, {"out": gradients["out"], "later": normals(seed=1)(queries, 5, dim)})


@pytest.mark.gpu
@every_path
def test_many_tokens_are_right_and_repeat_bit_for_bit(sources, queries, dim):
    inputs, gradients = draw(sources, queries, (9001,), dim)
    first = assert_accurate(ours("triton"), defined, inputs, gradients)
    for _ in range(3):
        torch.testing.assert_close(
            depth_definition.differentiate(ours("triton"), inputs, gradients), first, rtol=0, atol=0
        )


@pytest.mark.large
@pytest.mark.parametrize(("sources", "queries", "dim"), [(2, 1, 7168), (2, 2, 512), (3, 2, 7168)])
def test_planes_beyond_32_bit_offsets(sources, queries, dim):
    inputs, gradients = draw(sources, queries, (5,), dim)
    tokens = 2**31 // dim + 5

    def after_zeros(x):
        long = x.new_zeros(len(x), tokens, *x.shape[2:])
        long[:, -5:] = x
        return long

    v, w = after_zeros(inputs["sources"]).requires_grad_(), inputs["queries"].clone().requires_grad_()
    out, lse = headway.depth_attention(v, w, return_lse=True)
    dv, dw = torch.autograd.grad((out, lse), (v, w), [after_zeros(g) for g in gradients.values()])
    results = {"out": out[:, -5:], "lse": lse[:, -5:], "dsources": dv[:, -5:], "dqueries": dw}
    assert all(s.judge(results[name]).ok for name, s in depth_definition.standards(defined, inputs, gradients).items())


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(
    sources=st.integers(1, 12),
    queries=st.integers(1, 12),
    tokens=st.integers(1, 19),
    dim=st.sampled_from([8, 33, 200, 520]),
    stacked=st.booleans(),
    graded=st.sampled_from([("out",), ("lse",), ("out", "lse")]),
)
def test_drawn_shapes(sources, queries, tokens, dim, stacked, graded):
    inputs, gradients = draw(sources, queries, (tokens,), dim)
    assert_accurate(ours("triton", stacked), defined, inputs, {name: gradients[name] for name in graded})


@pytest.mark.parametrize(("stacked", "dynamic"), [(False, True), (True, None)])
def test_compiled_equals_eager(stacked, dynamic):
    torch.compiler.reset()
    compute = ours("triton", stacked, eps=0.25)
    compiled = torch.compile(compute, fullgraph=True, dynamic=dynamic, backend="inductor" if GPU else "aot_eager")
    for tokens in (5, 6):
        inputs, gradients = draw(3, 6, (tokens,), 72)
        results = depth_definition.differentiate(compiled, inputs, gradients)
        torch.testing.assert_close(results, depth_definition.differentiate(compute, inputs, gradients), rtol=0, atol=0)


def test_the_reference_passes_gradcheck():
    inputs, _ = draw(3, 2, (2,), 5, torch.float64)
    call = functools.partial(headway.depth_attention, return_lse=True, backend="reference")
    assert torch.autograd.gradcheck(call, [x.requires_grad_() for x in inputs.values()])


@pytest.mark.gpu
def test_falling_back_on_a_gpu_warns_once():
    sources, queries = torch.ones(65, 2, 8, device=DEVICE), torch.ones(1, 8, device=DEVICE)
    with pytest.warns(UserWarning, match="at most 64 sources, not 65") as caught:
        outs = [headway.depth_attention(sources, queries) for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(outs[1], sources[:1])


@every_backend
def test_gradients_that_are_not_in_memory(backend):
    inputs, gradients = draw(3, 2, (5,), 64)
    sources = [x.requires_grad_() for x in inputs["sources"].unbind()]
    outs = headway.depth_attention(sources, inputs["queries"], backend=backend)
    douts = gradients["out"].unbind()
    expected = torch.autograd.grad(outs, sources, [-x for x in douts], retain_graph=True)
    negated = torch.autograd.grad(outs, sources, [torch._neg_view(x) for x in douts], retain_graph=True)
    assert all(map(torch.equal, negated, expected))
    assert not any(x.any() for x in torch.autograd.grad(outs[0].sgn().sum(), sources))  # zeros without storage
