"""The forward and backward passes over checked arguments: allocate, then launch or fall to the reference."""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from headway.dense import reference
from headway.dense.launches import Launches, sums_size
from headway.dense.plan import Plan, plan
from headway.dense.problem import NO_INDICES, Indices, Problem
from headway.dense.strides import addressable, padded_like
from headway.device.card import card_of
from headway.device.launch import Chain
from headway.device.tensors import Blank, is_lazy, materialised

_FORWARD = ("q", "k", "v", "out")
_BACKWARD = (*_FORWARD, "dout", "dq", "dk", "dv")
_Run = Callable[[list[Tensor], list[int]], None]


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"headway is using its slow reference back end on a GPU. No kernel serves: {reason}", stacklevel=2)


def plan_for(problem: Problem) -> Plan:
    return plan(problem, card_of(problem.device))


@functools.lru_cache(1024)
def _blanks(problem: Problem) -> dict[str, Blank]:
    blanks = {name: Blank.of(problem.shape_of(name), problem.dtype, problem.device) for name in _FORWARD}
    return blanks | {"lse": Blank.of(problem.lse_shape, problem.lse_dtype, problem.device)}


def _see_nothing(problem: Problem, buffers: Mapping[str, Tensor]) -> None:
    if "dout" in buffers:
        for name in ("dq", "dk", "dv"):
            buffers[name].zero_()
    else:
        buffers["out"].zero_()
        buffers["lse"].fill_(-torch.inf)


def _kernels(problem: Problem, chosen: Plan, names: tuple[str, ...], strides: dict[str, tuple[int, ...]]) -> _Run:
    launches, device = Launches(problem, chosen, strides), problem.device
    scratch: dict[str, Callable[[], Tensor]] = {}
    if "dout" in names:
        steps, scratch["delta"] = launches.backward("dlse" in names), _blanks(problem)["lse"].allocate
        if sums := sums_size(problem, chosen):
            scratch["sums"] = Blank.of([sums], torch.float32, device).allocate
    else:
        steps = (launches.forward(),)
        if chosen.forward is not None and chosen.forward.contested:
            scratch["taken"] = functools.partial(torch.zeros, 1, dtype=torch.int32, device=device)
    chain, allocators = Chain(steps, (*names, *scratch)), tuple(scratch.values())
    if not scratch:
        return chain
    return lambda tensors, addresses: chain([*tensors, *map(operator.call, allocators)], addresses)


@functools.lru_cache(1024)
def _prepare(problem: Problem, others: int, *strides: tuple[int, ...]) -> _Run | None:
    """What runs a pass, or None if no kernel can address a tensor with these strides.

    It takes the tensors that have a head axis, `others` of the LSE and its gradient, and the indices that are given.
    """
    chosen, backward = plan_for(problem), len(strides) == len(_BACKWARD)
    by_name = dict(zip(_BACKWARD, strides, strict=False))
    indices = (name for name, dtype in zip(Indices._fields, problem.index_dtypes, strict=True) if dtype)
    names = (*by_name, *("lse", "dlse")[:others], *indices)
    if chosen.backend == "reference":
        if problem.device.type == "cuda" and problem.options.backend is None:
            _warn_once(dict(chosen.passed_over)["triton"])
        define = reference.backward if backward else reference.forward
    elif 0 in (problem.entries, problem.heads, problem.q_size, problem.kv_size):
        define = _see_nothing
    elif all(addressable(problem, name, stride) for name, stride in by_name.items()):
        return _kernels(problem, chosen, names, by_name)
    else:
        return None
    return lambda tensors, _: define(problem, dict(zip(names, tensors, strict=True)))


def _run(problem: Problem, tensors: list[Tensor], lses: list[Tensor], indices: Indices, staged: bool = False) -> None:
    """Run a pass. `tensors` are those with a head axis: any that a kernel cannot address goes through a copy."""
    run, addresses = _prepare(problem, len(lses), *map(Tensor.stride, tensors)), [*map(Tensor.data_ptr, tensors)]
    # TMA stores whole pieces of 16 bytes, and so would write past the end of such a row.
    overruns = (problem.dim | problem.v_dim) % 8 and not staged and plan_for(problem).backend == "hopper"
    in_memory = staged or (all(addresses) and not any(map(Tensor.is_neg, tensors)))  # quicker than `is_lazy`
    if run is not None and in_memory and not overruns and math.gcd(16, *addresses) == 16:
        given = [] if indices is NO_INDICES else [materialised(x).contiguous() for x in indices if x is not None]
        return run(tensors + lses + given, addresses)

    written, copies = _BACKWARD[5:] if len(tensors) == len(_BACKWARD) else ("out",), []
    for name, x in zip(_BACKWARD, tensors, strict=False):
        overrun = overruns and name in written and x.shape[-1] % 8
        if overrun or is_lazy(x) or x.data_ptr() % 16 or not addressable(problem, name, x.stride()):
            x = padded_like(x) if name in written else padded_like(x).copy_(x)
        copies.append(x)
    _run(problem, copies, lses, indices, staged=True)
    for name, x, copy in zip(_BACKWARD, tensors, copies, strict=False):
        if name in written and copy is not x:
            x.copy_(copy)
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
    blanks = _blanks(problem)
    if out is None:
        out = blanks["out"].allocate()
    if lse is None:
        lse = blanks["lse"].allocate()
    elif is_lazy(lse) or not lse.is_contiguous():
        return out, lse.copy_(forward(problem, q, k, v, indices, out)[1])
    _run(problem, [q, k, v, out], [lse], indices)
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
    blanks, (dq, dk, dv) = _blanks(problem), gradients
    dq = blanks["q"].allocate() if dq is None else dq
    dk = blanks["k"].allocate() if dk is None else dk
    dv = blanks["v"].allocate() if dv is None else dv
    lses = [materialised(lse).contiguous()]
    if dlse is not None:
        lses.append(materialised(dlse).contiguous())
    _run(problem, [q, k, v, out, dout, dq, dk, dv], lses, indices)
    return dq, dk, dv
