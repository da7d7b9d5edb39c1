"""What the tests of the drop-ins share."""

import contextlib
from unittest import mock

import torch

import headway
from headway.compat import sdpa
from headway.dense.api import attend

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"


def normal(*shape, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def with_gradients(function, *inputs, dtype=None):
    """The output, and the gradient of each floating-point input."""
    inputs = [x.detach().to(dtype or x.dtype).requires_grad_() if x.is_floating_point() else x for x in inputs]
    out = function(*inputs)
    leaves = [x for x in inputs if x.requires_grad]
    dout = normal(*out.shape, seed=9).to(out.dtype)
    return out, *torch.autograd.grad(out, leaves, dout, allow_unused=True, materialize_grads=True)


def assert_close(results, truths, tolerance=2e-5):
    """Each float32 result's largest error, as a share of its truth's largest value (or of 1, if that is more)."""
    for i, (result, truth) in enumerate(zip(results, truths, strict=True)):
        size = float(truth.detach().abs().nan_to_num(0, 0).max()) if truth.numel() else 0
        close = {"rtol": 0, "atol": tolerance * max(size, 1), "msg": lambda text, i=i: f"result {i}: {text}"}
        torch.testing.assert_close(result.double(), truth.double(), **close)


@contextlib.contextmanager
def watching():
    """Records the calls of `headway.attention`, which still run. The interpreter would take minutes over a model."""
    attention = headway.attention

    def run(*args, **options):
        return (attend if "finite_minimum" in options else attention)(
            *args, **options, backend=None if GPU else "reference"
        )

    def transposed(*qkv, **options):
        return calls(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)

    with (
        mock.patch.object(headway.api, "attention", side_effect=run) as calls,
        mock.patch("headway.dense.api.attend", calls),
        mock.patch.object(sdpa, "attention_transposed", transposed),
        mock.patch.object(sdpa, "attend", calls),
    ):
        yield calls
