"""The tangents of the output and the LSE, as a primitive that is linear in those of the inputs.

JAX runs it for `jvp`, and transposes it for a gradient, which gives the backward pass. Its operands are the `given`
arrays, which are the forward's inputs and results, and then the tangents of those that are `varied`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from headway.integrations.jax.callback import Settings
from headway.integrations.jax.calls import Arrays, call

_tangents, _refused = Primitive("headway_tangents"), Primitive("headway_second_derivative")
_RESULTS = ("out", "lse")


def tangents_of(settings: Settings, given: Arrays, tangents: Arrays) -> Arrays:
    found = _tangents.bind(*given.values(), *tangents.values(), settings=settings, given=(*given,), varied=(*tangents,))
    return dict(zip(_RESULTS, found, strict=True))


def _like(x: Any, mapped: Any) -> Any:
    """Each `vmap` has put an axis in front of every operand. Only on a tangent is it sure to have its whole size."""
    return *mapped.shape[: mapped.ndim - 4], *x.shape[mapped.ndim - 4 :]


def _shapes(*operands: Any, given: tuple[str, ...], **_: Any) -> list[Any]:
    return [x.update(shape=_like(x, operands[-1])) for x in (operands[given.index(name)] for name in _RESULTS)]


def _run(*operands: jax.Array, settings: Settings, given: tuple[str, ...], varied: tuple[str, ...]) -> list[jax.Array]:
    arrays = dict(zip((*given, *(f"t{name}" for name in varied)), operands, strict=True))
    results = {f"t{name}": arrays.pop(name) for name in _RESULTS}
    like = {name: jax.ShapeDtypeStruct(_like(x, operands[-1]), x.dtype) for name, x in results.items()}
    found = call(settings, arrays, like)
    return [found[name] for name in like]


def _transpose(cotangents: Any, *operands: Any, settings: Settings, given: Any, varied: Any) -> list[Any]:
    """A bias's gradient is as large as the bias, so it is found only on demand."""
    arrays, mapped = dict(zip(given, operands, strict=False)), ad.instantiate_zeros(cotangents[0])
    arrays["dout"] = mapped
    if type(cotangents[1]) is not ad.Zero:
        arrays["dlse"] = cotangents[1]
    like = {f"d{x}": jax.ShapeDtypeStruct(_like(arrays[x], mapped), arrays[x].dtype) for x in ("q", "k", "v", *varied)}
    found, pairs = call(settings, arrays, like), zip(varied, operands[len(given) :], strict=True)
    return [None] * len(given) + [found[f"d{name}"] if ad.is_undefined_primal(x) else None for name, x in pairs]


def _mapped(operands: Any, axes: Any, **names: Any) -> tuple[Any, tuple[int, int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    moved = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(operands, axes, strict=True)]
    count = len(names["given"])
    whole = (jnp.broadcast_to(x, (size, *x.shape[1:])) for x in moved[count:])
    return _tangents.bind(*moved[:count], *whole, **names), (0, 0)


def _differentiate(operands: Any, tangents: Any, **names: Any) -> tuple[Any, Any]:
    """A second derivative is refused only if it is used. A loss may well stop the gradient of a tangent."""
    results = _tangents.bind(*operands, **names)
    return results, _refused.bind(*results, *(x for x in tangents if type(x) is not ad.Zero))


def _refuse(*_: Any) -> Any:
    raise NotImplementedError("headway's attention has no second derivative in JAX")


_tangents.multiple_results = _refused.multiple_results = True
_tangents.def_abstract_eval(_shapes)
_refused.def_abstract_eval(lambda out, lse, *_: [out, lse])
for _primitive, _function in ((_tangents, _run), (_refused, _refuse)):
    _primitive.def_impl(_function)
    mlir.register_lowering(_primitive, mlir.lower_fun(_function))
ad.primitive_transposes[_tangents] = _transpose
ad.primitive_transposes[_refused] = lambda found, *x: [None] * len(x) if {*map(type, found)} == {ad.Zero} else _refuse()
ad.primitive_jvps[_tangents] = _differentiate
batching.primitive_batchers[_tangents] = _mapped
batching.primitive_batchers[_refused] = lambda operands, axes: (_refused.bind(*operands), axes[:2])
