"""Attention over depth under vmap: samples that share their queries and gain become more tokens of one call.

The backward kernels sum those weights' gradients over all tokens, so where each sample needs its own, it has a call.
"""

from collections.abc import Sequence

from torch import Tensor

from headway.runtime.vmap import Samples


def _fold(samples: Samples, axes: Sequence[int | None], results: Sequence[int | None]) -> list[Tensor] | None:
    """For each argument and result, the axis at which its tokens begin. Weights and settings have None."""
    flat = list(samples.flat)
    for i, axis in enumerate(samples.spread([*axes, *[None] * (len(samples.arguments) - len(axes))])):
        if axis is None and samples.mapped[i]:
            return None
        if axis is not None and flat[i] is not None:
            flat[i] = samples.stacked(i).movedim(0, axis)
    pairs = zip(samples.call(flat), results, strict=False)
    return [x.expand(samples.count, *x.shape) if at is None else x.movedim(at, 0).contiguous() for x, at in pairs]


def forward(samples: Samples) -> list[Tensor] | None:
    _, queries, _, stacked, _ = samples.arguments
    return _fold(samples, [int(stacked)], [1, 1, 0] if stacked else [0] * (2 * queries.shape[-2] + 1))


def backward(samples: Samples) -> list[Tensor] | None:
    sources, *_, stacked, _, _, learns = samples.arguments
    at = int(stacked)
    return None if learns else _fold(samples, [at, None, 0, at, at, at, at], [*[at] * len(sources), None])


def merge_forward(samples: Samples) -> list[Tensor] | None:
    return _fold(samples, [0, 0, 0, 0], [0, 0, 0])


def merge_backward(samples: Samples) -> list[Tensor] | None:
    _, query, *_, learns = samples.arguments
    results = [*[0] * (1 if query is None else 3), None, None]
    return None if learns else _fold(samples, [0, None, None, 0, 0, 0, 0, None, 0], results)
