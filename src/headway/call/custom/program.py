"""A score function as primitive steps on single values, and what those mean in PyTorch and in Triton."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The kinds of value. All floats are computed alike, and integers of up to 32 bits alike.
BOOL, INT, LONG, FLOAT = "bool", "int32", "int64", "float32"
LIMITS = {INT: 2**31, LONG: 2**63}
# The slots of the inputs that differ within a tile.
SCORE, Q_IDX, KV_IDX = 0, 3, 4
_VARYING = frozenset({SCORE, Q_IDX, KV_IDX})
_TAME = {"input", "cast", "add", "sub", "mul", "neg", "abs", "tanh"}
_LONG = {"cos", "cosh", "erf", "erfc", "expm1", "log", "log1p", "pow", "quick_erf", "sin", "sinh", "tan"}
_LONG |= {"exact_div", "fmod", "int_div", "int_pow", "remainder"}
_SIGNS_OF_TERMS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "cast": (1,)}


class Primitive(NamedTuple):
    """`device` is an expression in Triton, which may call the functions of `headway.blocks.custom`."""

    device: str
    reference: Callable[..., Tensor]


def _named(pattern: str, names: str) -> dict[str, Primitive]:
    return {name: Primitive(pattern.replace("@", name), getattr(torch, name)) for name in names.split()}


_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "fmod": "%", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_SIGNS |= {"gt": ">", "ge": ">=", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
# By the names of PyTorch's `prims`, but for those from `int_div` on.
PRIMITIVES = {
    **{name: Primitive(f"{{}} {sign} {{}}", getattr(torch, name)) for name, sign in _SIGNS.items()},
    **_named("tl.@({})", "abs exp exp2 log log2 sqrt rsqrt sin cos erf floor ceil"),
    **_named("@({})", "expm1 log1p signbit trunc"),
    **_named("@({}, {})", "maximum minimum remainder"),
    "bitwise_not": Primitive("~{}", torch.bitwise_not),
    "cosh": Primitive("(tl.exp({0}) + tl.exp(-{0})) * 0.5", torch.cosh),
    "erfc": Primitive("1 - tl.erf({})", torch.erfc),
    "log10": Primitive("tl.log2({}) * 0.3010299956639812", torch.log10),
    "neg": Primitive("{} * -1", torch.neg),  # Triton subtracts from 0, which never gives -0.0
    "pow": Primitive("power({}, {})", torch.pow),
    "reciprocal": Primitive("1 / {}", torch.reciprocal),
    "round": Primitive("nearest({})", torch.round),
    "shift_left": Primitive("{} << {}", torch.bitwise_left_shift),
    "shift_right_arithmetic": Primitive("{} >> {}", torch.bitwise_right_shift),
    "sign": Primitive("tl.where({0} > 0, 1, tl.where({0} < 0, -1, 0)).to({0}.dtype)", torch.sign),
    "sinh": Primitive("(expm1({0}) - expm1(-{0})) * 0.5", torch.sinh),
    "tan": Primitive("tl.sin({0}) / tl.cos({0})", torch.tan),
    "tanh": Primitive("tanh({}, F)", torch.tanh),
    "where": Primitive("tl.where({}, {}, {})", torch.where),
    "int_div": Primitive("{} // {}", functools.partial(torch.div, rounding_mode="trunc")),
    "int_pow": Primitive("whole_power({}, {})", torch.pow),
    "exact_div": Primitive("tl.div_rn({}, {})", torch.div),
    "quick_erf": Primitive("quick_erf({}, F)", torch.erf),
    "quick_log": Primitive("quick_log({}, F)", torch.log),
}


class Step(NamedTuple):
    """A primitive of earlier steps, or one of these, with what its `slot` counts:

    "input"   the score, b, h, q_idx and kv_idx
    "number"  the function's numbers
    "read"    the captured tensors. The `operands` are the element's indices, and one that is outside reads as 0.
    "inside"  the same, for whether the element is inside
    "cast"    nothing
    """

    op: str
    kind: str
    operands: tuple[int, ...] = ()
    slot: int = 0


class Program(NamedTuple):
    """All that a kernel depends on. `out` is the new score's step, and `gain` that of its derivative, unless that is 1.

    Each of the `slopes` is a read of a float, and the step of the new score's derivative by it.
    """

    steps: tuple[Step, ...]
    out: int
    gain: int | None
    slopes: tuple[tuple[int, int], ...]

    @property
    def learned(self) -> frozenset[int]:
        """The slots of the captured tensors on which the score depends smoothly."""
        return frozenset(self.steps[read].slot for read, _ in self.slopes)

    @property
    def varies(self) -> list[bool]:
        """For each step, whether its value differs within a tile."""
        return [bool(inputs & _VARYING) for inputs in inputs_of(self)]

    @property
    def reads_by_key(self) -> bool:
        """Whether it reads a value for each key, which takes many registers."""
        pairs = zip(self.steps, inputs_of(self), strict=True)
        return any(step.op == "read" and inputs & {SCORE, KV_IDX} for step, inputs in pairs)

    @property
    def is_long(self) -> bool:
        """Whether it takes so many instructions a score that a large tile's code would overflow the cache."""
        varies, needed = self.varies, {self.out}
        for i in reversed(range(self.out + 1)):
            needed.update(self.steps[i].operands if i in needed else ())
        ops = [self.steps[i].op for i in needed if varies[i]]
        return sum(10 if op in _LONG else op != "input" for op in ops) > 14

    @property
    def has_wild_gain(self) -> bool:
        """Whether that may be infinite or NaN for some of a tile's finite scores, and not for all."""
        varies, wild = self.varies, set[int]()
        for i, (op, _, operands, _) in enumerate(self.steps):
            tame = op in _TAME or (op == "div" and not varies[operands[1]])
            if varies[i] and (not tame or wild.intersection(operands)):
                wild.add(i)
        return self.gain in wild

    @property
    def positional(self) -> bool:
        return bool(inputs_of(self)[self.out] & {Q_IDX, KV_IDX})


@functools.lru_cache(1024)
def inputs_of(program: Program) -> list[set[int]]:
    """For each step, the inputs that it follows from."""
    found: list[set[int]] = []
    for step in program.steps:
        found.append({step.slot} if step.op == "input" else set().union(*(found[i] for i in step.operands)))
    return found


def drifts_of(program: Program) -> list[int | None]:
    """For each step, by how much it grows from one score to the next along a diagonal, if that is always the same."""
    found: list[int | None] = []
    for op, kind, operands, slot in program.steps:
        given = [found[i] for i in operands]
        known = [x for x in given if x is not None]
        if op == "input":
            found.append(None if slot == SCORE else int(slot in (Q_IDX, KV_IDX)))
        elif known == given and kind in (INT, LONG) and op in _SIGNS_OF_TERMS:
            found.append(sum(sign * x for sign, x in zip(_SIGNS_OF_TERMS[op], known, strict=True)))
        else:
            found.append(0 if known == given and not any(known) else None)
    return found


def spell(program: Program, numbers: Sequence[Any]) -> str:
    """The form in which an operator takes a score function."""
    return json.dumps([program, numbers], separators=(",", ":"))


@functools.lru_cache(1024)
def parse(text: str) -> tuple[Program, tuple[Any, ...]]:
    (steps, out, gain, slopes), numbers = json.loads(text)
    steps = tuple(Step(op, kind, tuple(operands), slot) for op, kind, operands, slot in steps)
    return Program(steps, out, gain, tuple(map(tuple, slopes))), tuple(numbers)


def locate(x: Tensor, indices: Sequence[Tensor]) -> tuple[tuple[Tensor, ...], Tensor]:
    """Indices that are safe to use, and where the given ones were inside `x`. Negative ones count from the end."""
    inside = torch.ones((), dtype=torch.bool, device=x.device)
    for index, size in zip(indices, x.shape, strict=True):
        inside = inside & (index >= -size) & (index < size)
    return tuple(index.long().where(inside, 0) for index in indices), inside


def evaluate(text: str, captured: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Every step's value, in the score's dtype if it is a float. The five `inputs` broadcast against each other."""
    program, numbers = parse(text)
    values: list[Tensor] = []
    for op, kind, operands, slot in program.steps:
        dtype, given = inputs[0].dtype if kind == FLOAT else getattr(torch, kind), [values[i] for i in operands]
        if op == "number":
            value = inputs[0].new_full((), numbers[slot], dtype=torch.float64 if kind == FLOAT else dtype)
        elif op in ("read", "inside"):
            at, value = locate(captured[slot], given)
            if op == "read" and captured[slot].numel():
                value = captured[slot][tuple(index[None] for index in at)][0] if at else captured[slot]
        else:
            value = inputs[slot] if op == "input" else given[0] if op == "cast" else PRIMITIVES[op].reference(*given)
        values.append(value.to(dtype))
    return values
