"""The two passes as one differentiable JAX function."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from headway.integrations.jax.callback import Settings
from headway.integrations.jax.calls import Arrays, call, varying, varying_axes
from headway.integrations.jax.tangents import tangents_of


def _results(inputs: Arrays) -> dict[str, Any]:
    q, v = inputs["q"], inputs["v"]
    batch, rows, heads, _ = q.shape
    return {
        "out": jax.ShapeDtypeStruct((batch, rows, heads, v.shape[-1]), q.dtype),
        "lse": jax.ShapeDtypeStruct((batch, heads, rows), jnp.promote_types(q.dtype, jnp.float32)),
    }


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _differentiable(settings: Settings, inputs: Arrays) -> Arrays:
    return call(settings, inputs, _results(inputs))


@functools.partial(_differentiable.defjvp, symbolic_zeros=True)
def _with_tangents(settings: Settings, primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
    results = _differentiable(settings, *primals)
    varied = {name: x for name, x in tangents[0].items() if not isinstance(x, SymbolicZero) and x.dtype != jax.float0}
    return results, tangents_of(settings, primals[0] | results, varied)


def _local(settings: Settings, inputs: Arrays) -> tuple[jax.Array, jax.Array]:
    # Under `shard_map`, this makes JAX sum the gradient of an input that devices share.
    results = _differentiable(settings, varying(inputs, frozenset().union(*map(varying_axes, inputs.values()))))
    return results["out"], results["lse"]


def _names(axes: Any) -> tuple[Any, ...]:
    return () if axes is None else axes if isinstance(axes, tuple) else (axes,)


def _by_shard(settings: Settings, inputs: Arrays) -> tuple[jax.Array, jax.Array]:
    """On a mesh with explicit axes, keep q's shards of the batch and the heads. XLA would gather them all."""
    sharding = jax.typeof(inputs["q"]).sharding
    mesh, (batch, _, heads, _) = sharding.mesh, sharding.spec
    if inputs["k"].shape[2] % math.prod(mesh.shape[name] for name in _names(heads)):
        heads = None
    if not (axes := _names(batch) + _names(heads)):
        return _local(settings, inputs)

    def spec(name: str, x: jax.Array) -> Any:
        if name in ("mask", "bias"):
            return jax.P(*(None if n == 1 else along for n, along in zip(x.shape, (batch, heads), strict=False)))
        return jax.P() if name == "dropout_seed" else jax.P(batch) if x.ndim == 1 else jax.P(batch, None, heads)

    def shard(inputs: Arrays) -> tuple[jax.Array, jax.Array]:
        if "dropout_seed" in inputs:  # each shard counts its batch and heads from 0
            key = jax.random.wrap_key_data(inputs["dropout_seed"].view(jnp.uint32), impl="threefry2x32")
            inputs = inputs | {"dropout_seed": seed_of(jax.random.fold_in(key, jax.lax.axis_index(axes)))}
        return _local(settings, inputs)

    specs = {name: spec(name, x) for name, x in inputs.items()}
    placed = {name: jax.sharding.reshard(x, jax.NamedSharding(mesh, specs[name])) for name, x in inputs.items()}
    results = (specs["q"], jax.P(batch, heads))
    return tuple(jax.shard_map(shard, mesh=mesh, in_specs=(specs,), out_specs=results, axis_names=set(axes))(placed))


def seed_of(key: jax.Array) -> jax.Array:
    """A `dropout_seed` for `attend`."""
    return jax.random.bits(key, (2,), jnp.uint32).view(jnp.int32)


@functools.partial(jax.jit, static_argnums=0)
def attend(settings: Settings, inputs: Arrays) -> tuple[jax.Array, jax.Array]:
    """The output and the LSE, both differentiable. `inputs` are checked, and named as `headway.attention` has them."""
    if inputs["q"].size == 0 or inputs["k"].size == 0:
        out, lse = (_results(inputs)[name] for name in ("out", "lse"))
        return jnp.zeros(out.shape, out.dtype), jnp.full(lse.shape, -jnp.inf, lse.dtype)
    return _by_shard(settings, inputs)
