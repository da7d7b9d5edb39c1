"""Attention Residuals as the paper states them, and the accuracy rule's standards for them.

This is written apart from the package's reference, so that each checks the other.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from headway.testing.accuracy import Standard, full_precision

Results = dict[str, Tensor]
Attend = Callable[..., tuple[Tensor, Tensor]]


def attend(sources: Tensor, queries: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    """Outputs `[Q, ..., D]` and LSEs `[Q, ...]` for sources `[S, ..., D]`, in the sources' dtype."""
    keys = torch.nn.functional.rms_norm(sources, sources.shape[-1:], eps=eps)
    z = torch.einsum("s...d,qd->sq...", keys, queries.to(sources.dtype))
    out = torch.einsum("sq...,s...d->q...d", z.softmax(0), sources)
    return out, z.to(torch.promote_types(z.dtype, torch.float32)).logsumexp(0)


def run_model(
    embedding: Tensor,
    sublayers: Sequence[Callable[[Tensor], Tensor]],
    queries: Tensor,
    block_size: int,
    mix: Attend = attend,
) -> Tensor:
    """One softmax for each sublayer, over the finished blocks and the running sum."""
    sources = [embedding]
    for i, sublayer in enumerate(sublayers):
        output = sublayer(mix(torch.stack(sources), queries[i : i + 1])[0][0])
        sources.append(sources.pop() + output if i % block_size else output)
    return mix(torch.stack(sources), queries[-1:])[0][0]


def differentiate(compute: Callable[..., Results], inputs: Results, gradients: Results) -> Results:
    """What `compute(**inputs)` gives, and as "dx" the gradient of each input "x". `gradients` go by result's name."""
    leaves = {name: x.detach().requires_grad_(bool(gradients)) for name, x in inputs.items()}
    with torch.enable_grad():
        results = compute(**leaves)
    if gradients:
        outputs = [results[name] for name in gradients]
        seeds = [g.to(x.dtype) for g, x in zip(gradients.values(), outputs, strict=True)]
        grads = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
        results |= {f"d{name}": grad for name, grad in zip(leaves, grads, strict=True)}
    return {name: x.detach() for name, x in results.items()}


def judge_by(truth: Results, baseline: Results) -> dict[str, Standard]:
    return {
        name: Standard(value, [baseline[name]], baseline[name].dtype, gradient=name.startswith("d"))
        for name, value in truth.items()
    }


def standards(compute: Callable[..., Results], inputs: Results, gradients: Results) -> dict[str, Standard]:
    """The truth is `compute` in float64, and the baseline is `compute` in the inputs' dtypes."""
    with full_precision():
        truth = differentiate(compute, {name: x.double() for name, x in inputs.items()}, gradients)
        return judge_by(truth, differentiate(compute, inputs, gradients))
