"""`jax.nn.dot_product_attention`'s signature."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from headway.call.arguments import BACKENDS
from headway.integrations.jax.blind_rows import LOW_SCORE, fill
from headway.integrations.jax.callback import Settings
from headway.integrations.jax.checks import operands
from headway.integrations.jax.passes import attend


def _window(size: Any) -> tuple[int, int] | None:
    if size is None:
        return None
    pair = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(pair) != 2 or not all(isinstance(n, numbers.Integral) for n in pair):
        raise TypeError(f"local_window_size must be an int or a pair of ints, known while tracing, got {size!r}")
    if min(pair) < 0:
        raise ValueError(f"local_window_size must not be negative, got {size!r}")
    return int(pair[0]), int(pair[1])


def _lengths(name: str, lengths: ArrayLike, batch: int) -> jax.Array:
    x = jnp.asarray(lengths)
    if x.dtype not in (jnp.int32, jnp.int64):
        raise TypeError(f"{name} must have dtype int32, got {x.dtype}")
    if x.shape != (batch,):
        raise ValueError(f"{name} must have shape ({batch},), got {x.shape}")
    return x


def _scaled(q: jax.Array, scale: Any) -> tuple[jax.Array, float | None]:
    """The kernels take the scale as a Python float. One that is traced, or learned, multiplies q instead."""
    if scale is None:
        return q, None
    if isinstance(scale, str) or jnp.ndim(scale) != 0:
        raise TypeError(f"scale must be a scalar or None, got {scale!r}")
    if isinstance(scale, jax.Array):
        return (q.astype(jnp.promote_types(q.dtype, jnp.float32)) * scale).astype(q.dtype), 1.0
    if not -1e38 < float(scale) < 1e38:
        raise ValueError(f"scale must be finite in float32, got {scale}")
    return q, float(scale)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention` on headway's kernels, with gradients for query, key, value and bias.

    Args:
        query: `[B, Lq, H, D]`, or `[Lq, H, D]`.
        key: `[B, Lk, Hkv, D]`, where `Hkv` divides `H`.
        value: `[B, Lk, Hkv, Dv]`.
        bias: added to the scaled scores. It broadcasts to `[B, H, Lq, Lk]`.
        mask: bools that broadcast likewise. True is seen.
        scale: by default `D ** -0.5`.
        is_causal: query `i` sees keys 0 to `i`.
        query_seq_lengths: int32 `[B]`. Later rows give 0.
        key_value_seq_lengths: int32 `[B]`. Later keys are hidden.
        local_window_size: how many keys a query sees on either side, or `(left, right)`.
        implementation: None for the fastest, or a back end of headway's: "hopper", "triton" or "reference".
        return_residual: also return each row's log-sum-exp, `[B, Lq, H]` in query's dtype, with no gradient.

    As in JAX, a row from which every key is masked gives the mean of the values.
    """
    if implementation is not None and implementation not in BACKENDS:
        raise ValueError(
            f"implementation must be None or one of headway's back ends, {BACKENDS}, got {implementation!r}. "
            "For 'xla' or 'cudnn', call jax.nn.dot_product_attention"
        )
    if isinstance(is_causal, jax.core.Tracer):
        raise TypeError("is_causal must be known while tracing: make it a static argument")
    arrays = [jnp.asarray(x) for x in (query, key, value)]
    for name, x in zip(("query", "key", "value"), arrays, strict=True):
        if x.ndim > 4:
            raise ValueError(f"{name} must be [batch, length, heads, head size], got shape {x.shape}")
    q, k, v = (jnp.expand_dims(x, range(4 - x.ndim)) for x in arrays)
    inputs = operands(q, k, v, bias, mask)
    if query_seq_lengths is not None:
        inputs["q_lengths"] = _lengths("query_seq_lengths", query_seq_lengths, len(q))
    if key_value_seq_lengths is not None:
        inputs["kv_lengths"] = _lengths("key_value_seq_lengths", key_value_seq_lengths, len(q))
    inputs["q"], scale = _scaled(q, scale)

    window = _window(local_window_size)
    out, lse = attend(Settings(bool(is_causal), window, scale, backend=implementation), inputs)
    if "mask" in inputs or "kv_lengths" in inputs or (window is not None and q.shape[1] > k.shape[1] + window[0]):
        blind = jnp.isneginf(lse)
        if "q_lengths" in inputs:
            blind &= jnp.arange(q.shape[1]) < inputs["q_lengths"][:, None, None]
        out = fill(out, blind, v)
    rows = arrays[0].shape[:-1]
    out = out.reshape(*rows, v.shape[-1])
    if not return_residual:
        return out
    lse = jax.lax.stop_gradient(lse)
    return out, jnp.where(jnp.isneginf(lse), LOW_SCORE, lse).mT.astype(out.dtype).reshape(rows)
