"""Attention over depth under vmap and torch.func, with batched gradients, and with derivatives beyond the first."""

import functools
from unittest import mock

import pytest
import torch

import headway
from headway.depth import Norm, higher, merge_running_sum, normalize, ops
from headway.testing import depth_definition
from tests.depth import test_merge
from tests.depth.checks import HALF, draw, every_backend, normals
from tests.nn.test_residuals import DIM, Model
from tests.transforms import PROGRAMS, assert_accurate, peak_bytes, per_sample, samples_of


@pytest.fixture(autouse=True)
def several_pieces(monkeypatch):
    monkeypatch.setattr(higher, "_PIECE", 256)


def attention(backend, stacked):
    def function(inputs):
        sources = inputs["sources"] if stacked else inputs["sources"].unbind()
        out, lse = headway.depth_attention(sources, inputs["queries"], eps=0.1, return_lse=True, backend=backend)
        return (out, lse) if stacked else (torch.stack(out), torch.stack(lse))

    return function


def attention_definition(inputs):
    return depth_definition.attend(**inputs, eps=0.1)


def merge(inputs):
    given = {name: x for name, x in inputs.items() if name != "gain"}
    return merge_running_sum(**given, eps=0.1, norm=Norm(inputs.get("gain"), 0.25), backend="triton")


def merge_definition(x):
    p = x["running"] + x.get("update", 0)
    share = torch.sigmoid(test_merge.rms_norm(p, None, 0.1) @ x["query"] - x["lse"]).to(p.dtype)[..., None]
    return test_merge.rms_norm(x["out"] + share * (p - x["out"]), x.get("gain"), 0.25), p


def case(name, dtype=torch.float32):
    """A function, its definition, and inputs."""
    if name in ("stacked", "listed", "one query"):
        inputs = draw(3, 1 if name == "one query" else 2, (2, 2), 16, dtype)[0]
        return attention("triton", name == "stacked"), attention_definition, inputs
    inputs, _ = test_merge.draw(4, 16, dtype, ("update", "gain") if name == "bare merge" else ())
    if name == "norm":
        return (
            lambda x: (normalize(x["out"], Norm(x["gain"], 0.25), backend="triton"),),
            lambda x: (test_merge.rms_norm(x["out"], x["gain"], 0.25),),
            {name: inputs[name] for name in ("out", "gain")},
        )
    return merge, merge_definition, inputs


CASES = ["stacked", "listed", "one query", "merge", "bare merge", "norm"]


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("name", CASES)
def test_every_program(name, program):
    assert_accurate(PROGRAMS[program], *case(name))


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_reference(program):
    assert_accurate(PROGRAMS[program], attention("reference", False), *case("listed")[1:])


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives_in_half_precision(name):
    assert_accurate(PROGRAMS["second"], *case(name, HALF))


@pytest.mark.parametrize(
    ("name", "mapped"),
    [("stacked", "sources"), ("listed", "sources"), ("listed", "queries"), ("merge", "update"), ("merge", "lse gain")],
)
def test_per_sample_gradients(name, mapped):
    function, definition, inputs = case(name)
    inputs, axes = samples_of(inputs, mapped.split())
    assert_accurate(per_sample(axes), function, definition, inputs)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("program", ["per sample", "batched gradients"])
def test_samples_with_frozen_weights_take_one_call_each_way(name, program):
    function, definition, inputs = case(name)
    weights = {name: inputs.pop(name) for name in ("queries", "query", "gain") if name in inputs}

    def frozen(function):
        return lambda x: function(x | {name: y.to(next(iter(x.values())).dtype) for name, y in weights.items()})

    inputs, axes = samples_of(inputs, list(inputs)[: program == "per sample"])
    with mock.patch.object(ops, "_run", wraps=ops._run) as passes:
        assert_accurate(PROGRAMS.get(program) or per_sample(axes), frozen(function), frozen(definition), inputs)
    assert passes.call_count == 2


def model_case(backend):
    model = Model(3, 2, backend)

    def way(name):
        def function(inputs):
            parameters = {key: x for key, x in inputs.items() if key != "x"}
            return (torch.func.functional_call(model, parameters, (inputs["x"], name)),)

        return function

    parameters = {name: x.detach() for name, x in model.named_parameters()}
    return way("stream"), way("definition"), {"x": normals(torch.float32)(3, DIM)} | parameters


@every_backend
@pytest.mark.parametrize("program", ["second", "grad of grad", "hvp", "batched gradients", "per sample", "ensemble"])
def test_the_module(backend, program):
    function, definition, inputs = model_case(backend)
    inputs, axes = samples_of(inputs, {"per sample": ["x"], "ensemble": list(inputs)[1:]}.get(program, []))
    assert_accurate(PROGRAMS.get(program) or per_sample(axes), function, definition, inputs)


def test_an_output_that_changes_under_vmap_was_copied():
    model = Model(2, 2)

    def run(x, change):
        stream = model.residuals.start(x)
        for sublayer in model.sublayers:
            stream.add(output := sublayer(stream.read()) + 1)
            if change:
                output.zero_()
        return stream.finish()

    x = normals(torch.float32)(2, 3, DIM)
    torch.testing.assert_close(torch.vmap(run, (0, None))(x, True), run(x, False))


@pytest.mark.parametrize("name", ["listed", "merge"])
def test_compiled_per_sample_gradients(name):
    function, definition, inputs = case(name)
    inputs, axes = samples_of(inputs, list(inputs)[:1])
    torch.compiler.reset()
    run = per_sample(axes)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_accurate(lambda f, x: (run if f is definition else compiled)(f, x), function, definition, inputs)


def test_memory_is_a_few_copies_of_the_sources(monkeypatch):
    """The kernels' passes hold nothing of note, and in the interpreter would take minutes."""
    monkeypatch.setattr(higher, "_PIECE", 2**15)
    monkeypatch.setattr(ops, "_run", lambda *_: None)
    for tokens in (2048, 4096):
        sources, queries = (x.requires_grad_() for x in draw(8, 1, (tokens,), 32, torch.float32)[0].values())
        out = headway.depth_attention(sources, queries, backend="triton")
        (first,) = torch.autograd.grad(out, sources, torch.ones_like(out), create_graph=True)
        assert peak_bytes(functools.partial(torch.autograd.grad, first, sources, sources)) < 3 * sources.nbytes
