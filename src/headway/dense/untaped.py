"""The passes behind `headway.functional`. Each takes the `finite_minimum` of `Options` first."""

from typing import Any

import torch
from torch import Tensor

from headway.call.arguments import FIELDS, LEARNED, PACKING, Extras, Options, named_settings, present
from headway.call.checks import check_apart, check_tensor, check_unfolded
from headway.call.problem import FP8, Problem, describe
from headway.dense import ops, passes
from headway.dense.forward_mode import through_forward
from headway.runtime.operator import define_operator, intercepted, refuse_tangents
from headway.runtime.private_torch import dual_level, transforms_active
from headway.runtime.vmap import define_vmap

_TITLE = "headway.functional"
_GRADIENTS = tuple(f"d{name}" for name in ("q", "k", "v", *LEARNED))


def _settings(k: Any, keywords: dict[str, Any], finite_minimum: bool) -> tuple[Extras, Options]:
    packing = tuple([keywords.pop(name, None) for name in PACKING])
    layout = keywords.pop("layout", None)
    if packing[0] is None and packing[1] is None and layout != "thd":
        if packing[2] is not None or packing[3] is not None:
            raise ValueError("max_seqlen_q and max_seqlen_k need cu_seqlens_q and cu_seqlens_k")
        layout = "bshd" if layout is None else layout
        extras, options = named_settings(k, keywords | {"layout": layout}, finite_minimum=finite_minimum)
    elif layout in (None, "thd"):
        extras, options = named_settings(k, keywords, packing, finite_minimum=finite_minimum)
    else:
        raise ValueError(f"layout must be 'thd' or None in a call with cu_seqlens_q, got {layout!r}")
    if options.dropout and extras.dropout_seed is None:
        raise ValueError("dropout needs a dropout_seed here, so that the backward can be given the forward's")
    return extras, options


def _check(problem: Problem, name: str, x: Any) -> None:
    if name.endswith("lse"):
        check_tensor(name, x, problem.lse_shape, problem.lse_dtype, problem.device)
    elif name in _GRADIENTS[3:]:
        if (like := problem.extra(name[1:])) is None:
            raise ValueError(f"{name} needs {name[1:]}")
        check_tensor(name, x, *like)
    else:
        check_tensor(name, x, problem.shape_of(name), problem.dtype_of(name.removeprefix("d")), problem.device)


def _nothing(tensors: list[Tensor]) -> list[Tensor]:
    return [tensors[0].new_empty(0)]


# Within nested transforms, only an operator meets every level's tangents. Attention's own would serve them, and take
# the caller's `out` and `lse` for functions of q, k and v.
_no_tangents = define_operator("no_tangents(Tensor[] tensors) -> Tensor[]", _nothing, _nothing, title=_TITLE)
define_vmap(_no_tangents)


def _traced(*tensors: Any) -> bool:
    if dual_level() >= 0:
        refuse_tangents(_TITLE, *tensors)
        if transforms_active():
            _no_tangents.registered([x for x in tensors if isinstance(x, Tensor)])
    return intercepted(*tensors)


def _check_outputs(problem: Problem, outputs: dict[str, Any], inputs: dict[str, Tensor], traced: bool) -> None:
    for name, x in outputs.items():
        if x is None:
            continue
        _check(problem, name, x)
        if not x.is_contiguous():
            check_unfolded(name, x.shape, x.stride())
        if not traced:
            check_apart(name, x, inputs | outputs)


def _overwrite(*buffers: Tensor | None) -> None:
    """Kernels write behind autograd's back. Tell it, so that a graph that saved one of these raises an error."""
    torch.autograd.graph.increment_version([x for x in buffers if x is not None])


def _fill(buffers: tuple[Tensor | None, ...], results: tuple[Tensor, ...]) -> Any:
    return tuple([x if buffer is None else buffer.copy_(x) for buffer, x in zip(buffers, results, strict=True)])


@torch.no_grad()
def forward(finite_minimum: bool, /, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    out, lse = options.pop("out", None), options.pop("lse", None)
    extras, settings = _settings(k, options, finite_minimum)
    inputs = {"q": q, "k": k, "v": v} | present(extras)
    traced = _traced(*inputs.values(), out, lse)
    problem = describe(q, k, v, extras, settings, symbolic=traced)
    _check_outputs(problem, {"out": out, "lse": lse}, inputs, traced)
    if traced:
        return _fill((out, lse), ops.attention_forward(q, k, v, *extras, *settings))  # type: ignore[no-any-return]
    _overwrite(out, lse)
    return passes.forward(problem, q, k, v, extras, out, lse)


@torch.no_grad()
def tangents(
    finite_minimum: bool, /, q: Tensor, k: Tensor, v: Tensor, tout: Tensor, tlse: Tensor, **options: Any
) -> None:
    """Fill `tout` and `tlse`, from any of "tq", "tk", "tv" and "tbias" among the options."""
    given = [options.pop(f"t{name}", None) for name in ("q", "k", "v", *FIELDS)]
    extras, settings = _settings(k, options, finite_minimum)
    results: Any = through_forward((q, k, v, *extras, *settings), given)[1]
    _fill((tout, tlse), results)


@torch.no_grad()
def backward(
    finite_minimum: bool, /, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dlse, buffers = options.pop("dlse", None), tuple([options.pop(name, None) for name in _GRADIENTS])
    extras, settings = _settings(k, options, finite_minimum)
    given = {"q": q, "k": k, "v": v} | present(extras)
    traced = _traced(*given.values(), dout, out, lse, dlse, *buffers)
    problem = describe(q, k, v, extras, settings, symbolic=traced)
    if problem.dtype in FP8:
        raise NotImplementedError(ops.NO_FP8_BACKWARD)
    inputs = {"dout": dout, "out": out, "lse": lse} | ({} if dlse is None else {"dlse": dlse})
    for name, x in inputs.items():
        _check(problem, name, x)
    _check_outputs(problem, dict(zip(_GRADIENTS, buffers, strict=True)), inputs | given, traced)
    if traced:
        wanted, settings = [x is not None for x in buffers[3:]], settings._replace(untaped=True)
        gradients = ops.attention_backward(dout, q, k, v, out, lse, dlse, wanted, *extras, *settings)
        return _fill(buffers, gradients)[:3]  # type: ignore[no-any-return]
    _overwrite(*buffers)
    return passes.backward(problem, dout, q, k, v, out, lse, dlse, extras, buffers)
