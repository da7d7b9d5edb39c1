"""Tracers, tensor subclasses, derivatives and counters all see decoding and appending."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import headway
from tests.latent.harness import ints, normal, same_bits

BACKENDS = ["triton", "reference"]
every_backend = pytest.mark.parametrize("backend", BACKENDS)


def inputs(seed=0):
    q, cache, new = normal(2, 1, 4, 576, seed=seed), normal(2, 8, 576, seed=seed + 1), normal(2, 576, seed=seed + 2)
    return q, cache, new, ints([2 + seed, 12]), ints([3 + seed, 5])


def stepper(backend):
    def step(q, cache, new, slots, lengths):
        headway.append_latents(cache, new, slots, backend=backend)
        return headway.mla_decode(q, cache, lengths, scale=0.04, backend=backend)

    return step


TRACERS = {
    "make_fx": lambda step: make_fx(step)(*inputs()),
    "make_fx, symbolic": lambda step: make_fx(step, tracing_mode="symbolic")(*inputs()),
    "jit.trace": lambda step: torch.jit.trace(step, inputs(), check_trace=False),
}


@every_backend
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
def test_a_traced_step_follows_new_inputs(backend, tracer):
    if tracer == "jit.trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no jit.trace")
    step, given, expected = stepper(backend), inputs(3), inputs(3)
    assert same_bits(TRACERS[tracer](step)(*given), step(*expected)) and same_bits(given[1], expected[1])


@pytest.mark.parametrize("wrapped", range(5))
def test_a_collective_s_result_serves_as_any_input(wrapped):
    step, given, expected = stepper("triton"), inputs(), inputs()
    out = step(*[AsyncCollectiveTensor(x) if i == wrapped else x for i, x in enumerate(given)])
    assert same_bits(out, step(*expected)) and same_bits(given[1], expected[1])


@every_backend
@pytest.mark.parametrize("saved", ["cache", "cache_scale"])
def test_autograd_sees_that_a_saved_cache_was_overwritten(backend, saved):
    cache, scale = (
        (normal(2, 8, 576), None) if saved == "cache" else headway.quantize_latents(normal(2, 8, 576), "mxfp4")
    )
    loss = (normal(1).requires_grad_() * (cache if saved == "cache" else scale)).sum()
    headway.append_latents(cache, normal(1, 576), ints([3]), cache_scale=scale, backend=backend)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_backend
def test_a_step_runs_in_inference_mode(backend):
    with torch.inference_mode():
        out = stepper(backend)(*inputs())
    assert same_bits(out, stepper(backend)(*inputs()))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dual", [0, 1, 2])
def test_a_tangent_is_refused(dual, compiled):
    torch.compiler.reset()
    step, given = stepper(None), list(inputs())
    step = torch.compile(step, backend="aot_eager") if compiled else step
    step(*given)
    with pytest.raises(ValueError, match="requires a gradient"):
        torch.func.jvp(lambda x: step(*given[:dual], x, *given[dual + 1 :]), (given[dual],), (given[dual],))
    with forward_ad.dual_level(), pytest.raises(ValueError, match="requires a gradient"):
        step(*given[:dual], forward_ad.make_dual(given[dual], given[dual].clone()), *given[dual + 1 :])


@pytest.mark.parametrize("dual", [0, 2])
def test_a_traced_step_refuses_a_tangent_too(dual):
    traced, given = make_fx(stepper(None))(*inputs()), list(inputs())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        traced(*given[:dual], forward_ad.make_dual(given[dual], given[dual].clone()), *given[dual + 1 :])


def test_a_scale_s_gradient_is_refused():
    q, cache, _, _, lengths = inputs()
    cache, scale = headway.quantize_latents(cache, "fp8")
    with pytest.raises(ValueError, match="cache_scale requires a gradient"):
        headway.mla_decode(q, cache, lengths, scale=1.0, cache_scale=scale.requires_grad_())


@pytest.mark.parametrize(("meta", "keys"), [(False, 3 + 5), (True, 2 * 8)])
def test_its_operations_are_counted(meta, keys):
    with FlopCounterMode(display=False) as counter:
        stepper(None)(*(x.to("meta") if meta else x for x in inputs()))
    assert counter.get_total_flops() == 2 * 4 * keys * (576 + 512)
