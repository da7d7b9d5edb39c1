"""Packed documents, as ids `[B or 1, L]` that count them along each row."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from headway.runtime.private_torch import assert_on_device


def from_bounds(bounds: Tensor, batch: int, length: int) -> Tensor:
    """From `cu_seq_lens`, which count through the whole batch."""
    tokens = torch.arange(batch * length, device=bounds.device).view(batch, length)
    ids = torch.searchsorted(bounds.contiguous(), tokens, right=True)
    return ids - ids[:, :1]


def from_labels(labels: Tensor) -> Tensor:
    """From `seq_idx`, which changes where a document starts."""
    return pad((labels.diff() != 0).cumsum(1), (1, 0))


def from_positions(positions: Tensor) -> Tensor:
    """A document starts where the positions fall. A jump forward starts none, and nor does a repeat.

    The exception is a document of one token, whose position the next document repeats. It is told by its row, which
    falls somewhere, and repeats no position but its lowest.
    """
    steps = positions.diff()
    falls, repeats, lowest = steps < 0, steps == 0, positions[:, 1:] == positions.amin(1, keepdim=True)
    regular = falls.any(1, keepdim=True) & ~(repeats & ~lowest).any(1, keepdim=True)
    return pad((falls | (repeats & regular)).cumsum(1), (1, 0))


def places(ids: Tensor) -> Tensor:
    """Each token's place in its document."""
    ids = ids.contiguous()
    return torch.arange(ids.shape[1], device=ids.device) - torch.searchsorted(ids, ids)


def several(ids: Tensor) -> Tensor:
    """Whether any row has more than one document."""
    return ids[:, -1].any()


def readable(x: Tensor) -> bool:
    """Whether the host may wait for these values, which it cannot while a graph is recorded."""
    return not (masking_utils.is_tracing(x) or x.is_meta)


def refuse(fault: Tensor, message: str) -> None:
    """Raise an error if `fault` is true. In a recorded graph, the error comes when it runs."""
    if not readable(fault):
        assert_on_device(~fault, message)
    elif fault:
        raise ValueError(message)
