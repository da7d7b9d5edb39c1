"""Rows that see no key, to which the kernels give 0.

JAX and Flax hide a key by putting a very low number in place of its score. Such a row then weighs every key alike.
"""

import jax
import jax.numpy as jnp

LOW_SCORE = -0.7 * float(jnp.finfo(jnp.float32).max)
"""What JAX puts there, and so the residual of such a row."""


def _for_heads(x: jax.Array, heads: int) -> jax.Array:
    """From `[B, L, Hkv, D]` to `[B, L, H, D]`. `jnp.repeat` refuses an axis that is sharded."""
    batch, rows, kv_heads, dim = x.shape
    return jnp.broadcast_to(x[:, :, :, None], (batch, rows, kv_heads, heads // kv_heads, dim)).reshape(
        batch, rows, heads, dim
    )


@jax.jit
def fill(out: jax.Array, blind: jax.Array, v: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """`out` with the mean of `v` where `blind`, `[B, H, Lq]`. Dropout gives that mean its `weights`, `[Lq, Lk]`."""
    if out.size == 0 or v.size == 0:
        return out
    wide = jnp.promote_types(v.dtype, jnp.float32)
    if weights is None:
        total = v.sum(1, keepdims=True, dtype=wide)
    else:
        total = jnp.einsum("qk,bkhd->bqhd", weights.astype(v.dtype), v, preferred_element_type=wide)
    mean = _for_heads((total / v.shape[1]).astype(out.dtype), out.shape[2])
    return jnp.where(blind.mT[..., None], mean, out)
