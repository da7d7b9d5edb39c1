"""The forward and backward passes over checked arguments: allocate, then launch or fall to the reference."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headway.call.arguments import NO_EXTRAS, Extras
from headway.call.problem import FP8, Problem
from headway.call.strides import addressable, padded_like
from headway.dense import ahead, reference, sequence
from headway.dense.launch.operands import Operands, Strides
from headway.dense.launch.scores import BiasLayout
from headway.dense.plan.planner import plan, tangent_plan
from headway.dense.tilings import Plan
from headway.runtime.backends import warn_once
from headway.runtime.card import card_of
from headway.runtime.launch import Chain, Launch, can_build, fit_shared_memory
from headway.runtime.tensors import Blank, is_lazy, materialised

_FORWARD = ("q", "k", "v", "out")
_BACKWARD = (*_FORWARD, "dout", "dq", "dk", "dv")
_TANGENTS = (*_FORWARD, "tq", "tk", "tv", "tout")
_Allocate = Callable[[], Tensor]
_Run = Callable[[list[Tensor], list[int]], None]


def plan_for(problem: Problem) -> Plan:
    return plan(problem, card_of(problem.device))


@functools.lru_cache(1024)
def _blanks(problem: Problem) -> dict[str, Blank]:
    blanks = {name: Blank.of(problem.shape_of(name), problem.dtype_of(name), problem.device) for name in _FORWARD}
    if problem.transposed:
        for name, blank in blanks.items():
            _, heads, _, dim = blank.shape
            blanks[name] = blank._replace(strides=(blank.strides[0], dim, max(1, heads) * dim, 1))
    return blanks | {"lse": Blank.of(problem.lse_shape, problem.lse_dtype, problem.device)}


def _launches(call: Operands, others: tuple[str, ...]) -> list[Launch]:
    return sequence.backward(call, others) if "dout" in call.strides else sequence.forward(call)


def _plan_of(problem: Problem, strides: Strides) -> Plan:
    chosen = plan_for(problem)
    return tangent_plan(problem, card_of(problem.device), chosen) if "tout" in strides else chosen


def _operands(problem: Problem, strides: Strides, bias: BiasLayout | None, others: tuple[str, ...]) -> Operands:
    """For the plan, or for the portable kernels if the caller leaves the choice to us and Hopper's cannot serve.

    Those may not compile. And a function's tensors and numbers reach the groups through shared memory, which a
    backward nearly fills.
    """
    call, options = Operands(problem, _plan_of(problem, strides), strides, bias), problem.options
    if call.plan.backend != "hopper":
        return call
    free, launches = not (options.backend or options.plan), functools.partial(_launches, call, others)
    if not free or can_build(launches):
        if problem.custom is None or "dout" not in strides or fit_shared_memory(launches()):
            return call
        if not free:
            raise ValueError("score_mod reads too many tensors for the Hopper backward: leave out backend and plan")
    return _operands(problem._replace(options=options._replace(backend="triton")), strides, bias, others)


def _counter(call: Operands) -> dict[str, _Allocate]:
    """A forward's dynamic schedule needs one that begins at 0. A backward clears its own."""
    needed = "dout" not in call.strides and call.plan.forward is not None and call.plan.forward.dynamic_schedule
    return {"taken": functools.partial(torch.zeros, 1, dtype=torch.int32, device=call.problem.device)} if needed else {}


def _chain(call: Operands, others: tuple[str, ...], names: tuple[str, ...]) -> Chain:
    scratch = {
        name: Blank.of([n], sequence.scratch_dtype(call.problem, name), call.problem.device)
        for name, n in sequence.scratch(call, "dout" in call.strides, others).items()
    }
    if "dout" in call.strides or "tout" in call.strides:
        return Chain(_launches(call, others), names, scratch=scratch)
    resized = functools.partial(ahead.resized, call, card_of(call.problem.device))
    return Chain(_launches(call, others), names, resized, functools.partial(ahead.backward, call), scratch)


def _kernels(call: Operands, names: tuple[str, ...]) -> _Run:
    given = (f"given_{name}" if "dout" in names and name in sequence.levelled(call) else name for name in names)
    counter = _counter(call)
    chain = _chain(call, names, (*given, *counter))
    return (lambda tensors, addresses: chain([*tensors, counter["taken"]()], addresses)) if counter else chain


@functools.lru_cache(1024)
def _prepare(
    problem: Problem, others: tuple[str, ...], bias: BiasLayout | None, mask: tuple[int, ...] | None, *strides: Any
) -> _Run | None:
    """What runs a pass, or None if no kernel can address a tensor with these strides.

    It takes the tensors that have a head axis, the `others`, and the extras that are given. `mask` is the strides
    of one of plain bools.
    """
    by_name = dict(zip(_TANGENTS if "tlse" in others else _BACKWARD, strides, strict=False))
    chosen = _plan_of(problem, by_name)
    names = (*by_name, *others, *(name for name, _ in problem.extras))
    if chosen.backend == "reference":
        if problem.device.type == "cuda" and problem.options.backend is None:
            warn_once("attention", dict(chosen.passed_over)["triton"])
    elif 0 not in (problem.sequences, problem.heads, *problem.limits):  # else there is nothing to launch for
        if not all(addressable(problem, name, stride) for name, stride in by_name.items()):
            return None
        return _kernels(_operands(problem, by_name | ({} if mask is None else {"mask": mask}), bias, others), names)
    define = reference.backward if "dout" in by_name else reference.forward
    return lambda tensors, _: define(problem, dict(zip(names, tensors, strict=True)))


@functools.lru_cache(1024)
def _prepare_plain(problem: Problem, *strides: tuple[int, ...]) -> tuple[Chain, tuple[_Allocate, ...]] | None:
    """The launches for `plain`, and what allocates its results and any counter. None if it cannot serve."""
    chosen, blanks, backward = plan_for(problem), _blanks(problem), len(strides) > 3
    given = dict(zip((*_BACKWARD[:5], "lse"), strides, strict=False))
    results = {f"d{name}": blanks[name] for name in "qkv"} if backward else {x: blanks[x] for x in ("out", "lse")}
    by_name = given | {name: blank.strides for name, blank in results.items()}
    usual = problem.dtype not in FP8 and problem.options.out_dtype is None and not (problem.dim | problem.v_dim) % 8
    if not usual or chosen.backend == "reference" or 0 in (problem.sequences, problem.heads, *problem.limits):
        return None
    if by_name.pop("lse") != blanks["lse"].strides or not all(addressable(problem, *x) for x in by_name.items()):
        return None
    call = _operands(problem, by_name, None, ())
    if backward and sequence.levelled(call):
        return None
    buffers = {name: blank.allocate for name, blank in results.items()} | _counter(call)
    return _chain(call, (), (*given, *buffers)), tuple(buffers.values())


def plain(problem: Problem, *tensors: Tensor) -> list[Tensor] | None:
    """A short way for calls with no extras, whose host time counts most: nothing is done that they do not need.

    From q, k and v it gives the output and the LSE. From those five, with `dout` before the LSE, it gives the three
    gradients. A counter may follow them. It gives None where a tensor cannot be read in place.
    """
    ready = _prepare_plain(problem, *map(Tensor.stride, tensors))
    addresses = [*map(Tensor.data_ptr, tensors)]
    if ready is None or math.gcd(16, *addresses) != 16 or not all(addresses) or any(map(Tensor.is_neg, tensors)):
        return None
    results = [*map(operator.call, ready[1])]
    ready[0]([*tensors, *results], addresses)
    return results


def _readable(extras: Extras) -> tuple[list[Tensor], BiasLayout | None]:
    """Those that are given. A bias and a mask may be large, and keep their strides."""
    given, bias = [], None
    for name, x in zip(Extras._fields, extras, strict=True):
        if x is not None:
            x = materialised(x)
            given.append(x if name in ("bias", "mask") else x.contiguous())
            if name == "bias":
                bias = BiasLayout(x.stride(), x.data_ptr() % 16 == 0)
    return given, bias


def _run(
    problem: Problem, tensors: list[Tensor], others: dict[str, Tensor], extras: Extras, staged: bool = False
) -> None:
    """Run a pass. `tensors` are those with a head axis: any that a kernel cannot address goes through a copy."""
    given, bias = ([], None) if extras is NO_EXTRAS else _readable(extras)
    mask = None if extras.mask is None else given[-1].stride()  # it is the last extra
    run = _prepare(problem, tuple(others), bias, mask, *map(Tensor.stride, tensors))
    addresses = [*map(Tensor.data_ptr, tensors)]
    # TMA stores whole pieces of 16 bytes, and so would write past the end of such a row.
    overruns = (problem.dim | problem.v_dim) % 8 and not staged and plan_for(problem).backend == "hopper"
    in_memory = staged or (all(addresses) and not any(map(Tensor.is_neg, tensors)))  # quicker than `is_lazy`
    if run is not None and in_memory and not overruns and math.gcd(16, *addresses) == 16:
        return run([*tensors, *others.values(), *given], addresses)

    names, copies = (_TANGENTS if "tlse" in others else _BACKWARD)[: len(tensors)], []
    written = _BACKWARD[5:] if "dout" in names else ("out", "tout")
    for name, x in zip(names, tensors, strict=True):
        overrun = overruns and name in written and x.shape[-1] % 8
        if overrun or is_lazy(x) or x.data_ptr() % 16 or not addressable(problem, name, x.stride()):
            x = padded_like(x) if name in written else padded_like(x).copy_(x)
        copies.append(x)
    _run(problem, copies, others, extras, staged=True)
    for name, x, copy in zip(names, tensors, copies, strict=True):
        if name in written and copy is not x:
            x.copy_(copy)
    return None


def forward(
    problem: Problem,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    extras: Extras,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    more: dict[str, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`more` has any further buffers by name: those of a user's score function, and "max_score"."""
    if extras is NO_EXTRAS and out is None and lse is None and more is None and (results := plain(problem, q, k, v)):
        return results[0], results[1]
    blanks = _blanks(problem)
    if out is None:
        out = blanks["out"].allocate()
    if lse is None:
        lse = blanks["lse"].allocate()
    elif is_lazy(lse) or not lse.is_contiguous():
        return out, lse.copy_(forward(problem, q, k, v, extras, out, None, more)[1])
    _run(problem, [q, k, v, out], {"lse": lse, **(more or {})}, extras)
    return out, lse


def tangents(
    problem: Problem, q: Tensor, k: Tensor, v: Tensor, tq: Tensor, tk: Tensor, tv: Tensor, extras: Extras
) -> tuple[Tensor, ...]:
    """The output and the LSE, and then their tangents along those of q, k and v."""
    out, lse, tout, tlse = (_blanks(problem)[name].allocate() for name in ("out", "lse") * 2)
    _run(problem, [q, k, v, out, tq, tk, tv, tout], {"lse": lse, "tlse": tlse}, extras)
    return out, lse, tout, tlse


def backward(
    problem: Problem,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dlse: Tensor | None,
    extras: Extras,
    gradients: tuple[Tensor | None, ...] = (None, None, None),
    more: dict[str, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`gradients` are buffers for those of q, k and v, and may go on to those of the bias and the sinks."""
    blanks, (dq, dk, dv, *learned) = _blanks(problem), gradients
    dq = blanks["q"].allocate() if dq is None else dq
    dk = blanks["k"].allocate() if dk is None else dk
    dv = blanks["v"].allocate() if dv is None else dv
    if problem.options.out_dtype is not None:
        dout = dout.to(problem.dtype)
    others, staged = {"lse": materialised(lse).contiguous(), **(more or {})}, []
    if dlse is not None:
        others["dlse"] = materialised(dlse).contiguous()
    for name, x in zip(("dbias", "dsinks"), learned, strict=False):
        if x is not None:
            others[name] = x
            if is_lazy(x) or not x.is_contiguous() or x.data_ptr() % 16:
                others[name] = torch.empty(x.shape, dtype=x.dtype, device=x.device)
                staged.append((x, others[name]))
    _run(problem, [q, k, v, out, dout, dq, dk, dv], others, extras)
    for x, copy in staged:
        x.copy_(copy)
    return dq, dk, dv
