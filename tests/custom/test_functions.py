"""What a score function may compute. Each is held to PyTorch's own value and derivative, a score at a time."""

import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import headway
from tests.dense.harness import DEVICE, ints
from tests.paged.harness import normal

TABLE, FLAGS, LINEAR = normal(2, 7), normal(16) > 0, torch.nn.Embedding(16, 2, device=DEVICE).requires_grad_(False)

POINTS = normal(16, 3) / 2


def in_place(s, b, h, i, j):
    other = s.clone().float()
    other *= 2
    s += other.sigmoid_()
    return F.relu(s, inplace=True)


def t5_bucket(s, b, h, i, j):
    distance = (j - i).abs()
    far = 2 + (torch.log(distance.float() / 2) / math.log(4.7) * 4).long()
    return s + torch.where(distance < 2, distance, torch.min(far, torch.full_like(far, 5)))


SMOOTH = [torch.exp, torch.exp2, torch.expm1, torch.sin, torch.cos, torch.tanh, torch.sinh, torch.cosh, torch.erf]
SMOOTH += [torch.erfc, torch.sigmoid, torch.abs, torch.neg, torch.square, torch.relu, F.gelu, F.silu, F.softplus, F.elu]
SMOOTH += [F.logsigmoid, F.leaky_relu, F.hardtanh, F.mish, F.softsign, torch.floor, torch.ceil, torch.trunc, torch.sign]
POSITIVE = [torch.log, torch.log2, torch.log10, torch.log1p, torch.sqrt, torch.rsqrt, torch.reciprocal]
FUNCTIONS = {
    "smooth": lambda s, b, h, i, j: sum(f(s) * (n + 1) for n, f in enumerate(SMOOTH)) / 100,
    "positive": lambda s, b, h, i, j: sum(f(s * s + 0.5) * (n + 1) for n, f in enumerate(POSITIVE)) / 10,
    "powers": lambda s, b, h, i, j: (
        s**3 + (s.abs() + 1) ** 0.3 + 1.5**s + s**-2 * 1e-9 + 3 ** (i % 4) + (i - j) ** 3 / 1e3
    ),
    "rounded": lambda s, b, h, i, j: s + (torch.erf((i - j) / 7) * 3).round(),
    "bounds": lambda s, b, h, i, j: s.clamp(-0.5, 1) + s.maximum(-s * 2) + s.clamp_max(i - 8) + torch.logaddexp(s, -s),
    "whole numbers": lambda s, b, h, i, j: (
        s + (i - j) // 3 + (j - i) % -4 + torch.fmod(j - i, 3) + (i << 2 >> 3 ^ ~j & 5 | h)
    ),
    "rounding": lambda s, b, h, i, j: s + ((i - j) / 2).round() + (7 * i / 49).floor() + ((j - i) / 3).int() + s % 0.7,
    "division": lambda s, b, h, i, j: s + torch.div(i - j, 3, rounding_mode="trunc") + (i - 7.5) // 2 + (s / 9).tan(),
    "logic": lambda s, b, h, i, j: s * ((i > j) ^ (j != 3) | ~(h == 0)) + torch.logical_and(i, j <= 4) + s.isfinite(),
    "hiding": lambda s, b, h, i, j: s.masked_fill((i + j) % 3 == 1, -math.inf),
    "reading": lambda s, b, h, i, j: s * TABLE[h][(i - j) % 7 - 7] + TABLE[-1, b] * FLAGS[j] + LINEAR(i)[h],
    "dot": lambda s, b, h, i, j: s + torch.dot(LINEAR.weight[i], LINEAR.weight[j]),
    "constants": lambda s, b, h, i, j: (
        s * np.float32(2) + torch.tensor(3.0) + s.new_ones(()) * i.to(s.dtype).to(s.device)
    ),
    "long": lambda s, b, h, i, j: s + ((i.long() << 33) + j) % (2**33 + 5) % 7,
    "hash": lambda s, b, h, i, j: s + (j * 2654435761 + i & 0xFFFFFFFF) % 7 + (j.long() * 0x9E3779B97F4A7C15) % 3,
    "negative zero": lambda s, b, h, i, j: s + (1 / -j.float()).tanh(),
    "vectors": lambda s, b, h, i, j: (
        s + ((POINTS[i] - POINTS[j]) ** 2).sum() + (1 - 2 ** POINTS[j] % 1.5).square().sum() + (~(POINTS[j] > 0)).any()
    ),
    "detached": lambda s, b, h, i, j: s + (s.round() - s).detach(),
    "no score": lambda s, b, h, i, j: i * 1.5,
    "in place": in_place,
    "t5": t5_bucket,
}


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_value_and_derivative(backend, name):
    """With the identity for K and V, q holds the scores, and the output is the weights."""
    function, eye = FUNCTIONS[name], torch.eye(16, device=DEVICE)[None, :, None].expand(1, 16, 2, 16)
    q, dout = normal(1, 16, 2, 16).requires_grad_(), normal(1, 16, 2, 16, seed=1)
    out, lse = headway.attention(q, eye, eye, score_mod=function, scale=1.0, return_lse=True, backend=backend)
    s = q.double()
    b, i, h, j = (x.flatten().int() for x in torch.meshgrid(*(ints(*range(n)) for n in s.shape), indexing="ij"))
    scores = torch.vmap(function)(s.flatten().clone(), b, h, i, j).double().view_as(s) + 0 * s
    ours, truth = (
        (*results, *torch.autograd.grad(results[0], q, dout.to(results[0].dtype)))
        for results in ((out, lse), (scores.softmax(-1), scores.logsumexp(-1).mT))
    )
    torch.testing.assert_close(ours, truth, rtol=1e-4, atol=2e-5, check_dtype=False)


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_an_index_meets_a_wider_integer_in_64_bits(backend):
    q, shift = normal(1, 16, 2, 16), ints(40, dtype=torch.int64)[0]

    def wide(s, b, h, i, j):
        return torch.where((j < sys.maxsize) & (j > -(2**31) - 1), s + (j << shift >> shift), 0)

    ours, truth = (
        headway.attention(q, q, q, score_mod=f, backend=backend) for f in (wide, lambda s, b, h, i, j: s + j)
    )
    torch.testing.assert_close(ours, truth)
