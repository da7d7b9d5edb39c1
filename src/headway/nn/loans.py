"""A stream uses the caller's tensors later than a plain residual sum would, so it must notice if they change."""

import torch
from torch import Tensor, nn

from headway.runtime.private_torch import transforms_active, version_of

# Tensors, each with the version that it had when the stream took it.
Loans = tuple[tuple[Tensor, int], ...]


def can_watch(x: Tensor) -> bool:
    """Whether writing to `x` raises its version. The stream copies any other tensor, at no cost in a compiled graph."""
    if torch.compiler.is_compiling() or transforms_active():
        return False
    return type(x) in (Tensor, nn.Parameter) and not x.is_inference()


def borrow(x: Tensor) -> Loans:
    return ((x, version_of(x)),)


def check(loans: Loans) -> None:
    for x, version in loans:
        if version_of(x) != version:
            raise RuntimeError(
                "the embedding, or an output given to add(), was changed in place while the stream still needed it. "
                "To reuse a buffer, give the stream a clone."
            )
