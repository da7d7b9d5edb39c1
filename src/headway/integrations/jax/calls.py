"""A callback as a JAX function, which is at home under `vmap` and `shard_map`."""

from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

from headway.integrations.jax.callback import Settings

Arrays = dict[str, jax.Array]


def varying_axes(x: jax.Array) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which `x` differs."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def varying(arrays: Arrays, axes: frozenset[Any]) -> Arrays:
    lacking = {name: tuple(axes - varying_axes(x)) for name, x in arrays.items()}
    return {name: jax.lax.pcast(x, lacking[name], to="varying") if lacking[name] else x for name, x in arrays.items()}


def call(settings: Settings, inputs: Arrays, like: dict[str, Any]) -> Arrays:
    # JAX takes a callback's results to be the same on every device.
    return varying(buffer_callback(settings, like, vmap_method="expand_dims")(inputs), varying_axes(inputs["q"]))
