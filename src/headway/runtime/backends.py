"""Choose between an operator's kernels and its reference."""

import functools
import warnings
from collections.abc import Callable, Sequence

import torch

from headway.runtime.card import Card, card_of


@functools.lru_cache(1024)
def warn_once(work: str, reason: str) -> None:
    warnings.warn(f"headway is using its slow reference for {work} on a GPU: {reason}", stacklevel=2)


def choose(
    work: str,
    backend: str | None,
    kernels: Sequence[str],
    device: torch.device,
    refusal: Callable[[Card | None, str], str | None],
) -> tuple[str, Card] | None:
    """The back end that was named, or else the first of `kernels` that serves, and its card. None is the reference."""
    if backend not in (None, *kernels, "reference"):
        raise ValueError(f"backend must be None or one of {(*kernels, 'reference')} for {work}, got {backend!r}")
    if backend == "reference" or (backend is None and device.type != "cuda"):
        return None
    card = card_of(device)
    for name in [backend] if backend else kernels:
        reason = refusal(card, name)
        if reason is None and card is not None:
            return name, card
    message = f"backend={name!r} cannot serve this call: {reason}"
    if backend:
        raise ValueError(message)
    warn_once(work, message)
    return None
