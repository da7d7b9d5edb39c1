"""Dropout's mask is recovered from the output, and everything else is checked under it."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import headway
from tests.dense.harness import assert_accurate, differentiate, draw, every_backend, ints, recovered_keep, run


def seeded(seed, rate=0.3):
    return {"dropout": rate, "dropout_seed": ints(seed, dtype=torch.int64)}


@every_backend
def test_results_under_the_recovered_mask(backend):
    problem, options = draw(2, 70, 90, kv_heads=1, dim=16), seeded(-(2**40) - 3)
    keep = recovered_keep(2, 2, 70, 90, backend, **options)
    assert torch.equal(keep, recovered_keep(2, 2, 70, 90, "reference", **options))
    assert_accurate(run(backend, *problem, causal=True, **options), *problem, keep=keep, causal=True, **options)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_mask_has_the_rate_and_no_pattern(rate):
    masks = torch.stack([recovered_keep(2, 2, 256, 256, **seeded(seed, rate)) != 0 for seed in (0, 1, 2**32)])
    z = (masks.double() - (1 - rate)) / (rate * (1 - rate)) ** 0.5

    def sigmas(x):
        return float(x.mean().abs()) * x.numel() ** 0.5

    assert sigmas(z) < 4
    for axis in range(5):
        for lag in range(1, min(z.shape[axis], 17)):
            count = z.shape[axis] - lag
            assert sigmas(z.narrow(axis, 0, count) * z.narrow(axis, lag, count)) < 4, (axis, lag)
    assert sigmas(z[..., ::2, ::2] * z[..., 1::2, ::2] * z[..., ::2, 1::2] * z[..., 1::2, 1::2]) < 4
    for axis in (3, 4):
        assert 0.9 < z.sum(axis).var() / 256 < 1.1


def test_it_follows_the_generator():
    q, k, v, _ = draw(1, 20, dim=16)
    torch.manual_seed(3)
    first, second = (headway.attention(q, k, v, dropout=0.5) for _ in range(2))
    torch.manual_seed(3)
    headway.explain(q, k, v, dropout=0.5)
    headway.attention(q, k, v, dropout=0.0)
    assert torch.equal(headway.attention(q, k, v, dropout=0.5), first) and not torch.equal(first, second)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_it(reentrant):
    def gradients(wrap):
        torch.manual_seed(0)
        q, k, v, dout = draw(1, 20, dim=16)
        wrap(lambda q: headway.attention(q, k, v, dropout=0.5, deterministic=True), q.requires_grad_()).backward(dout)
        return q.grad

    assert torch.equal(gradients(lambda f, q: checkpoint(f, q, use_reentrant=reentrant)), gradients(lambda f, q: f(q)))


def test_one_compiled_graph_has_every_option_at_every_length():
    torch.compiler.reset()

    def call(q, k, v, ids, seed, bias, sinks):
        options = {"softcap": 4.0, "alibi_slopes": sinks.detach().abs(), "dropout": 0.2, "dropout_seed": seed}
        mask = headway.Mask.from_ranges(ids, ids + 5)
        return headway.attention(q, k, v, mask=mask, bias=bias, sinks=sinks, return_lse=True, **options)

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for i, (q_len, kv_len) in enumerate([(9, 12), (11, 20)]):
        problem, others = draw(3, q_len, kv_len, dim=16), (ints(*range(q_len))[None], seeded(1)["dropout_seed"])
        learned = {"bias": torch.randn(q_len, kv_len).to(others[0].device), "sinks": ints(1, 2).float()}
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            ours, eager = (
                differentiate(lambda *qkv, f=f, others=others, **x: f(*qkv, *others, **x), *problem, **learned)
                for f in (compiled, call)
            )
        torch.testing.assert_close(ours, eager)


def test_compiled_calls_draw_anew():
    torch.compiler.reset()
    q, k, v, _ = draw(1, 20, dim=16)
    call = torch.compile(lambda: headway.attention(q, k, v, dropout=0.5), fullgraph=True, backend="aot_eager")
    assert not torch.equal(call(), call())


@pytest.mark.gpu
def test_graph_replays_draw_anew():
    q, k, v, _ = draw(1, 200)
    mask, graph = torch.ones(200, 200, dtype=torch.bool, device="cuda"), torch.cuda.CUDAGraph()
    headway.attention(q, k, v, dropout=0.5, mask=mask)
    with torch.cuda.graph(graph):
        out = headway.attention(q, k, v, dropout=0.5, mask=mask)
    graph.replay()
    first = out.clone()
    mask[0] = False
    graph.replay()
    assert not torch.equal(first[:, 1:], out[:, 1:]) and not out[:, 0].any()
