"""PyTorch's `scaled_dot_product_attention`, and a switch that routes PyTorch's own through it."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from headway.call.checks import broadcasts, check_types, is_causal_bias
from headway.compat import _patch
from headway.compat._arguments import constant
from headway.dense.api import attend, attention_transposed
from headway.runtime.symbolic import surely

__all__ = ["patch", "scaled_dot_product_attention"]

# For the errors of `headway.attention`.
_OWN_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask", "bias": "attn_mask", "causal": "is_causal"}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As `torch.nn.functional.scaled_dot_product_attention`, over `[..., H, L, D]` with leading axes that broadcast.

    `is_causal` aligns top-left. `attn_mask` is bool (True is seen), additive, or a `CausalBias`. A row that sees no
    key gives 0, and only `-inf` in an additive mask hides a key.
    """
    q, k, v, leading = query, key, value, None
    if not (type(q) is type(k) is type(v) is Tensor) or q.is_nested or k.is_nested or v.is_nested:
        _check_kinds(query=q, key=k, value=v)
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if not (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1] != 0
        and (enable_gqa or q_shape[1] == k_shape[1])
    ):
        q, k, v, leading = _four_axes(q, k, v, enable_gqa)

    if isinstance(scale, Tensor) or isinstance(dropout_p, Tensor):
        scale, dropout_p = _number("scale", scale), _number("dropout_p", dropout_p)
    options: dict[str, Any] = {"causal": is_causal, "q_offset": 0 if is_causal else None, "scale": scale}
    if attn_mask is not None:
        outer = (q_shape[0], q_shape[1]) if leading is None else leading
        options |= _mask_options(attn_mask, (*outer, q_shape[-2], k_shape[-2]), is_causal)
        if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
            _keep_for_backward(options)
    if dropout_p != 0:
        if not isinstance(dropout_p, float | int | torch.SymFloat | numbers.Real):
            raise TypeError(f"dropout_p must be a float, got {type(dropout_p).__name__}")
        if not 0 < dropout_p <= 1:
            raise ValueError(f"dropout_p must be from 0 to 1, got {dropout_p}")
        options["dropout"] = dropout_p % 1

    # The output is laid out as the query is, so that merging its heads is a view, as it is after PyTorch's kernels.
    strides = q.stride()
    try:
        if surely(strides[1] < strides[2]) and not surely(q_shape[-2] <= 1):
            out: Tensor = attention_transposed(q, k, v, **options)
        else:
            out = attend(q, k, v, layout="bhsd", **options)
    except (TypeError, ValueError) as refusal:
        name, _, rule = str(refusal).partition(" must ")
        if name not in _OWN_NAMES:
            raise
        raise type(refusal)(f"{_OWN_NAMES[name]} must {rule}") from None
    if dropout_p == 1:
        out = out * 0
    if leading is not None:
        out = out.reshape(*leading, *out.shape[2:])
    return out


def _check_kinds(**tensors: Any) -> None:
    check_types(**tensors)
    for name, x in tensors.items():
        if x.is_nested:
            raise NotImplementedError(f"{name} is a nested tensor: pass its values to headway.attention_varlen")


def _number(name: str, x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    if x.ndim or x.requires_grad:
        raise TypeError(f"{name} must be a float, or a tensor with no axes that needs no gradient")
    return constant(name, x)


def _copy(x: Tensor) -> Tensor:
    """An axis that was expanded stays so."""
    return x[tuple(slice(1) if surely(stride == 0) else slice(None) for stride in x.stride())].clone().expand(x.shape)


def _keep_for_backward(options: dict[str, Any]) -> None:
    """PyTorch keeps a copy of a bool mask, so callers change theirs. Autograd can keep no tensor of inference mode."""
    if "mask" in options:
        options["mask"] = _copy(options["mask"])
    elif "bias" in options and not torch.compiler.is_compiling() and options["bias"].is_inference():
        options["bias"] = _copy(options["bias"])


def _fold(x: Tensor, batch: Sequence[int]) -> Tensor:
    """`[..., H, L, D]` with the axes before its heads broadcast to `batch`, and joined."""
    tail = (1, *x.shape)[-3:]
    return x.expand(*batch, *tail).reshape(math.prod(batch), *tail)


def _four_axes(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor, tuple[int, ...]]:
    """Each as `[B, H, L, D]`, and the output's shape but for its last two axes."""

    def refusal(need: str) -> ValueError:
        return ValueError(f"query, key and value must {need}, got {tuple(q.shape)}, {tuple(k.shape)}, {tuple(v.shape)}")

    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise refusal("have at least 2 axes")
    q_heads, k_heads, v_heads = (x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v))
    grouped = enable_gqa and k_heads > 0 and v_heads > 0
    if grouped and (q_heads % k_heads or q_heads % v_heads):
        raise refusal("have a multiple of key's and of value's heads in query")
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        (heads,) = (q_heads,) if grouped else torch.broadcast_shapes((q_heads,), (k_heads,), (v_heads,))
    except RuntimeError:
        raise refusal("have leading axes that broadcast (grouped heads need enable_gqa=True)") from None
    leading = (*batch, heads) if max(q.ndim, k.ndim, v.ndim) > 2 else ()

    def with_heads(x: Tensor, count: int) -> Tensor:
        x = _fold(x, batch)
        if heads == 0:  # headway wants a head, and serves an empty batch
            return x.sum(1, keepdim=True)[:0]
        return x.expand(-1, count, -1, -1) if x.shape[1] in (1, count) else x.repeat_interleave(count // x.shape[1], 1)

    kv_heads = k_heads if k_heads == v_heads else heads
    return with_heads(q, heads), with_heads(k, kv_heads), with_heads(v, kv_heads), leading


def _mask_options(mask: Any, scores: tuple[int, ...], is_causal: bool) -> dict[str, Any]:
    """The arguments of `headway.attention` that stand for `attn_mask`, over scores of that shape."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor or None, got {type(mask).__name__}")
    if type(mask) is not Tensor and is_causal_bias(mask):
        return _causal_bias_options(mask, scores, is_causal)
    shape, dtype = mask.shape, mask.dtype
    if dtype != torch.bool and not dtype.is_floating_point:
        raise TypeError(f"attn_mask must be bool or floating point, got {dtype}")
    first = len(scores) - len(shape)
    for axis, size in enumerate(shape, first):
        if first < 0 or not broadcasts(size, scores[axis]):
            raise ValueError(f"attn_mask must broadcast to {scores}, got {tuple(shape)}")
    if len(shape) > 3 and len(scores) > 4:
        mask = _fold(mask, shape[:-3] if math.prod(shape[:-3]) == 1 else scores[:-3])
    if any(surely(size == 0) for size in scores[:-2]):
        return {}
    if dtype == torch.bool:
        return {"mask": mask}
    if dtype != torch.float64 and not mask.is_meta and torch.is_autocast_enabled(mask.device.type):
        mask = mask.to(torch.get_autocast_dtype(mask.device.type))
    return {"bias": mask, "finite_minimum": True}


def _causal_bias_options(bias: Any, scores: tuple[int, ...], is_causal: bool) -> dict[str, Any]:
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
    if (bias.seq_len_q, bias.seq_len_kv) != scores[-2:]:
        raise ValueError(f"attn_mask was made for lengths {bias.seq_len_q, bias.seq_len_kv}, not {scores[-2:]}")
    return {"causal": True, "q_offset": 0 if bias.variant.name == "UPPER_LEFT" else None}


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """Within the block, PyTorch's `scaled_dot_product_attention` is headway's, on every thread and under every name.

    Blocks may nest. A call that headway cannot serve goes to PyTorch's own kernels, with one warning.
    """
    with _patch.patched(scaled_dot_product_attention):
        yield
