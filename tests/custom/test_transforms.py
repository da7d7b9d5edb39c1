"""Score functions under `torch.func`, held against one plain call for each sample."""

import functools

import pytest
import torch
from torch.func import grad, jacrev, vmap

import headway
from tests.paged.harness import BACKENDS, normal

SAMPLES = 3


def attend(table, q, **options):
    def score_mod(s, b, h, i, j):
        return s * (1 + b) + table[h, i - j + 8]

    return headway.attention(q, q.cos(), q.sin(), score_mod=score_mod, **options)


def loss(table, q, **options):
    return attend(table, q, **options).square().sum()


def by_autograd(*inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(loss(*leaves), leaves)


def one_by_one(function, *inputs):
    return tuple(map(torch.stack, zip(*map(function, *inputs), strict=True)))


def draw():
    return normal(SAMPLES, 2, 17), normal(SAMPLES, 2, 9, 2, 16, seed=1)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)])
def test_each_samples_gradients(backend, axes):
    given = [x if axis == 0 else x[0] for x, axis in zip(draw(), axes, strict=True)]
    found = vmap(grad(loss, (0, 1)), axes)(*given, backend=backend)
    each = [x if axis == 0 else [x] * SAMPLES for x, axis in zip(given, axes, strict=True)]
    torch.testing.assert_close(found, one_by_one(by_autograd, *each), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("function", [attend, lambda _, q, **options: headway.attention(q, q, q, **options)])
def test_each_samples_largest_scores(function):
    function = functools.partial(function, return_max_score=True)
    torch.testing.assert_close(vmap(function)(*draw()), one_by_one(function, *draw()))


def test_autograd_around_vmap():
    leaves = [x.requires_grad_() for x in draw()]
    found = torch.autograd.grad(vmap(loss)(*leaves).sum(), leaves)
    torch.testing.assert_close(found, one_by_one(by_autograd, *draw()))


def test_batched_gradients():
    def row(table):
        return attend(table, draw()[1][0])[1, 4, 0, :3]

    table, jacobian = draw()[0][0], torch.autograd.functional.jacobian
    truth = jacobian(row, table)
    assert truth.any()
    torch.testing.assert_close((jacrev(row)(table), jacobian(row, table, vectorize=True)), (truth, truth))


def test_transforms_compile_whole():
    torch.compiler.reset()
    compiled = torch.compile(vmap(grad(loss, (0, 1))), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*draw()), one_by_one(by_autograd, *draw()))
