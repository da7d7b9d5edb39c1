"""Check a contender's dropout. Each draws a mask of its own, so the mask is read back from its outputs."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from headway.bench.dense.calls import Setup
from headway.bench.dense.inputs import Inputs

T = TypeVar("T")


def seeded(call: Callable[[], T], device: torch.device) -> T:
    """Every such call of one contender drops the same weights."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        return call()


def recover_mask(setup: Setup, pass_name: str, inputs: Inputs, *, rounds_rate: bool = False) -> Tensor:
    """The sample's weights that are kept, `[1, heads, Lq, Lk]`. It raises if their share is not the one asked for.

    With q at zero all weights of a row are equal. With a piece of the identity as V, the output shows them.
    With `rounds_rate` the share may be off by one part in 256, as FlashAttention-2's is.
    """
    q, _, v, _, lengths = setup.operands
    q, (kv_len, dim), pieces = torch.zeros_like(q), v.shape[2:], []
    for first in range(0, kv_len, dim):
        probe = torch.zeros_like(v)
        probe[:, :, first : first + dim].diagonal(0, 2, 3).fill_(1)
        probing = setup._replace(operands=setup.operands._replace(q=q, v=probe))
        out = seeded(functools.partial(probing.run, pass_name), inputs.device)["out"]
        pieces.append(inputs.sample({"out": out}, lengths)["out"] != 0)
    kept, w, rate = torch.cat(pieces, -1)[..., :kv_len], inputs.workload, inputs.terms.dropout
    count = kept.shape[1] * w.pairs / w.batch
    dropped = 1 - int(kept.sum()) / count
    rounding = 2**-8 * rounds_rate
    if abs(dropped - rate) > rounding + 6 * (rate * (1 - rate) / count) ** 0.5:
        raise ValueError(f"it dropped {dropped:.4f} of the weights, and not {rate}")
    return kept
