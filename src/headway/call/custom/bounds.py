"""Which of a score function's indices stay inside their tensors at every score of a call.

A kernel need not check those, and the checks take more instructions than the reads do.
"""

import itertools
import math
import operator
from collections.abc import Callable, Sequence

from headway.call.custom.program import BOOL, KV_IDX, LIMITS, Q_IDX, SCORE, Program, parse
from headway.call.problem import Problem

Range = tuple[float, float]
# A captured tensor's slot, one of its axes, and the step of an index along that.
Safe = frozenset[tuple[int, int, int]]

_ANY: Range = -math.inf, math.inf
# These have their extremes where each operand has one.
_AT_CORNERS: dict[str, Callable[..., float]] = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_AT_CORNERS |= {"neg": operator.neg, "minimum": min, "maximum": max, "cast": operator.pos}


def _range_of(op: str, operands: list[Range]) -> Range:
    if op == "where":
        return min(operands[1][0], operands[2][0]), max(operands[1][1], operands[2][1])
    if _ANY in operands:
        return _ANY
    if op in _AT_CORNERS:
        corners = [_AT_CORNERS[op](*corner) for corner in itertools.product(*operands)]
        return min(corners), max(corners)
    if op == "abs":
        return 0, max(map(abs, operands[0]))
    return _ANY


def _ranges(program: Program, numbers: Sequence[float], inputs: dict[int, Range]) -> list[Range]:
    """Each step's least and greatest value. A float, or an integer that may overflow, can have any."""
    found: list[Range] = []
    for op, kind, operands, slot in program.steps:
        if op == "input":
            low, high = inputs[slot]
        elif op == "number":
            low = high = numbers[slot]
        else:
            low, high = _range_of(op, [found[i] for i in operands])
        fits = kind in LIMITS and -LIMITS[kind] <= low and high < LIMITS[kind]
        found.append((0, 1) if kind == BOOL else (low, high) if fits else _ANY)
    return found


def safe_indices(problem: Problem) -> Safe:
    """Only of those that differ within a tile, since the others cost nothing."""
    assert problem.custom is not None
    program, numbers = parse(problem.custom.text)
    sizes = {1: problem.sequences, 2: problem.heads, Q_IDX: problem.q_size, KV_IDX: problem.kv_size}
    inputs: dict[int, Range] = {slot: (0, size - 1) for slot, size in sizes.items()} | {SCORE: _ANY}
    if problem.has("k_cache"):  # whose rows go by their positions, which only the device knows
        inputs[Q_IDX] = _ANY
    ranges, varies = _ranges(program, numbers, inputs), program.varies
    return frozenset(
        (slot, axis, i)
        for op, _, operands, slot in program.steps
        if op == "read"
        for axis, i in enumerate(operands)
        if varies[i] and ranges[i][0] >= 0 and ranges[i][1] < problem.custom.captured[slot].shape[axis]
    )
