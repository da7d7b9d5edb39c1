"""An `attention_fn` for Flax's Linen and NNX modules."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from headway.integrations.jax.blind_rows import fill
from headway.integrations.jax.callback import Settings
from headway.integrations.jax.calls import Arrays
from headway.integrations.jax.checks import operands
from headway.integrations.jax.passes import attend, seed_of


def _check_precision(precision: Any) -> None:
    """The kernels' products meet every level of precision, but follow no named algorithm."""
    for level in precision if isinstance(precision, tuple | list) else [precision]:
        try:
            jax.lax.Precision(level)
        except (ValueError, TypeError):
            raise ValueError(f"precision must be None or a jax.lax.Precision, got {precision!r}") from None


def _shared_dropout(settings: Settings, inputs: Arrays, rng: jax.Array, rate: float) -> jax.Array:
    """Dropout with Flax's own pattern, one for all heads and batch entries, where the kernels draw one for each.

    The weights that survive are those of attention over the kept keys, times those keys' share of the denominator.
    """
    keep = jax.random.bernoulli(rng, 1 - rate, (1, 1, inputs["q"].shape[1], inputs["k"].shape[1]))
    out, kept = attend(settings, inputs | {"mask": keep & inputs.get("mask", True)})
    _, whole = attend(settings, inputs)
    empty = jnp.isneginf(kept)
    share = jnp.exp(jnp.where(empty, 0, kept) - jnp.where(empty, 0, whole)) / (1 - rate)
    out = (out * share.mT[..., None]).astype(out.dtype)
    if "mask" not in inputs and "bias" not in inputs:
        return out
    # A bias at its minimum swallows the scores, and the LSE cannot tell how many keys were kept.
    lowest = jnp.finfo(inputs["bias"].dtype).min / 2 if "bias" in inputs and out.dtype != jnp.float16 else -jnp.inf
    return fill(out, whole <= lowest, inputs["v"] / (1 - rate), keep[0, 0])


# Linen passes only the keywords that are named here, so each one that it knows must be, if only to be refused.
def flax_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: Callable[..., Any] | None = None,
    qk_attn_weights_einsum: Callable[..., Any] | None = None,
    attn_weights_value_einsum: Callable[..., Any] | None = None,
    promote_dtype: Callable[..., Any] | None = None,
    is_causal: bool = False,
) -> jax.Array:
    """Flax's `dot_product_attention` on headway's kernels. Pass it to `MultiHeadAttention` as `attention_fn`.

    Arrays are `[batch..., length, heads, head size]`, and a mask hides keys where it is zero or False. With
    `broadcast_dropout`, Flax's default, dropout takes two calls of the kernels, and without, one.
    The weights are never formed, so `sow_weights` and custom einsums raise an error.
    """
    refused = {
        "module (sow_weights=True)": module,
        "einsum_dot_general": einsum_dot_general,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    for name, given in refused.items():
        if given is not None:
            raise NotImplementedError(f"flax_attention cannot take {name}: its kernels never form the weights")
    _check_precision(precision)
    for name, flag in (("dropout_rate", dropout_rate), ("deterministic", deterministic), ("is_causal", is_causal)):
        if isinstance(flag, jax.core.Tracer):
            raise TypeError(f"{name} must be known while tracing: make it a static argument")
    if not 0 <= dropout_rate < 1:
        raise ValueError(f"dropout_rate must be at least 0 and less than 1, got {dropout_rate}")
    rate = 0.0 if deterministic else float(dropout_rate)
    if rate and dropout_rng is None:
        raise ValueError("dropout_rng is required for a dropout_rate above 0, unless deterministic=True")

    if promote_dtype is not None:
        query, key, value = promote_dtype((query, key, value), dtype=dtype)
    else:
        dtype = jnp.result_type(query, key, value, float) if dtype is None else dtype
        query, key, value = (jnp.asarray(x, dtype) for x in (query, key, value))
    inputs = operands(query, key, value, bias, None if mask is None else jnp.asarray(mask, bool))
    settings = Settings(causal=bool(is_causal))
    if rate and broadcast_dropout:
        out = _shared_dropout(settings, inputs, dropout_rng, rate)
    else:
        seed = {"dropout_seed": seed_of(dropout_rng)} if rate else {}
        out, lse = attend(dataclasses.replace(settings, dropout=rate), inputs | seed)
        if mask is not None:
            out = fill(out, jnp.isneginf(lse), inputs["v"])
    out = out.reshape(*query.shape[:-1], value.shape[-1])
    # The softmax is in float32 either way. In Flax, asking for that also widens the result.
    return out.astype(jnp.promote_types(out.dtype, jnp.float32)) if force_fp32_for_softmax else out
