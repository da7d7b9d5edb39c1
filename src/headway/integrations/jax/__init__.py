"""headway's attention for JAX and Flax, under `jit`, `grad`, `vmap` and `shard_map`."""

try:
    import jax  # noqa: F401
except ImportError as error:
    raise ImportError("headway.integrations.jax needs JAX: pip install jax flax") from error

from headway.integrations.jax.api import dot_product_attention
from headway.integrations.jax.flax import flax_attention

__all__ = ["dot_product_attention", "flax_attention"]
