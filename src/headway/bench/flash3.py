"""FlashAttention-3, through the operators that every build of it registers. Some builds have no Python interface."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headway.bench import packages
from headway.call.arguments import Window

# With no count of its own, FlashAttention-3 chooses how far to split the keys.
_ITS_CHOICE = 0


def _call(operator: str, *args: Any, **options: Any) -> Any:
    packages.load(packages.FLASH3)
    try:
        return getattr(torch.ops.flash_attn_3, operator)(*args, **options)
    except RuntimeError as error:
        if "build does not support" in str(error):
            raise packages.Unavailable(str(error)) from None
        raise


def band(causal: bool, window: Window | None) -> dict[str, Any]:
    """A mask, in the keywords that all of its operators share."""
    left, right = (-1 if side is None else side for side in window or (None, None))
    return {"is_causal": causal, "window_size_left": left, "window_size_right": right}


def schedule(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, rows: int, keys: int, **options: Any) -> Any:
    """The scheduler's metadata for sequences of at most `rows` and `keys`. Without it each call makes its own."""
    sizes = len(lengths), rows, keys, q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1]
    return _call("get_scheduler_metadata", *sizes, q.dtype, lengths, **{"num_splits": _ITS_CHOICE} | options)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, metadata: Any, deterministic: bool, options: Any) -> Any:
        out, lse, *_ = _call("fwd", q, k, v, scheduler_metadata=metadata, num_splits=_ITS_CHOICE, **options)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.options = options | {"deterministic": deterministic}
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        gradients = [torch.empty_like(x) for x in ctx.saved_tensors[:3]]
        _call("bwd", dout, *ctx.saved_tensors, *gradients, **ctx.options)
        return *gradients, None, None, None


def attention(q: Tensor, k: Tensor, v: Tensor, metadata: Any, deterministic: bool, **options: Any) -> Any:
    """Differentiable, on `[B, L, H, D]` or packed `[T, H, D]`. `options` go to both the forward and the backward."""
    return _Attention.apply(q, k, v, metadata, deterministic, options)


def paged(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, table: Tensor, window: Window | None = None, **options: Any
) -> Callable[[], Tensor]:
    """A causal call for q `[B, Lq, H, D]`, or a packed one, over `[pages, page size, Hkv, D]`. It is scheduled here."""
    shared = band(True, window) | {"num_splits": _ITS_CHOICE}
    shared |= {name: options[name] for name in ("cu_seqlens_q", "num_splits") if name in options}
    rows, page_size = options.get("max_seqlen_q", q.shape[1]), k.shape[1]
    metadata = schedule(q, k, v, lengths, rows, table.shape[1] * page_size, page_size=page_size, **shared)
    options |= {"seqused_k": lengths, "page_table": table, "scheduler_metadata": metadata, **shared}
    return lambda: _call("fwd", q, k, v, **options)[0]
