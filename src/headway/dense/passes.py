"""The forward and backward passes over checked arguments: allocate, then launch or fall to the reference."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headway.dense import reference
from headway.dense.plan import Plan, plan
from headway.dense.problem import NO_INDICES, Indices, Problem
from headway.dense.strides import addressable, padded_like
from headway.device.card import card_of
from headway.device.tensors import materialised

Buffers = dict[str, Any]


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"headway is using its slow reference back end on a GPU. No kernel serves: {reason}", stacklevel=2)


def plan_for(problem: Problem) -> Plan:
    return plan(problem, card_of(problem.device))


@functools.lru_cache(1024)
def _prepare(
    problem: Problem, names: tuple[str, ...], strides: tuple[tuple[int, ...], ...], has_dlse: bool
) -> Callable[[Buffers], None] | None:
    """What runs a pass over the named tensors, or None if no kernel can address one with these strides."""
    chosen, backward = plan_for(problem), "dout" in names
    if chosen.backend == "reference":
        if problem.device.type == "cuda" and problem.options.backend is None:
            _warn_once(dict(chosen.passed_over)["triton"])
        return functools.partial(reference.backward if backward else reference.forward, problem)
    if 0 in (problem.entries, problem.heads, problem.q_size, problem.kv_size):
        return _see_nothing

    from headway.dense.launches import Launches, sums_size  # Triton takes a second to import

    if not all(addressable(problem, name, stride) for name, stride in zip(names, strides, strict=True)):
        return None
    launches = Launches(problem, chosen, dict(zip(names, strides, strict=True)))
    if not backward:
        launch = launches.forward()
        if chosen.forward is None or not chosen.forward.contested:
            return launch
        return lambda buffers: launch(buffers | {"taken": torch.zeros(1, dtype=torch.int32, device=problem.device)})
    steps, rows, sums = launches.backward(has_dlse), math.prod(problem.lse_shape), sums_size(problem, chosen)

    def run(buffers: Buffers) -> None:
        buffers["delta"] = torch.empty(rows, dtype=torch.float32, device=problem.device)
        if sums:
            buffers["sums"] = torch.empty(sums, dtype=torch.float32, device=problem.device)
        for step in steps:
            step(buffers)

    return run


def _see_nothing(buffers: Buffers) -> None:
    if "dout" in buffers:
        for name in ("dq", "dk", "dv"):
            buffers[name].zero_()
    else:
        buffers["out"].zero_()
        buffers["lse"].fill_(-torch.inf)


def _run(problem: Problem, tensors: Buffers, extras: Buffers, indices: Indices, staged: bool = False) -> None:
    """Run a pass. `tensors` are those with a head axis: any that a kernel cannot address goes through a copy."""
    if indices is not NO_INDICES:
        extras |= {name: x.contiguous() for name, x in zip(Indices._fields, indices, strict=True) if x is not None}
    names, has_dlse, addresses, strides = tuple(tensors), "dlse" in extras, 0, []
    for x in tensors.values():
        addresses |= x.data_ptr()
        strides.append(x.stride())
    run = _prepare(problem, names, tuple(strides), has_dlse)
    # TMA stores whole pieces of 16 bytes, and so would write past the end of such a row.
    overruns = (problem.dim | problem.v_dim) % 8 and not staged and plan_for(problem).backend == "hopper"
    if run is not None and not addresses % 16 and not overruns:
        return run(tensors | extras)

    written, copies = ("dq", "dk", "dv") if "dout" in tensors else ("out",), {}
    for name, x in tensors.items():
        overrun = overruns and name in written and x.shape[-1] % 8
        if overrun or x.data_ptr() % 16 or not addressable(problem, name, x.stride()):
            copies[name] = padded_like(x) if name in written else padded_like(x).copy_(x)
    _run(problem, tensors | copies, extras, NO_INDICES, staged=True)
    for name in copies.keys() & written:
        tensors[name].copy_(copies[name])
    return None


def forward(
    problem: Problem,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Indices,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    q, k, v = materialised(q), materialised(k), materialised(v)
    if out is None:
        out = torch.empty(*problem.shape_of("out"), dtype=problem.dtype, device=problem.device)
    if lse is not None and not lse.is_contiguous():
        return out, lse.copy_(forward(problem, q, k, v, indices, out)[1])
    if lse is None:
        lse = torch.empty(*problem.lse_shape, dtype=problem.lse_dtype, device=problem.device)
    _run(problem, {"q": q, "k": k, "v": v, "out": out}, {"lse": lse}, indices)
    return out, lse


def backward(
    problem: Problem,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dlse: Tensor | None,
    indices: Indices,
    gradients: tuple[Tensor | None, ...] = (None, None, None),
) -> tuple[Tensor, Tensor, Tensor]:
    dout, q, k, v, out, lse = map(materialised, (dout, q, k, v, out, lse))
    dq, dk, dv = gradients
    dq = torch.empty_like(q, memory_format=torch.contiguous_format) if dq is None else dq
    dk = torch.empty_like(k, memory_format=torch.contiguous_format) if dk is None else dk
    dv = torch.empty_like(v, memory_format=torch.contiguous_format) if dv is None else dv
    extras = (
        {"lse": lse.contiguous()}
        if dlse is None
        else {"lse": lse.contiguous(), "dlse": materialised(dlse).contiguous()}
    )
    _run(problem, {"q": q, "k": k, "v": v, "out": out, "dout": dout, "dq": dq, "dk": dk, "dv": dv}, extras, indices)
    return dq, dk, dv
