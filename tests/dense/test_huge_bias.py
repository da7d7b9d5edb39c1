"""Rows whose every key has a huge finite bias. Float32 rounds their scores to it, and so their keys weigh alike."""

import pytest
import torch

import headway
from headway.testing.accuracy import Standard
from tests.dense.harness import (
    DEVICE,
    GPU,
    HALF,
    assert_accurate,
    differentiate,
    draw,
    every_backend,
    ints,
    run,
    visibility,
)
from tests.dense.test_scores import normal

ROWS, KEYS, HUGE = 70, 300, slice(3, 67)


def defined(dtype, seen):
    """Attention with products in `dtype`. Huge rows have scores of 0, through which the gradient passes unchanged."""

    def attend(q, k, v, bias, sinks=None):
        q, k, v = (x.to(dtype).transpose(1, 2) for x in (q, k, v))
        s = (q @ k.mT).double() * q.shape[-1] ** -0.5
        shift = torch.zeros(ROWS, 1, dtype=torch.float64, device=DEVICE)
        shift[HUGE] = bias.detach()[HUGE, :1]
        s = (s - s.detach() * (shift != 0) + (bias - shift)).masked_fill(~seen, -torch.inf)
        if sinks is not None:
            s = torch.cat([s, (sinks[:, None, None] - shift).expand(*s.shape[:-1], 1)], -1)
        return (s.softmax(-1)[..., :KEYS].to(dtype) @ v).transpose(1, 2), s.logsumexp(-1) + shift[:, 0]

    return attend


def assert_as_defined(results, problem, seen, **learned):
    dtype = problem[0].dtype
    wide = [x.double() for x in problem], {name: x.double() for name, x in learned.items()}
    truth = differentiate(defined(torch.float64, seen), *wide[0], **wide[1])
    baseline = differentiate(defined(dtype, seen), *problem[:4], *wide[0][4:], **learned)
    for name, x in results.items():
        verdict = Standard(
            truth[name], [baseline[name].to(x.dtype)], x.dtype if name == "lse" else dtype, gradient=name[0] == "d"
        ).judge(x)
        assert verdict.ok, (name, verdict)


def huge_rows(value, dtype=torch.float32):
    bias = normal(ROWS, KEYS, dtype=dtype)
    bias[HUGE] = value
    return bias


def causal(length=KEYS):
    rows, keys = torch.arange(ROWS, device=DEVICE)[:, None], torch.arange(KEYS, device=DEVICE)
    return visibility(ROWS, KEYS, causal=True, kv_lengths=length)(rows, keys)


def problem_of(dim=16, dtype=HALF):
    return *draw(1, ROWS, KEYS, kv_heads=1, dim=dim, dtype=dtype), normal(1, 2, ROWS, seed=3)


def unsplit_or_split(backend, q, k, v, splits, **options):
    forward = headway.explain(q, k, v, backend=backend, **options).forward
    return forward and forward._replace(splits=splits).name


@every_backend
@pytest.mark.parametrize(("value", "splits"), [(-1e9, 1), (-1e30, 3), (1e12, 2)])
def test_their_keys_weigh_alike_in_both_passes(backend, value, splits):
    problem, bias = problem_of(dim=20), huge_rows(value, HALF if GPU else torch.float32)
    options = {"bias": bias, "causal": True, "q_offset": KEYS - ROWS, "kv_lengths": ints(280)}
    results = run(backend, *problem, plan=unsplit_or_split(backend, *problem[:3], splits, **options), **options)
    assert_as_defined(results, problem, causal(280), bias=bias)


@every_backend
@pytest.mark.parametrize("splits", [1, 2])
def test_a_sink_as_low_counts_as_one_more_key(backend, splits):
    problem, learned = problem_of(), {"bias": huge_rows(-1e9), "sinks": torch.tensor([-1e9, 0.5], device=DEVICE)}
    plan = unsplit_or_split(backend, *problem[:3], splits, causal=True, **learned)
    assert_as_defined(run(backend, *problem, causal=True, plan=plan, **learned), problem, causal(), **learned)


@every_backend
def test_float32_inputs_under_a_mask(backend):
    problem, bias, seen = problem_of(dtype=torch.float32), huge_rows(-1e9), normal(ROWS, KEYS, seed=4) > 0
    assert_as_defined(run(backend, *problem, bias=bias, mask=seen), problem, seen, bias=bias)


@every_backend
def test_a_large_lse_that_was_merged_over_more_keys_is_kept(backend):
    (q, k, v, dout), bias = draw(1, 20, 40, dim=16, dtype=torch.float32), normal(20, 40) - 2.0**17
    out, lse = headway.functional.forward(q, k, v, bias=bias, backend=backend)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), bias.chunk(2, 1), strict=True)
    dq, dk, dv = zip(
        *(headway.functional.backward(dout, q, k, v, out, lse, bias=b, backend=backend) for k, v, b in halves),
        strict=True,
    )
    assert_accurate({"dq": sum(dq), "dk": torch.cat(dk, 1), "dv": torch.cat(dv, 1)}, q, k, v, dout, bias=bias)
