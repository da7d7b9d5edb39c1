"""Attention over depth in plain PyTorch: the definition, in the dtype of its inputs."""

import contextlib
from typing import Any

import torch
from torch import Tensor


def _no_autocast(x: Tensor) -> Any:
    return contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def _reciprocal_rms(x: Tensor, eps: float) -> Tensor:
    """In float32 at least, as every RMSNorm takes it: squares overflow fp16, and eps underflows it."""
    return torch.rsqrt(x.to(torch.promote_types(x.dtype, torch.float32)).square().mean(-1, keepdim=True) + eps)


def _logits(v: Tensor, queries: Tensor, eps: float) -> Tensor:
    with _no_autocast(v):
        return (v * _reciprocal_rms(v, eps)).to(v.dtype) @ queries.to(v.dtype).T


def attend(sources: Tensor, queries: Tensor, eps: float, used: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Sources `[S, ..., D]` and queries `[Q, D]` give outputs `[Q, ..., D]` and LSEs `[Q, ...]`.

    With `used`, a count with no axes, only so many of the last sources take part.
    """
    z = _logits(sources, queries, eps)
    if used is not None:
        ages = torch.arange(len(z), 0, -1, device=z.device).view(-1, *[1] * (z.ndim - 1))
        z = z.masked_fill(ages > used, -torch.inf)
    with _no_autocast(sources):
        out = torch.einsum("s...q,s...d->q...d", z.softmax(0), sources)
    return out, z.to(torch.promote_types(z.dtype, torch.float32)).logsumexp(0).movedim(-1, 0)


def merge(out: Tensor, lse: Tensor, running: Tensor, query: Tensor, eps: float) -> Tensor:
    """What `attend` would have given for `query`, had `running` been one more source.

    It stays in float32 at least, for the norm that may follow: the logit's gradient is a sum that nearly cancels.
    """
    out, running = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (out, running))
    return out + torch.sigmoid(_logits(running, query[None], eps) - lse[..., None]) * (running - out)


def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    normalised = x * _reciprocal_rms(x, eps)
    return (normalised if gain is None else normalised * gain).to(x.dtype)
