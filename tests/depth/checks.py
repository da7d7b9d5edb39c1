"""What the depth tests share: the device, inputs, and the accuracy rule applied to a whole call."""

import pytest
import torch

import headway
from headway.testing import depth_definition

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
# The interpreter computes bf16 badly.
HALF = torch.bfloat16 if GPU else torch.float16
every_backend = pytest.mark.parametrize("backend", ["triton", "reference"])
every_dtype = pytest.mark.parametrize("dtype", list(dict.fromkeys([torch.float16, HALF, torch.float32])), ids=str)


def normals(dtype=HALF, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape, std=1.0, dtype=dtype: (torch.randn(shape, generator=generator) * std).to(DEVICE, dtype)


def draw(sources, queries, tokens, dim, dtype=HALF, seed=0):
    """Inputs whose logits have a standard deviation of 1, and gradients for both results."""
    normal = normals(dtype, seed)
    inputs = {"sources": normal(sources, *tokens, dim), "queries": normal(queries, dim, std=dim**-0.5)}
    return inputs, {"out": normal(queries, *tokens, dim), "lse": normal(queries, *tokens, dtype=torch.float32)}


def defined(sources, queries, eps=1e-6):
    return dict(zip(("out", "lse"), depth_definition.attend(sources, queries, eps), strict=True))


def ours(backend, stacked=False, **options):
    def compute(sources, queries):
        given = sources if stacked else sources.unbind()
        out, lse = headway.depth_attention(given, queries, return_lse=True, backend=backend, **options)
        return {"out": out, "lse": lse} if stacked else {"out": torch.stack(out), "lse": torch.stack(lse)}

    return compute


def assert_accurate(compute, define, inputs, gradients):
    results = depth_definition.differentiate(compute, inputs, gradients)
    standards = depth_definition.standards(define, inputs, gradients)
    assert results.keys() == standards.keys()
    verdicts = {name: standards[name].judge(x) for name, x in results.items()}
    wrong = {name: verdict for name, verdict in verdicts.items() if not verdict.ok}
    assert not wrong, wrong
    return results
