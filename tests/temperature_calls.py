"""Check the option that `docs/temperature.patch` adds. `test_score_mod.py` runs this beside a patched package."""

import itertools
from pathlib import Path

import pytest
import torch

import headway
from tests.dense import hopper_model
from tests.dense.harness import BACKENDS, DEVICE, GPU, draw, ints

# One for each query head, and not contiguous.
TEMPERATURE = torch.tensor([0.5, 9, 2, 9, -1, 9, 1.5, 9], device=DEVICE)[::2]


def definition(q, k, v, softcap):
    """Causal attention, with two query heads for each KV head."""
    k, v = (x.repeat_interleave(2, 2) for x in (k, v))
    s = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[3] ** -0.5 * TEMPERATURE[:, None, None]
    s = s if softcap is None else softcap * (s / softcap).tanh()
    seen = torch.ones(s.shape[2:], dtype=torch.bool, device=DEVICE).tril(k.shape[1] - q.shape[1])
    return torch.einsum("bhij,bjhd->bihd", s.masked_fill(~seen, -torch.inf).softmax(3), v)


def with_gradients(attend, q, k, v, dout):
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attend(*inputs)
    return out, *torch.autograd.grad(out, inputs, dout)


def check(ours, truth):
    """To a few roundings of float16."""
    torch.testing.assert_close(ours.double(), truth, rtol=0, atol=2**-8 * truth.abs().max().item())


def dense(backend, softcap):
    tensors = draw(1, 40, 70, heads=4, kv_heads=2, dtype=torch.float16)
    options = {"causal": True, "temperature": TEMPERATURE, "softcap": softcap, "backend": backend}
    ours = with_gradients(lambda *qkv: headway.attention(*qkv, **options), *tensors)
    truth = with_gradients(lambda *qkv: definition(*qkv, softcap), *(x.double() for x in tensors))
    for pair in zip(ours, truth, strict=True):
        check(*pair)


def paged(backend, softcap):
    q, k, v, _ = draw(1, 3, 48, heads=4, kv_heads=2, dtype=torch.float16)
    caches = (x.view(3, 16, 2, 64).flip(0) for x in (k, v))
    options = {"block_table": ints(2, 1, 0)[None], "temperature": TEMPERATURE, "softcap": softcap, "backend": backend}
    ours = headway.paged_attention(q, *caches, ints(41), **options)
    check(ours, definition(q.double(), k[:, :41].double(), v[:, :41].double(), softcap))


def bad_input():
    q, k, v, _ = draw(1, 3, heads=4, kv_heads=2)
    for temperature in TEMPERATURE.clone().requires_grad_(), TEMPERATURE[:3], TEMPERATURE.double(), 2.0:
        with pytest.raises((TypeError, ValueError, NotImplementedError), match="temperature"):
            headway.attention(q, k, v, temperature=temperature)


if __name__ == "__main__":
    assert Path(headway.__file__).is_relative_to(Path.cwd())
    bad_input()
    for backend, softcap in itertools.product(BACKENDS, (None, 3.0)):
        with pytest.MonkeyPatch.context() as monkeypatch:
            if backend != "hopper":
                paged(backend, softcap)
            elif not GPU:
                hopper_model.install(monkeypatch)
            dense(backend, softcap)
