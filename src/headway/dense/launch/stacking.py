"""A forward whose heads are stacked, and the copies of q and the output that it needs where those are not in order."""

from headway.call.problem import Problem
from headway.call.stacking import in_order, stacked, stacked_strides
from headway.call.strides import addressable, padded_row
from headway.dense.common.copy_rows import copy_rows
from headway.dense.launch.operands import Operands
from headway.runtime.launch import Launch
from headway.runtime.sizes import cdiv, width_of

_TILE = 4096


def _ordered_strides(problem: Problem, name: str) -> tuple[int, ...]:
    """Those of a copy that is `in_order`."""
    row = padded_row(problem.shape_of(name)[-1], problem.dtype_of(name))
    head = problem.q_size * row
    return problem.heads * head, *((row, head) if problem.options.layout == "bshd" else (head, row)), 1


def as_served(call: Operands) -> Operands:
    """The call as its forward kernel takes it."""
    given = call.problem
    if call.plan.forward is None or not call.plan.forward.stacked:
        return call
    problem, strides, copies = stacked(given), dict(call.strides), {}
    for name in ("q", "out"):
        strides[name] = stacked_strides(given, name, call.strides[name])
        if not (in_order(given, call.strides[name]) and addressable(problem, name, strides[name])):
            strides[name], copies[name] = stacked_strides(given, name, _ordered_strides(given, name)), f"{name}_stacked"
    return Operands(problem, call.plan, strides, call.bias, copies)


def scratch(served: Operands) -> dict[str, int]:
    return {buffer: served.problem.entries * served.strides[name][0] for name, buffer in served.copies.items()}


def copy(call: Operands, served: Operands, name: str) -> list[Launch]:
    """Of "q" to the copy that is `served`, or of "out" from there. There is none for a tensor that is read in place."""
    if name not in served.copies:
        return []
    problem, overlap = call.problem, call.plan.overlap
    ordered = Operands(problem, call.plan, {name: _ordered_strides(problem, name)}, call.bias, served.copies)
    views = [*call.views(name), *ordered.views(name)][:: 1 if name == "q" else -1]
    count, dim = problem.entries * problem.heads * problem.q_size, problem.shape_of(name)[-1]
    rows = _TILE // width_of(dim)
    args = (*views, count, problem.heads, problem.q_size, rows, dim, width_of(dim), overlap)
    return [Launch(copy_rows, problem.device, (cdiv(count, rows),), args, num_warps=4, launch_pdl=overlap)]
