"""The options that change scores, in plain PyTorch: the definition that the dense and paged references share."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from headway.call.mask_tables import pick
from headway.call.problem import Problem


class Place(NamedTuple):
    """Indices of each score, which broadcast to `[B, H, rows, keys]`. Rows and keys count within a sequence."""

    sequence: Tensor
    head: Tensor
    row: Tensor
    key: Tensor


def modify(
    problem: Problem, buffers: Mapping[str, Tensor], s: Tensor, seen: Tensor, place: Place, position: Tensor
) -> tuple[Tensor, Tensor, Tensor | float]:
    """From scaled products `[B, H, rows, keys]` to the scores, which of them are still seen, and their derivative.

    `position` is where each row stands among its sequence's keys.
    """
    gain: Tensor | float = 1.0
    if (cap := problem.options.softcap) is not None:
        s = (s / cap).tanh()
        s, gain = s * cap, 1 - s * s
    if "bias" in buffers:
        bias = buffers["bias"].view(problem.axes("bias"))
        bias = bias[pick(bias, *place)]
        s, seen = s + bias, seen & ~(bias <= problem.hiding_bias)
    if "alibi_slopes" in buffers:
        slopes = buffers["alibi_slopes"].expand(problem.sequences, problem.heads)[place.sequence, place.head]
        s = s - slopes.to(s.dtype) * (position - place.key).abs()
    return s, seen, gain
