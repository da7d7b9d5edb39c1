"""The Python values that every version of FlashAttention takes, as headway's options."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from headway.runtime.operator import refuse_tangents
from headway.runtime.symbolic import surely

WindowSize = Sequence[int | None] | Tensor


def constant(name: str, x: Any) -> float:
    """A number may come as a tensor, whose derivative would be lost here."""
    if isinstance(x, Tensor):
        refuse_tangents(name, x)
        if x.requires_grad and torch.is_grad_enabled():
            raise TypeError(f"{name} gets no gradient: detach it, or multiply q by it to learn a scale")
    return float(x)


def _side(size: Any) -> int | None:
    return None if size is None or size < 0 else size.__index__()


def _window(window_size: Any) -> tuple[int | None, int | None] | None:
    try:
        left, right = window_size.tolist() if isinstance(window_size, Tensor) else window_size
        sides = _side(left), _side(right)
    except (TypeError, ValueError, AttributeError):
        raise TypeError(f"window_size must be a pair of ints, with -1 for no limit, got {window_size!r}") from None
    return None if sides[0] is None and sides[1] is None else sides


def scoring(
    softmax_scale: Any, causal: Any, window_size: Any, softcap: Any, alibi_slopes: Any = None
) -> dict[str, Any]:
    """The options that `attention` and `paged_attention` share."""
    # flash-attn keeps its slopes for the backward without autograd, which would refuse these.
    if isinstance(alibi_slopes, Tensor) and not torch.compiler.is_compiling() and alibi_slopes.is_inference():
        alibi_slopes = alibi_slopes.clone() if torch.is_grad_enabled() else alibi_slopes
    if softmax_scale is not None:
        softmax_scale = constant("softmax_scale", softmax_scale)
        if not -1e38 < softmax_scale < 1e38:
            raise ValueError(f"softmax_scale must be finite in float32, got {softmax_scale}")
    softcap = None if softcap is None else constant("softcap", softcap)
    if softcap and not 1e-37 < softcap < 1e38:
        raise ValueError(f"softcap must be positive and finite in float32, or 0 for none, got {softcap}")
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": _window(window_size),
        "softcap": softcap or None,
        "alibi_slopes": alibi_slopes,
    }


def training(deterministic: Any, return_lse: Any) -> dict[str, Any]:
    return {"deterministic": True if deterministic else None, "return_lse": bool(return_lse)}


def unpack(name: str, x: Any, *axes: str) -> tuple[Tensor, ...]:
    """The tensors that are stacked in x, one for each letter of its name."""
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.ndim != len(axes) + 3 or x.shape[-3] != len(name):
        raise ValueError(f"{name} must have shape [{', '.join(axes)}, {len(name)}, H, D], got {list(x.shape)}")
    return x.unbind(-3)


def longest(length: Any) -> Any:
    """Callers pass tensors too. One on a GPU is not worth waiting for, since it is only a hint."""
    if isinstance(length, Tensor):
        return int(length) if length.is_cpu and not torch.compiler.is_compiling() else None
    return length


def count(name: str, value: Any, least: int = 0) -> int:
    if not isinstance(value, int | torch.SymInt | Integral) or surely(value < least):
        raise ValueError(f"{name} must be an int, {least} or more, got {value!r}")
    return value if isinstance(value, int | torch.SymInt) else int(value)  # type: ignore[return-value]


def check_tuning(num_splits: Any = 0, pack_gqa: Any = None, sm_margin: Any = 0) -> None:
    """The hints by which FlashAttention 3 and 4 divide their work. headway's plan needs none of them."""
    count("num_splits", num_splits, least=-1)
    count("sm_margin", sm_margin)
    if pack_gqa not in (None, False, True):
        raise TypeError(f"pack_gqa must be a bool or None, got {pack_gqa!r}")
