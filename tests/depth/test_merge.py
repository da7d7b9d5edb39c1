import itertools

import pytest
import torch

from headway.depth import Norm, merge_running_sum, normalize
from tests.depth.checks import HALF, assert_accurate, every_backend, every_dtype, normals

EPS, NORM_EPS = 1e-6, 0.25


def draw(tokens, dim, dtype=HALF, without=()):
    normal = normals(dtype)
    inputs = {name: normal(tokens, dim) for name in ("out", "running", "update")}
    inputs |= {"lse": normal(tokens, dtype=torch.float32), "query": normal(dim, std=dim**-0.5), "gain": normal(dim)}
    gradients = {"hidden": normal(tokens, dim), "sum": normal(tokens, dim)}
    return ({name: x for name, x in group.items() if name not in without} for group in (inputs, gradients))


def rms_norm(x, gain, eps):
    x = torch.nn.functional.rms_norm(x, x.shape[-1:], eps=eps)
    return x if gain is None else (x * gain).to(x.dtype)


def check(backend, inputs, gradients, norm=True):
    def compute(out, lse, running, query, update=None, gain=None):
        fused = Norm(gain, NORM_EPS) if norm else None
        results = merge_running_sum(out, lse, running, query, update=update, eps=EPS, norm=fused, backend=backend)
        return dict(zip(("hidden", "sum"), results, strict=True))

    def define(out, lse, running, query, update=None, gain=None):
        p = running if update is None else running + update
        z = rms_norm(p, None, EPS) @ query.to(p.dtype)
        hidden = out + torch.sigmoid(z - lse).to(p.dtype)[..., None] * (p - out)
        return {"hidden": rms_norm(hidden, gain, NORM_EPS) if norm else hidden, "sum": p}

    return assert_accurate(compute, define, inputs, gradients)


@every_backend
@every_dtype
def test_matches_the_definition(backend, dtype):
    check(backend, *draw(150, 72, dtype))


@every_backend
@pytest.mark.parametrize(
    "without", [*itertools.combinations(("update", "gain", "sum", "hidden"), 1), ("update", "sum")]
)
def test_optional_parts(backend, without):
    check(backend, *draw(7, 72, without=without))


@every_backend
def test_no_norm(backend):
    check(backend, *draw(7, 72, without=["gain"]), norm=False)


@pytest.mark.parametrize(("tokens", "dim"), [(0, 72), (1, 59), (7, 576), (3, 2880), (3, 5120), (3, 7168), (2, 16384)])
def test_sizes(tokens, dim):
    check("triton", *draw(tokens, dim))


@every_backend
def test_float32_weights(backend):
    inputs, gradients = draw(7, 72)
    results = check(backend, inputs | {name: inputs[name].float() for name in ("query", "gain")}, gradients)
    assert (results["hidden"].dtype, results["dquery"].dtype, results["dgain"].dtype) == (HALF, *[torch.float32] * 2)


@pytest.mark.parametrize(("backend", "dtype"), [("triton", HALF), ("reference", torch.bfloat16)])
def test_a_sum_of_zeros_and_far_logits(backend, dtype):
    inputs, gradients = draw(7, 72, dtype)
    inputs["update"][0] = -inputs["running"][0]
    inputs["lse"][1:3] = torch.tensor([1e4, -1e4])
    assert all(x.isfinite().all() for x in check(backend, inputs, gradients).values())


@every_backend
@pytest.mark.parametrize("without", [(), ("gain",)])
def test_normalize(backend, without):
    inputs, gradients = draw(150, 72, without=("running", "update", "lse", "query", "sum", *without))
    assert_accurate(
        lambda out, gain=None: {"hidden": normalize(out, Norm(gain, NORM_EPS), backend=backend)},
        lambda out, gain=None: {"hidden": rms_norm(out, gain, NORM_EPS)},
        inputs,
        gradients,
    )


@pytest.mark.gpu
def test_many_tokens_are_right_and_repeat_bit_for_bit():
    inputs, gradients = draw(9001, 576)
    torch.testing.assert_close(check("triton", inputs, gradients), check("triton", inputs, gradients), rtol=0, atol=0)
