"""From a tape to a program. PyTorch's tracer breaks each call into primitives, and its autograd derives them."""

import functools
import math
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from headway.call.custom.program import BOOL, FLOAT, INT, LIMITS, LONG, PRIMITIVES, Program, Step, spell
from headway.call.custom.tape import INPUTS, Call, Number, Read, Ref, Tape
from headway.runtime.private_torch import trace_to_primitives, tree_leaves

_COPIES = {"alias", "broadcast_in_dim", "clone", "detach", "lift_fresh_copy", "reshape", "squeeze", "sum", "view_of"}
# The place of the value among each one's arguments.
_CONSTANTS = {"scalar_tensor": 0, "full": 1, "full_like": 1, "fill": 1}
_SHIFTS = {"__lshift__": "shift_left", "__rshift__": "shift_right_arithmetic"}  # which PyTorch leaves whole
_ON_BOOLS = {"add": "bitwise_or", "maximum": "bitwise_or", "mul": "bitwise_and", "minimum": "bitwise_and"}
_ON_INTEGERS = {"div": "int_div", "pow": "int_pow"}
_ARITHMETIC = {"add", "sub", "mul", "div", "neg"}  # which pass on a NaN
_ROUNDING = {"floor", "ceil", "trunc", "round"}
_EXACT, _QUICK = {"div": "exact_div"}, {"erf": "quick_erf", "log": "quick_log"}


class Unsupported(Exception):
    """Its argument is the primitive that no kernel has."""


def _kind(dtype: torch.dtype) -> str:
    if dtype.is_complex:
        raise Unsupported("complex numbers")
    return FLOAT if dtype.is_floating_point else {torch.bool: BOOL, torch.int64: LONG}.get(dtype, INT)


def _stored(value: Any, kind: str) -> Any:
    """An integer wraps around, as in PyTorch."""
    if kind in LIMITS:
        return (int(value) + LIMITS[kind]) % (2 * LIMITS[kind]) - LIMITS[kind]
    return float(value) if kind == FLOAT else bool(value)


def _replay(tape: Tape, seed: Tensor, *given: Tensor) -> tuple[Any, ...]:
    """`given` are the inputs, and each read's value. Gives each read's indices, the result, and its derivatives."""
    leaves = [x.requires_grad_(x.is_floating_point()) for x in given]
    values, reads, indices = leaves[: len(INPUTS)], iter(leaves[len(INPUTS) :]), []

    def thawed(x: Any) -> Any:
        if isinstance(x, Ref | Number):
            return values[x.place].clone() if isinstance(x, Ref) else x.value  # a call may change it in place
        return tuple(map(thawed, x)) if isinstance(x, tuple) else x

    for entry in tape.entries:
        if isinstance(entry, Call):
            values.append(entry.function(*thawed(entry.args), **{key: thawed(x) for key, x in entry.keywords}))
        else:
            indices.append(
                [torch.full((), x, dtype=torch.int32) if type(x) is int else x for x in thawed(entry.indices)]
            )
            values.append(next(reads))
    out = thawed(tape.result)
    out = out.float() if isinstance(out, Tensor) else torch.full((), float(out))
    floats = [x for x in leaves if x.requires_grad]
    slopes = torch.autograd.grad(out, floats, seed, allow_unused=True) if out.requires_grad else [None] * len(floats)
    return indices, out, list(slopes)


class _Builder:
    """Steps for a traced graph's nodes. A step that follows from a read outside its tensor, or from a whole number over
    0, is not `sound`: that has the step of its flag, for each step that may not be. Where one is NaN by itself for some
    of those causes, `owed` has the flag of just the others. `raw` has each read before it was made so.

    `gated` has the nodes that follow from the `seed`, and for each whether a `where` may have made it 0 on the way."""

    def __init__(self, seed: Any) -> None:
        self.steps: dict[Step, int] = {}
        self.numbers: list[Any] = []
        self.sound: dict[int, int] = {}
        self.owed: dict[int, int | None] = {}
        self.raw: dict[Any, int] = {}
        self.nodes: dict[Any, int] = {}
        self.kinds: list[str] = []
        self.seed, self.gated = seed, {seed: False}

    def add(self, op: str, kind: str, *operands: int, slot: int = 0) -> int:
        if (step := Step(op, kind, operands, slot)) not in self.steps:
            self.steps[step] = len(self.steps)
            self.kinds.append(kind)
        return self.steps[step]

    def number(self, value: Any, kind: str) -> int:
        self.numbers.append(_stored(value, kind))
        return self.add("number", kind, slot=len(self.numbers) - 1)

    def _joined(self, op: str, operands: tuple[int, ...], flags: list[int | None]) -> int | None:
        """A step's flag, from those of its operands and then its own."""
        if op == "where" and (flags[1] is not None or flags[2] is not None):
            branches = (self.number(True, BOOL) if flag is None else flag for flag in flags[1:3])
            flags[1:3] = [self.add("where", BOOL, operands[0], *branches)]
        known = list(dict.fromkeys(flag for flag in flags if flag is not None))
        return functools.reduce(functools.partial(self.add, "bitwise_and", BOOL), known) if known else None

    def derived(self, op: str, kind: str, *operands: int, slot: int = 0, needs: int | None = None) -> int:
        """A step that is sound if all that it uses is, and its own flag `needs` is set."""
        flag = self._joined(op, operands, [*map(self.sound.get, operands), needs])
        step = self.add(op, kind, *operands, slot=slot)
        if flag is not None:
            self.sound[step] = flag
            if kind == FLOAT and op in (*_ARITHMETIC, "where") and any(i in self.owed for i in operands):
                self.owed[step] = self._joined(op, operands, [self.owed.get(i, self.sound.get(i)) for i in operands])
        return step

    def _varies(self, step: int) -> list[bool]:
        return Program((*self.steps,), step, None, ()).varies

    def spoilt(self, step: int, flag: int) -> int:
        """A float that is NaN unless the flag is set. An operand that is one value for a tile carries that for free."""
        steps, varies = [*self.steps], self._varies(step)

        def carries(i: int, depth: int = 3) -> bool:
            passes = depth > 0 and steps[i].op in _ARITHMETIC
            return not varies[i] or (passes and any(carries(x, depth - 1) for x in steps[i].operands))

        def rebuilt(i: int, depth: int = 3) -> int:
            if not varies[i] or varies[flag] or not carries(i, depth):
                return self.add("where", FLOAT, flag, i, self.number(math.nan, FLOAT))
            op, _, operands, _ = steps[i]
            at = next(n for n, x in enumerate(operands) if carries(x, depth - 1))
            return self.add(op, FLOAT, *operands[:at], rebuilt(operands[at], depth - 1), *operands[at + 1 :])

        return rebuilt(step)

    def read(self, node: Any, entry: Read, indices: list[Any]) -> None:
        at = [self.nodes[index] for index in indices]
        inside = self.add("inside", BOOL, *at, slot=entry.slot) if at else None
        step = self.raw[node] = self.derived("read", _kind(entry.dtype), *at, slot=entry.slot, needs=inside)
        if entry.dtype.is_floating_point and self._varies(step)[step]:  # or many flags would be held for each score
            step = self.add("where", FLOAT, flag := self.sound[step], step, self.number(math.nan, FLOAT))
            self.sound[step], self.owed[step] = flag, None
        self.nodes[node] = step

    def call(self, node: Any) -> None:
        name, args = node.target.__name__.partition(".")[0], node.args
        if getattr(node.target, "namespace", "aten") not in ("aten", "prims"):  # whatever it is called
            raise Unsupported(str(node.target))
        name = _SHIFTS.get(name, name)
        if name == "empty_strided":  # which is then filled
            name, args = "scalar_tensor", (0,)
        if name not in (*PRIMITIVES, *_COPIES, *_CONSTANTS, "convert_element_type", "copy_", "copy_to"):
            raise Unsupported(name)
        kind, tensors = _kind(node.meta["val"].dtype), [self.nodes[x] for x in args if isinstance(x, torch.fx.Node)]
        if name in _CONSTANTS:
            self.nodes[node] = self.number(args[_CONSTANTS[name]], kind)
        elif name not in PRIMITIVES:
            same = self.kinds[tensors[-1]] == kind
            self.nodes[node] = tensors[-1] if same else self.derived("cast", kind, tensors[-1])
        elif name == "mul" and len(tensors) == 2 and self.nodes[self.seed] in tensors:
            self.nodes[node] = tensors[tensors[0] == self.nodes[self.seed]]
        else:
            own = self.kinds[tensors[-1]] if tensors and kind == BOOL else kind
            if kind == BOOL and own == INT and any(type(x) is int and x != _stored(x, INT) for x in args):
                own = LONG  # as in FlexAttention, where every index is below `sys.maxsize`
            operands = [self._operand(x, own) for x in args]
            self.nodes[node] = self._primitive(name, kind, operands)
        if before := [self.gated[x] for x in node.all_input_nodes if x in self.gated]:
            self.gated[node] = name == "where" or any(before)
            if name in ("mul", "div") and any(before):
                self._keep_zero(node)

    def _operand(self, x: Any, kind: str) -> int:
        if not isinstance(x, torch.fx.Node):
            return self.number(x, kind)
        step = self.nodes[x]
        return self.derived("cast", LONG, step) if (self.kinds[step], kind) == (INT, LONG) else step

    def _keep_zero(self, node: Any) -> None:
        """A branch that was not chosen has a derivative of 0, even where that meets a factor that is not sound."""
        for x in node.all_input_nodes:
            if x not in self.gated and (flag := self.sound.get(self.nodes[x])) is not None:
                self.nodes[node] = self.add("where", FLOAT, flag, self.nodes[node], self.number(0, FLOAT))

    def _primitive(self, name: str, kind: str, operands: list[int]) -> int:
        if kind in (BOOL, FLOAT):
            return self.derived(_ON_BOOLS.get(name, name) if kind == BOOL else name, kind, *operands)
        if name in _ROUNDING:
            return operands[0]
        if name not in ("div", "fmod", "remainder"):
            return self.derived(_ON_INTEGERS.get(name, name), kind, *operands)
        nonzero = self.derived("ne", BOOL, operands[1], self.number(0, kind))
        divisor = self.derived("where", kind, nonzero, operands[1], self.number(1, kind))
        return self.derived(_ON_INTEGERS.get(name, name), kind, operands[0], divisor, needs=nonzero)


def _as_exact_as_needed(steps: list[Step]) -> tuple[Step, ...]:
    """A GPU's quick division may give 49 / 49 as just under 1, which matters where that is rounded or compared."""
    exact: set[int] = set()
    for i, step in reversed(list(enumerate(steps))):
        if i in exact or step.kind != FLOAT or step.op in _ROUNDING:
            exact.update(step.operands)
    return tuple(x._replace(op=(_EXACT if i in exact else _QUICK).get(x.op, x.op)) for i, x in enumerate(steps))


def _lower(tape: Tape) -> str:
    reads = [entry for entry in tape.entries if isinstance(entry, Read)]
    dtypes = (torch.float32, *INPUTS, *(entry.dtype for entry in reads))
    with torch.autograd.set_detect_anomaly(False):  # which all threads share, and which reads the derivatives' values
        graph = trace_to_primitives(lambda *x: _replay(tape, *x), [torch.ones((), dtype=dtype) for dtype in dtypes])
    seed, *given = (node for node in graph.nodes if node.op == "placeholder")
    results, build = iter(tree_leaves(graph.output_node().args)), _Builder(seed)
    waiting = {
        node: (entry, [next(results) for _ in entry.indices])
        for node, entry in zip(given[len(INPUTS) :], reads, strict=True)
    }
    for i, (node, dtype) in enumerate(zip(given, INPUTS, strict=False)):
        build.nodes[node] = build.add("input", _kind(dtype), slot=i)
    build.nodes[seed] = build.number(1.0, FLOAT)

    def step_of(node: Any) -> int:
        stack = [node]  # an unrolled sum would be too deep for recursion
        while stack:
            top = stack[-1]
            needed = [x for x in (waiting[top][1] if top in waiting else top.all_input_nodes) if x not in build.nodes]
            stack += needed[::-1]
            if not needed and stack.pop() not in build.nodes:
                build.read(top, *waiting[top]) if top in waiting else build.call(top)
        return build.nodes[node]

    out, gain, *slopes = results
    out = step_of(out)
    if (flag := build.owed.get(out, build.sound.get(out))) is not None:
        out = build.spoilt(out, flag)
    gain = build.number(0.0, FLOAT) if gain is None else step_of(gain)
    floats = (node for node, (entry, _) in waiting.items() if entry.dtype.is_floating_point)
    sloped = [(node, step_of(node), step_of(x)) for node, x in zip(floats, slopes, strict=True) if x is not None]
    pairs = [(build.raw[node], slope) for node, _, slope in sloped]
    steps = _as_exact_as_needed(list(build.steps))
    return spell(Program(steps, out, None if gain == build.nodes[seed] else gain, tuple(pairs)), build.numbers)


@functools.cache
def _thread_of(process: int) -> ThreadPoolExecutor:
    """It must last. With no GPU, a CUDA build of torch 2.11 keeps a pointer into the first thread that traces."""
    return ThreadPoolExecutor(1)


@functools.lru_cache(1024)
def lower(tape: Tape) -> str:
    """The program, spelt. On a thread of its own, no mode, transform or hook of the caller's reaches the tracer."""
    return _thread_of(os.getpid()).submit(_lower, tape).result()


def first_failure(tape: Tape) -> tuple[int, Exception]:
    """The entry at which a tape that cannot be lowered goes wrong, and how."""
    for i in range(len(tape.entries)):
        try:
            lower(Tape(tape.entries[: i + 1], Ref(len(INPUTS) + i)))
        except Exception as error:
            return i, error
    raise AssertionError("every part of the tape can be lowered")
