"""Tangents: by torch.func.jvp and dual tensors, eager and compiled, and with gradients around and within them."""

import runpy
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves, tree_map

import headway
from headway import Mask
from headway.compat.sdpa import scaled_dot_product_attention as sdpa
from headway.dense import higher, passes, reference
from tests.compiling import ROOT
from tests.dense.harness import DEVICE, HALF, draw, ints, recovered_keep
from tests.dense.test_dispatch import compiled, with_a_dual
from tests.dense.test_masks import bools
from tests.dense.test_transforms import LK, LQ, OPTIONS, define, defined, dropping, every_backend, ours, problem
from tests.transforms import assert_accurate, loss_of, pattern, peak_bytes, verdicts


def directions(inputs, phase=2.0):
    return {name: pattern(x, phase + i) for i, (name, x) in enumerate(inputs.items())}


def by_jvp(function, inputs):
    results, tangents = jvp(function, (inputs,), (directions(inputs),))
    return {"results": results, "tangents": tangents}


def duals_of(inputs):
    return {name: forward_ad.make_dual(inputs[name], x) for name, x in directions(inputs).items()}


def by_duals(function, inputs):
    with forward_ad.dual_level():
        pairs = [forward_ad.unpack_dual(x) for x in function(duals_of(inputs))]
    return {"results": [x.primal for x in pairs], "tangents": [x.tangent for x in pairs]}


def leaves_of(inputs):
    return {name: x.detach().requires_grad_() for name, x in inputs.items()}


def loss_on(found, through_tangents):
    tangents = [x if through_tangents else x.detach() for x in found["tangents"]]
    return loss_of(lambda _: [x + y / 2 for x, y in zip(found["results"], tangents, strict=True)])(None)


def trained(way, through_tangents=False, wrap=lambda step: step):
    def program(function, inputs):
        leaves = leaves_of(inputs)
        loss = wrap(lambda x: loss_on(way(function, x), through_tangents))(leaves)
        return torch.autograd.grad(loss, list(leaves.values()))

    return program


def by_learned_direction(function, inputs):
    leaves = leaves_of(directions(inputs))
    return torch.autograd.grad(loss_of(lambda x: jvp(function, (inputs,), (x,))[1])(leaves), list(leaves.values()))


def backward_within_the_level(function, inputs):
    """The loss is linear, so the output's gradient has no tangent, and all comes from those of the saved inputs."""
    with forward_ad.dual_level():
        duals = duals_of(leaves_of(inputs))
        out = function(duals)[0]
        return [forward_ad.unpack_dual(x).tangent for x in torch.autograd.grad(out, [*duals.values()], pattern(out))]


def tangent_of_the_outputs_gradient(function, inputs):
    leaves = leaves_of(inputs)
    out = function(leaves)[0]
    with forward_ad.dual_level():
        gradients = torch.autograd.grad(out, [*leaves.values()], forward_ad.make_dual(pattern(out), pattern(out, 1.0)))
        return [forward_ad.unpack_dual(x).tangent for x in gradients]


def by_factors(function, inputs):
    return lambda factors: function({name: x * y for (name, x), y in zip(inputs.items(), factors, strict=True)})


def ones(inputs):
    return inputs["q"].new_ones(len(inputs))


def stacked(inputs):
    return {name: torch.stack([x, x.roll(1)]) for name, x in inputs.items()}


PROGRAMS = {
    "duals": by_duals,
    "backward after jvp": trained(by_jvp),
    "backward after duals": trained(by_duals),
    "backward through the tangents of jvp": trained(by_jvp, True),
    "gradient of the direction": by_learned_direction,
    "grad of jvp": lambda function, inputs: grad(lambda x: loss_on(by_jvp(function, x), True))(inputs),
    "jvp of grad": lambda function, inputs: by_jvp(grad(loss_of(function)), inputs)["tangents"],
    "backward within the level": backward_within_the_level,
    "tangent of the output's gradient": tangent_of_the_outputs_gradient,
    "jacfwd": lambda function, inputs: jacfwd(by_factors(function, inputs))(ones(inputs)),
    "hessian": lambda function, inputs: torch.func.hessian(by_factors(loss_of(function), inputs))(ones(inputs)),
    "jvp of vmap": lambda function, inputs: by_jvp(vmap(function), stacked(inputs)),
    "vmap of jvp": lambda function, inputs: vmap(lambda x: by_jvp(function, x))(stacked(inputs)),
    "duals given to vmap": lambda function, inputs: by_duals(vmap(function), stacked(inputs)),
    "jvp of a traced graph": lambda function, inputs: by_jvp(make_fx(lambda x: function(x))(inputs), inputs),
}


def fixing(function, inputs, names):
    """The function of the other inputs alone."""
    return lambda x: function(x | {name: inputs[name].to(next(iter(x.values())).dtype) for name in names})


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, HALF], ids=str)
@pytest.mark.parametrize("case", OPTIONS)
def test_tangents_of_q_k_and_v(backend, dtype, case):
    options, shapes = OPTIONS[case]()
    inputs = problem(dtype=dtype, **shapes)
    functions = (fixing(f, inputs, shapes) for f in (ours(backend, **options), defined(**options)))
    with mock.patch.object(passes, "forward") as forward, mock.patch.object(higher, "terms") as composed:
        assert_accurate(by_jvp, *functions, {name: inputs[name] for name in "qkv"})
    assert not forward.called and not composed.called


@every_backend
@pytest.mark.parametrize("case", ["plain", "climbing", "every option", "segments", "one query"])
def test_many_tiles(backend, case, monkeypatch):
    monkeypatch.setattr(reference, "_PIECE", 2**14)
    rows, dim = 1 if case == "one query" else 70, 72 if case == "every option" else 20
    inputs, given, known = dict(zip("qkv", draw(1, rows, 200, 2, 1, dim, 12), strict=False)), {}, {}
    if case == "climbing":
        inputs["q"][..., 0], inputs["k"][..., 0] = 16, torch.arange(200, device=DEVICE)[:, None] / 8
    elif case == "segments":
        ids = [torch.arange(n, device=DEVICE)[None] * 3 // n for n in (rows, 200)]
        given, known = {"mask": Mask.from_segments(*ids)}, {"mask": ids[0].mT == ids[1]}
    elif case == "every option":
        options = {"window": (150, 3), "softcap": 2.0, "alibi_slopes": ints(1, 2) / 64, "mask": bools(1, 1, rows, 200)}
        options |= {"bias": pattern(torch.zeros(rows, 200, device=DEVICE)), "sinks": ints(1, 4).float()}
        dropout = {"dropout": 0.25, "dropout_seed": ints(5, dtype=torch.int64)}
        given, known = options | dropout, options | {"keep": recovered_keep(1, 2, rows, 200, **dropout)}

    def definition(x):
        return define(**x, **known)

    assert_accurate(by_jvp, ours(backend, **given), definition, inputs)


@every_backend
def test_one_dominant_key_gives_its_values_tangent_exactly(backend):
    q, k, v, _ = draw(1, 5, 100, 1, dim=16)
    inputs, bias = {"q": q, "k": k, "v": v}, 100.0 * (torch.arange(100, device=DEVICE) == 70)
    tangent = by_jvp(ours(backend, bias=bias), inputs)["tangents"][0]
    assert torch.equal(tangent, directions(inputs)["v"][:, 70:71].expand_as(tangent))


@every_backend
@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks"])
def test_one_tangent_alone(backend, name):
    inputs = problem(1, heads=2, bias=(2, LQ, LK), sinks=(2,))
    functions = (fixing(f, inputs, inputs.keys() - {name}) for f in (ours(backend), defined()))
    assert_accurate(by_jvp, *functions, {name: inputs[name]})


@every_backend
@pytest.mark.parametrize("program", PROGRAMS)
def test_every_program(backend, program):
    given, known = dropping(1, 2) if "vmap" not in program and program not in ("jacfwd", "hessian") else ({}, {})
    options, inputs = {"causal": True, "softcap": 2.0}, problem(1, heads=2, bias=(2, LQ, LK), sinks=(2,))
    assert_accurate(PROGRAMS[program], ours(backend, **options, **given), defined(**options, **known), inputs)


@every_backend
def test_a_backward_through_the_tangents_of_duals(backend):
    """PyTorch's own `logsumexp` fails at this, so the definition goes by `jvp`."""
    function = ours(backend, causal=True)

    def program(given, inputs):
        return trained(by_duals if given is function else by_jvp, True)(given, inputs)

    assert_accurate(program, function, defined(causal=True), problem(1, heads=2, bias=(2, LQ, LK), sinks=(2,)))


@pytest.mark.parametrize("way", [by_jvp, by_duals])
def test_a_training_step_is_one_pass_each_way(way):
    with (
        mock.patch.object(passes, "tangents", wraps=passes.tangents) as tangents,
        mock.patch.object(passes, "backward", wraps=passes.backward) as backward,
        mock.patch.object(passes, "forward") as forward,
        mock.patch.object(higher, "terms") as composed,
    ):
        trained(way)(ours("reference"), problem())
    assert [x.call_count for x in (tangents, backward, forward, composed)] == [1, 1, 0, 0]


@pytest.mark.parametrize("through_tangents", [False, True])
@pytest.mark.parametrize("way", [by_jvp, by_duals])
def test_a_compiled_step(way, through_tangents):
    function, inputs = ours("triton", causal=True), problem(1, heads=2)

    def program(given, inputs):
        if given is not function:
            return trained(by_jvp, through_tangents)(given, inputs)
        return trained(way, through_tangents, lambda step: compiled(step, fullgraph=True))(given, inputs)

    assert_accurate(program, function, defined(causal=True), inputs)


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.parametrize("program", ["duals", "jvp of grad", "vmap of jvp"])
def test_compiled_programs(compiler, program):
    function, inputs = ours("reference", causal=True), problem(1, heads=2, bias=(2, LQ, LK))

    def run(given, inputs):
        def step(x):
            return PROGRAMS[program](given, x)

        torch.compiler.reset()
        return (torch.compile(step, backend=compiler, fullgraph=True) if given is function else step)(inputs)

    assert_accurate(run, function, defined(causal=True), inputs)


def test_pytorchs_own_checks():
    def function(*qkv):
        return headway.attention(*qkv, causal=True, return_lse=True)

    inputs = [x.requires_grad_() for x in problem(1, torch.float64, 2).values()]
    assert torch.autograd.gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_the_check_fails_on_zeros_and_on_a_mask_that_is_off_by_one():
    def zeros(function, inputs):
        return tree_map(lambda x: x * (function is definition), by_jvp(function, inputs))

    definition, inputs = defined(causal=True), problem(dtype=HALF)
    for run, options in ((zeros, {}), (by_jvp, {"q_offset": LK - LQ + 1})):
        every = verdicts(run, ours("triton", causal=True, **options), definition, inputs)
        assert len(every) == 4 and not any(x.ok for x in every.values())


@every_backend
def test_blind_rows_give_zeros_and_hidden_data_reaches_nothing(backend):
    inputs, bias = problem(), torch.zeros(LQ, LK, device=DEVICE)
    bias[1] = torch.finfo(bias.dtype).min
    function = ours(backend, q_lengths=ints(5, 7), kv_lengths=ints(6, 0), bias=bias)
    tangents = directions(inputs)
    clean = jvp(function, (inputs,), (tangents,))
    for x in (inputs, tangents):
        x["q"][0, 5:] = x["k"][0, 6:] = x["v"][0, 6:] = x["k"][1] = x["v"][1] = torch.nan
    results = jvp(function, (inputs,), (tangents,))
    assert all(map(torch.equal, tree_leaves(results), tree_leaves(clean)))
    for x in (results[1][0], results[1][1].mT):
        assert x[0, 0].all() and not x[0, 1].any() and not x[0, 5:].any() and not x[1].any()


@every_backend
def test_no_keys(backend):
    q, k, v, _ = draw(1, 3, 0)
    assert not any(x.any() for x in by_jvp(ours(backend), {"q": q, "k": k, "v": v})["tangents"])


@every_backend
def test_packed_sequences(backend):
    def packed(x):
        qkv = (x[name][0] for name in "qkv")
        out, lse = headway.attention_varlen(*qkv, ints(0, 3, LQ), ints(0, 6, LK), return_lse=True, backend=backend)
        return out[None], lse[None]

    mask = (torch.arange(LQ, device=DEVICE) < 3)[:, None] == (torch.arange(LK, device=DEVICE) < 6)
    assert_accurate(by_jvp, packed, defined(mask=mask), problem(1))


@every_backend
def test_a_float32_output_has_a_float32_tangent(backend):
    inputs, function = problem(1, HALF), ours(backend, out_dtype=torch.float32)
    assert by_jvp(function, inputs)["tangents"][0].dtype == torch.float32
    assert_accurate(by_jvp, function, defined(), inputs)


@pytest.mark.parametrize("way", [by_jvp, by_duals])
def test_the_drop_in(way):
    def drop_in(x):
        out = sdpa(*(x[name].transpose(1, 2) for name in "qkv"), is_causal=True, enable_gqa=True).transpose(1, 2)
        assert out.is_contiguous()
        return (out,)

    assert_accurate(way, drop_in, lambda x: define(**x, causal=True, q_offset=0)[:1], problem())


def test_memory_is_linear_in_length(monkeypatch):
    monkeypatch.setattr(reference, "_PIECE", 2**15)

    def peak(length):
        inputs = dict(zip("qkv", draw(1, length, heads=1, dim=16, dtype=torch.float32), strict=False))
        return peak_bytes(lambda: trained(by_jvp)(ours("reference"), inputs))

    peak(64)  # on a GPU, the first product allocates cuBLAS's workspace
    assert peak(1024) < min(2.2 * peak(512), 4 * 1024**2)


def along_itself(function):
    return lambda x: jvp(function, (x,), (x,))[1]


def attend(x, **options):
    return headway.attention(x, x, x, **options)


REFUSED = {
    "score_mod": along_itself(lambda x: attend(x, score_mod=lambda s, *_: s * 2)),
    "return_max_score": along_itself(lambda x: attend(x, return_max_score=True)),
    "fp8": along_itself(lambda x: attend(x.to(torch.float8_e4m3fn))),
    "slopes": along_itself(lambda x: attend(x, alibi_slopes=x[0, 0, :, 0])),
    "jvp of jvp": along_itself(along_itself(attend)),
    "jvp of a second derivative": along_itself(grad(lambda x: grad(lambda y: attend(y).sum())(x).square().sum())),
    "a dual given to a graph": lambda x: with_a_dual(compiled(attend), x),
    "a dual given to a whole graph": lambda x: with_a_dual(compiled(attend, fullgraph=True), x),
    "a dual given to a graph that has run": lambda x: with_a_dual(f := compiled(attend), f(x)),
    "compiled jvp of jvp": lambda x: compiled(along_itself(along_itself(attend)), fullgraph=True)(x),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_not_served_is_an_error_and_not_zero(case):
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        REFUSED[case](draw(1, 6, dim=16)[0])


def test_a_trace_of_the_functional_backward_has_no_derivative_either():
    """Its output and LSE may be merged over more keys, and so are no functions of its other arguments."""
    q, k, v, dout = draw(1, 8, dim=16, dtype=torch.float32)
    out, lse = headway.functional.forward(q, k, v)
    traced = make_fx(lambda q: headway.functional.backward(dout, q, k[:, :4], v[:, :4], out, lse))(q)
    with pytest.raises(NotImplementedError, match=r"headway\.functional has no forward-mode derivative"):
        jvp(traced, (q,), (q,))
    assert not any(x.requires_grad for x in traced(q.requires_grad_()))


def test_the_meanflow_example_learns():
    misses = runpy.run_path(str(ROOT / "examples/meanflow.py"))["main"](["--steps", "99", "--backend", "reference"])
    assert misses[-1] < misses[0] / 4
