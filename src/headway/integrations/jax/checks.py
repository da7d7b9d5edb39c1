"""Check arrays while JAX traces. An error at run time would reach the caller late, and wrapped in one of XLA's."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from headway.call.problem import MAX_DIM
from headway.integrations.jax.calls import Arrays

_DTYPES = ("float16", "bfloat16", "float32", "float64")


def operands(query: jax.Array, key: jax.Array, value: jax.Array, bias: Any, mask: Any) -> Arrays:
    """The inputs of `passes.attend`. Any number of batch axes become one."""
    if query.ndim < 3:
        raise ValueError(f"query must be [batch..., length, heads, head size], got shape {query.shape}")
    if query.dtype.name not in _DTYPES:
        raise TypeError(f"query must have dtype {', '.join(_DTYPES[:-1])} or {_DTYPES[-1]}, got {query.dtype}")
    *batch, rows, heads, dim = query.shape
    for name, x in (("key", key), ("value", value)):
        if x.dtype != query.dtype:
            raise TypeError(f"{name} must have query's dtype, {query.dtype}, got {x.dtype}")
    if key.ndim != query.ndim or (*key.shape[:-3], key.shape[-1]) != (*batch, dim):
        raise ValueError(f"key must have the batch axes and head size of query {query.shape}, got shape {key.shape}")
    if value.shape[:-1] != key.shape[:-1]:
        raise ValueError(f"value must have key's shape {key.shape} but for the last axis, got {value.shape}")
    if key.shape[-2] == 0 or heads % key.shape[-2]:
        raise ValueError(f"query's {heads} heads must be a multiple of key's {key.shape[-2]}")
    for name, size in (("query", dim), ("value", value.shape[-1])):
        if not 1 <= size <= MAX_DIM:
            raise ValueError(f"{name} must have a head size of 1 to {MAX_DIM}, got {size}")

    inputs = {"q": query, "k": key, "v": value}
    scores = (*batch, heads, rows, key.shape[-3])
    if bias is not None:
        inputs["bias"] = _pairwise("bias", _bias(jnp.asarray(bias), query.dtype), scores)
    if mask is not None:
        if (mask := jnp.asarray(mask)).dtype != jnp.bool_:
            raise TypeError(f"mask must have dtype bool, got {mask.dtype}. Pass an additive mask as bias")
        inputs["mask"] = _pairwise("mask", mask, scores)
    return {name: x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:]) for name, x in inputs.items()}


def _bias(bias: jax.Array, dtype: Any) -> jax.Array:
    if bias.dtype == dtype:
        return bias
    if jnp.issubdtype(bias.dtype, jnp.complexfloating):
        raise TypeError(f"bias must be real, got dtype {bias.dtype}")
    return bias.astype(jnp.promote_types(dtype, jnp.float32))


def _pairwise(name: str, x: jax.Array, scores: tuple[int, ...]) -> jax.Array:
    """`x` with four axes or more, whose batch axes are all whole or all of size 1."""
    rank = max(4, len(scores))
    shape, whole = ((1,) * (rank - len(sizes)) + sizes for sizes in (x.shape, scores))
    if x.ndim > rank or any(n not in (1, size) for n, size in zip(shape, whole, strict=True)):
        raise ValueError(f"{name} must broadcast to [batch..., heads, queries, keys], {scores}, got shape {x.shape}")
    x = x.reshape(shape)
    return x if math.prod(shape[:-3]) == 1 else jnp.broadcast_to(x, whole[:-3] + shape[-3:])
