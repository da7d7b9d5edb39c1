"""From a program to device functions and their arguments.

The numbers and the tensors are arguments, so functions that differ only in those share their kernels.
"""

import ctypes
import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import torch
import triton

from headway.blocks import custom
from headway.blocks.score_mod import ScoreMods, distances, score_mods
from headway.call.custom.bounds import Safe, safe_indices
from headway.call.custom.program import (
    BOOL,
    FLOAT,
    INT,
    KV_IDX,
    LONG,
    PRIMITIVES,
    Q_IDX,
    SCORE,
    Program,
    Step,
    drifts_of,
    inputs_of,
    parse,
)
from headway.call.problem import Problem
from headway.runtime.arguments import Long, Pointer

_INPUTS = (
    "s",
    "tl.cast(at.work.sequence, tl.int32)",
    "tl.cast(at.head, tl.int32)",
    "query_index(at, F)",
    "at.first_key + at.steps",
)


def _tuple(steps: Sequence[int]) -> str:
    return f"({''.join(f'v{i}, ' for i in steps)})"


def _as_distance(program: Program, i: int) -> str | None:
    """An expression for that step as a float, if it is the difference of the positions, or its size."""
    op, kind, operands, _ = program.steps[i]
    if op == "sub" and {program.steps[x] for x in operands} == {Step("input", INT, (), x) for x in (Q_IDX, KV_IDX)}:
        sign = -1 if program.steps[operands[0]].slot == KV_IDX else 1
        return f"distances(at, at.work.offset if F.paged else 0, {sign})"
    inner = _as_distance(program, operands[0]) if op == "abs" or (op, kind) == ("cast", LONG) else None
    return inner and (f"tl.abs({inner})" if op == "abs" else inner)


def _as_fma(program: Program, i: int) -> str | None:
    """One for that step, if it adds a product to a score. The compiler would not fuse alike in every kernel."""
    op, kind, operands, _ = program.steps[i]
    if op not in ("add", "sub") or kind != FLOAT or SCORE not in inputs_of(program)[operands[0]]:
        return None
    term = program.steps[operands[1]]
    if term.op != "mul":
        return None
    steady, other = sorted(term.operands, key=program.varies.__getitem__)
    return f"tl.fma({'-' * (op == 'sub')}v{steady}, v{other}, v{operands[0]})"


def _body(program: Program, safe: Safe) -> list[str]:
    """The compiler drops the steps that a kernel does not use, and finds once what is the same for a whole tile."""
    lines = ["numbers, captured = args.custom"]
    varies = program.varies
    for i, (op, kind, operands, slot) in enumerate(program.steps):
        names = [f"v{x}" for x in operands]
        element = (
            f"captured[{slot}], {_tuple(operands)}, {sum(((slot, n, x) in safe) << n for n, x in enumerate(operands))}"
        )
        if op == "div" and varies[i] and not varies[operands[1]]:
            value = "{} * (1 / {})".format(*names)
        elif op == "cast" and kind == FLOAT and (distance := _as_distance(program, operands[0])):
            value = distance
        elif op in PRIMITIVES:
            value = _as_fma(program, i) or PRIMITIVES[op].device.format(*names)
        elif op == "input":
            value = _INPUTS[slot]
        elif op == "inside":
            value = f"inside({element})"
        else:
            stored = {"number": f"numbers[{slot}]", "read": f"fetch({element})"}
            value = stored.get(op) or names[0]
            value = f"{value} != 0" if kind == BOOL else f"tl.cast({value}, tl.{kind})"
        lines.append(f"v{i} = {value}")
    return lines


def _function(parameters: str, lines: list[str]) -> Any:
    """Triton reads a function's source through `linecache`, and names its binaries by it."""
    text = f"({parameters}, F: tl.constexpr):\n" + "".join(f"    {line}\n" for line in lines)
    name = f"custom_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    source, file, scope = f"def {name}{text}", f"<{name}>", vars(custom) | {"distances": distances}
    linecache.cache[file] = len(source), None, source.splitlines(True), file
    exec(compile(source, file, "exec"), scope)
    return triton.jit(scope[name])


@functools.cache
def _modifier(program: Program, safe: Safe) -> Any:
    gain = "1.0" if program.gain is None else f"v{program.gain}"
    result = f"return finished(v{program.out}, s, at, {SCORE in inputs_of(program)[program.out]}, F), {gain}"
    return _function("s, at, args, EDGE: tl.constexpr", [*_body(program, safe), result])


@functools.cache
def _after(before: ScoreMods, program: Program, safe: Safe, own_gain: bool) -> ScoreMods:
    functions = (*before.functions, _modifier(program, safe))
    bulky = before.bulky or program.gain is not None or program.reads_by_key
    return ScoreMods(functions, before.positional, True, bulky, len(before.functions) * own_gain, custom=True)


def mods_of(problem: Problem, *, own_gain: bool = False) -> ScoreMods:
    """A call's whole chain, which ends in the user's function. With `own_gain` only that one's derivative counts."""
    before = score_mods(problem.given)
    if problem.custom is None:
        return before
    return _after(before, parse(problem.custom.text)[0], safe_indices(problem), own_gain)


@functools.cache
def gradient_functions(program: Program, safe: Safe, slots: tuple[int, ...]) -> ScoreMods:
    """The user's function, and one that takes dS to the captured tensors in these slots."""
    lines, on_diagonals, drifts = _body(program, safe), [], drifts_of(program)
    for read, slope in program.slopes:
        if (step := program.steps[read]).slot in slots:
            which = slots.index(step.slot)
            adding = f"add_gradient(sums[{which}], {_tuple(step.operands)}, terms{read}, peaks + {which}, units, STAGE)"
            lines.append(f"terms{read} = tl.where(ds == 0, 0.0, ds * v{slope})")
            if drifts[read] == 0 and KV_IDX in inputs_of(program)[read]:
                lines.append(f"terms{read} = sum_diagonals(terms{read})")
                on_diagonals.append(adding)
            else:
                lines.append(adding)
    if on_diagonals:  # their indices are found again, for a score on each diagonal
        lines += ["s, at = diagonals_of(at, s)", *_body(program, safe), *on_diagonals]
    scatter = _function("s, at, args, ds, sums, peaks, units, STAGE: tl.constexpr", lines)
    return ScoreMods((_modifier(program, safe), scatter), False, True)


def needs_small_tiles(problem: Problem) -> bool:
    return problem.custom is not None and ((program := parse(problem.custom.text)[0]).reads_by_key or program.is_long)


def has_gain(problem: Problem) -> bool:
    return problem.custom is not None and parse(problem.custom.text)[0].gain is not None


def captured_argument(name: str, dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> tuple[Any, ...]:
    reach = max(sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)), *shape, *strides, 0)
    whole = int if reach < 2**31 else Long
    pointer = Pointer(name, torch.uint8 if dtype == torch.bool else dtype, dtype.itemsize)
    return pointer, tuple(map(whole, shape)), tuple((whole(x),) * (x != 1) for x in strides) * all(shape)


def _number(x: Any, kind: str) -> Any:
    if kind == FLOAT:
        return ctypes.c_float(x).value  # which takes what is too large to infinity
    return Long(x) if kind == LONG else int(x)


def arguments_of(problem: Problem) -> tuple[Any, ...]:
    """What the functions take as `args.custom`."""
    if problem.custom is None:
        return ()
    program, values = parse(problem.custom.text)
    numbers = (_number(values[step.slot], step.kind) for step in program.steps if step.op == "number")
    tensors = enumerate(problem.custom.captured)
    return tuple(numbers), tuple(captured_argument(f"captured{i}", x.dtype, x.shape, x.strides) for i, x in tensors)
