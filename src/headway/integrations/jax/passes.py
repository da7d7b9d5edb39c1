"""The two passes as one differentiable JAX function."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from headway.integrations.jax.callback import Settings

Arrays = dict[str, jax.Array]


def _varying_axes(x: jax.Array) -> frozenset[Any]:
    """The axes of an enclosing `shard_map` along which `x` differs."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def _varying(arrays: Arrays, axes: frozenset[Any]) -> Arrays:
    lacking = {name: tuple(axes - _varying_axes(x)) for name, x in arrays.items()}
    return {name: jax.lax.pcast(x, lacking[name], to="varying") if lacking[name] else x for name, x in arrays.items()}


def _call(settings: Settings, inputs: Arrays, like: dict[str, Any]) -> Arrays:
    # JAX takes a callback's results to be the same on every device.
    return _varying(buffer_callback(settings, like, vmap_method="expand_dims")(inputs), _varying_axes(inputs["q"]))


def _results(inputs: Arrays) -> dict[str, Any]:
    q, v = inputs["q"], inputs["v"]
    batch, rows, heads, _ = q.shape
    return {
        "out": jax.ShapeDtypeStruct((batch, rows, heads, v.shape[-1]), q.dtype),
        "lse": jax.ShapeDtypeStruct((batch, heads, rows), jnp.promote_types(q.dtype, jnp.float32)),
    }


def _forward(settings: Settings, inputs: Arrays) -> Arrays:
    return _call(settings, inputs, _results(inputs))


def _save(settings: Settings, primals: dict[str, Any]) -> tuple[Arrays, Any]:
    inputs = {name: x.value for name, x in primals.items()}
    results = _forward(settings, inputs)
    # A bias's gradient is as large as the bias, so it is found only on demand. The keys alone carry this choice.
    wanted = dict.fromkeys(["q", "k", "v", *(["bias"] if "bias" in primals and primals["bias"].perturbed else [])])
    return results, (inputs, results, wanted)


def _backward(settings: Settings, saved: Any, cotangents: dict[str, Any]) -> tuple[dict[str, Any]]:
    inputs, results, wanted = saved
    given = {f"d{name}": x for name, x in cotangents.items() if not isinstance(x, SymbolicZero)}
    if "dout" not in given:
        given["dout"] = jnp.zeros_like(results["out"])
    gradients = _call(settings, inputs | results | given, {f"d{name}": inputs[name] for name in wanted})
    return ({name: gradients.get(f"d{name}") for name in inputs},)


_differentiable = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_differentiable.defvjp(_save, _backward, symbolic_zeros=True)


def _local(settings: Settings, inputs: Arrays) -> tuple[jax.Array, jax.Array]:
    # Under `shard_map`, this makes JAX sum the gradient of an input that devices share.
    results = _differentiable(settings, _varying(inputs, frozenset().union(*map(_varying_axes, inputs.values()))))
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
