"""From a problem and a card to kernels and tiles, by a model of their time. Nothing here measures or compiles."""

import functools
import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from headway.dense import tilings
from headway.dense.costs import duration
from headway.dense.options import BACKENDS
from headway.dense.problem import FP8, MAX_LENGTH, MAX_ROWS, Problem
from headway.dense.tilings import Shape, Tiling
from headway.device.card import Card
from headway.device.sizes import cdiv

_MAX_SPLITS, _FEWEST_ROUNDS, _MOST_ROUNDS = 64, 4, 6
# The model is rough, and a split or a second kernel costs memory or more to compile. So it must win by this factor.
_DOUBT = 1.02


class Plan(NamedTuple):
    """The back end that serves a call, its kernels, and why each other back end does not.

    The kernels hold a head of q in `width` columns, and one of v in `v_width`. With `overlap`, each begins while the
    one before ends. In a plan from `explain`, `candidates` name the tilings worth trying, each of which `plan=` takes.
    """

    backend: str
    passed_over: tuple[tuple[str, str], ...]
    forward: Tiling | None = None
    backward: tuple[Tiling, ...] = ()
    width: int = 0
    v_width: int = 0
    bias_backward: Tiling | None = None
    native_fp8: bool = False
    candidates: tuple[str, ...] = ()
    overlap: bool = False

    @property
    def name(self) -> str:
        """What to pass as `plan=` for these kernels, tiles and splits, whatever the lengths."""
        return "+".join(tiling.name for tiling in (self.forward, *self.backward) if tiling)

    def __str__(self) -> str:
        lines = [f"backend: {self.backend}"]
        lines += [f"forward: {self.forward}"] if self.forward else []
        lines += [f"backward: {tiling}" for tiling in self.backward]
        lines += [f"backward, if the bias needs it: {self.bias_backward}"] if self.bias_backward else []
        return "\n".join(lines + [f"not {backend}: {reason}" for backend, reason in self.passed_over])


def _refusal(backend: str, problem: Problem, card: Card | None) -> str | None:
    """Why `backend` cannot serve the problem, if it cannot."""
    if backend == "reference":
        return None
    if card is None:
        hint = " (or TRITON_INTERPRET=1)" if backend == "triton" else ""
        return f"it needs an NVIDIA GPU{hint}, and q is on {problem.device}"
    where = f"this GPU is sm_{card.arch}" if card.arch else "this is Triton's interpreter"
    if backend == "hopper" and card.arch != 90:
        return f"it needs sm_90, and {where}"
    if 0 < card.arch < 80:
        return f"it needs sm_80 or later, and {where}"
    if problem.dtype == torch.float64 or (backend == "hopper" and problem.dtype == torch.float32):
        return f"it has no kernel for {problem.dtype}"
    if card.arch == 0 and problem.dtype == torch.bfloat16:
        return "Triton's interpreter cannot multiply bfloat16"
    dim = max(problem.dim, problem.v_dim)
    if backend == "hopper" and problem.dtype in FP8 and not problem.options.output_only:
        return "its fp8 products are too coarse for the LSE, which this call returns"
    if backend == "hopper" and problem.dtype not in FP8 and problem.dtype_of("out") != problem.dtype:
        return "its output has q's dtype"
    if problem.dtype == torch.float32 and dim > 256 and card.arch > 0 and not card.roomy:
        return f"float32 heads of size {dim} do not fit this GPU's shared memory"
    spare = 128 * (problem.sequences + 2) * problem.packed  # each packed sequence may end in a partial tile
    q_size, kv_size = problem.q_size + spare, problem.kv_size + spare
    rows = problem.entries * max(problem.heads * q_size, problem.kv_heads * kv_size)
    if max(q_size, kv_size) > MAX_LENGTH or rows > MAX_ROWS:
        return f"it takes lengths up to {MAX_LENGTH}, and {MAX_ROWS} rows over all heads"
    return None


def _shapes(problem: Problem, card: Card, backend: str) -> list[Shape]:
    """Every kernel that may serve."""
    if backend == "triton":
        return tilings.portable(problem, card)
    hopper = tilings.hopper_forwards(problem) + tilings.hopper_backwards(problem) + tilings.hopper_shorts(problem)
    return hopper + tilings.portable(problem, card)


def _with_splits(problem: Problem, card: Card, shape: Shape) -> list[Tiling]:
    """The tiling whole, and split in ways that leave each part a step or more, and the card a few waves of programs."""
    whole, room = tilings.tiling(problem, card, shape), card.sms * shape.residents
    if whole.lean:  # it is for walks too short to split
        return [whole]
    group, steps = 1, problem.kv_size // shape.keys
    if shape.by_keys:
        group, steps = problem.heads // problem.kv_heads, cdiv(problem.q_size, shape.rows)
    counts = sorted({2, 3, 4, 6, 8, 16, 32, group, room // max(1, whole.items)})
    most = 12 * room // max(1, whole.items)
    ways = [(n, 1) for n in counts if 1 < n <= min(_MAX_SPLITS, most, steps * math.gcd(n, group))]
    if whole.on_hopper and not shape.by_keys:  # the room for the portable kernels is not known
        # No part of the first round may outlast a program's fair share, and those of the last need a few steps.
        each = cdiv(room, 2 * max(1, whole.items))
        rounds = min(_MOST_ROUNDS, min(_MAX_SPLITS, 2 * most) // each, (steps // each).bit_length() - 2)
        ways += [(each * rounds, rounds)] * (rounds >= _FEWEST_ROUNDS)
    return [whole] + [tilings.tiling(problem, card, shape, *way) for way in ways]


def _pinned(problem: Problem, card: Card, shapes: list[Shape]) -> list[Tiling]:
    known, pinned = {f"{shape.kernel}:{shape.rows}x{shape.keys}": shape for shape in shapes}, []
    for name in problem.options.plan.split("+") if problem.options.plan else ():
        parts = re.fullmatch(r"(.*)/([0-9]{1,4})(?:x([1-8]))?", name)
        rounds = int((parts and parts[3]) or 1)
        if parts is None or parts[1] not in known or not 1 <= int(parts[2]) * rounds <= _MAX_SPLITS:
            choices = ", ".join(f"{each}/N" for each in known)
            raise ValueError(f"plan names {name!r}. With N from 1 to {_MAX_SPLITS}, this call can take: {choices}")
        if rounds > 1 and known[parts[1]].by_keys:
            raise ValueError(f"plan names {name!r}, but only a kernel that splits the keys takes rounds")
        pinned.append(tiling := tilings.tiling(problem, card, known[parts[1]], int(parts[2]) * rounds, rounds))
        if tiling.items * (tiling.keys if tiling.by_keys else tiling.rows) > MAX_ROWS:
            raise ValueError(f"plan names {name!r}, whose parts would have more than {MAX_ROWS} rows")
    kernels = [tiling.kernel for tiling in pinned]
    roles = [role for kernel in kernels for role in ("forward", "dkdv", "dq") if _serves(kernel, role)]
    if len(set(roles)) != len(roles):
        raise ValueError(f"plan names two kernels for one job: {problem.options.plan!r}")
    return pinned


def _serves(kernel: str, role: str) -> bool:
    return kernel.endswith(role) or (kernel.endswith("backward") and role != "forward")


@functools.lru_cache(1024)
def _quickest(problem: Problem, card: Card, backend: str) -> tuple[Tiling, ...]:
    """The forward's tiling, and then the backward's."""
    shapes, (width, v_width) = _shapes(problem, card, backend), tilings.widths(problem, backend)
    pinned = _pinned(problem, card, shapes)

    def cost(tiling: Tiling) -> float:
        return duration(problem, card, tiling, width, v_width) * (_DOUBT if tiling.splits > 1 else 1)

    def choose(fits: Callable[[str], bool]) -> tuple[Tiling, ...]:
        """The quickest of the kernels that fit, if any does. Hopper's are quicker than the portable ones."""
        fitting = [shape for shape in shapes if fits(shape.kernel)]
        fitting = [shape for shape in fitting if shape.kernel.startswith("hopper")] or fitting
        every = [tiling for shape in fitting for tiling in _with_splits(problem, card, shape)]
        return (min(every, key=cost),) if every else ()

    def for_role(role: str) -> tuple[Tiling, ...]:
        return tuple(x for x in pinned if _serves(x.kernel, role)) or choose(lambda kernel: kernel.endswith(role))

    backward = tuple(dict.fromkeys(for_role("dkdv") + for_role("dq")))
    if not any(_serves(tiling.kernel, role) for tiling in pinned for role in ("dkdv", "dq")):
        single = choose(lambda kernel: kernel.endswith("backward"))
        if single and cost(*single) <= sum(map(cost, backward)) * _DOUBT:
            backward = single
    return for_role("forward") + backward


def _rounded(problem: Problem) -> Problem:
    """A cache that grows brings a new length with every token, and weighing the tilings takes a millisecond."""
    unit = 64 if problem.kv_size <= 512 else 128
    keys, extras = cdiv(problem.kv_size, unit) * unit, dict(problem.extras)
    for name in extras.keys() & {"bias", "mask"}:
        shape, dtype, device = extras[name]
        if shape[-1:] == (problem.kv_size,) != (1,):
            extras[name] = (*shape[:-1], keys), dtype, device
    return problem._replace(kv_size=keys, extras=tuple(extras.items()))


def _kernels(problem: Problem, card: Card, backend: str, passed_over: tuple[tuple[str, str], ...]) -> Plan:
    quickest = _quickest(_rounded(problem), card, backend)
    forward, *backward = (tilings.tiling(problem, card, Shape(*x[:6]), x.splits, x.rounds) for x in quickest)
    width, v_width = tilings.widths(problem, backend)
    of_bias = tilings.hopper_dbias(problem, card) if backend == "hopper" else None
    if problem.has("bias") and of_bias is None:
        of_bias = tilings.portable_dbias(problem, max(width, v_width))
    chosen = Plan(backend, passed_over, forward, tuple(backward), width, v_width, of_bias)
    return chosen._replace(native_fp8=card.arch >= 89, overlap=card.arch >= 90)


@functools.lru_cache(1024)
def plan(problem: Problem, card: Card | None) -> Plan:
    """The plan of the named back end, or else of the fastest that can serve. `card` is None where there is no GPU."""
    named, refusals = problem.options.backend, {backend: _refusal(backend, problem, card) for backend in BACKENDS}
    if named is not None and refusals[named]:
        raise ValueError(f"backend={named!r} cannot serve this call: {refusals[named]}")
    chosen = named or next(backend for backend in BACKENDS if not refusals[backend])
    otherwise = f"backend={named!r} was named" if named else f"{chosen} is faster"
    passed_over = tuple((backend, refusals[backend] or otherwise) for backend in BACKENDS if backend != chosen)
    if card is not None and chosen != "reference":
        return _kernels(problem, card, chosen, passed_over)
    if problem.options.plan:
        raise ValueError(f"plan names kernels, and this call runs the reference: {dict(passed_over)['triton']}")
    return Plan(chosen, passed_over)


def with_candidates(chosen: Plan, problem: Problem, card: Card | None) -> Plan:
    if card is None or chosen.backend == "reference":
        return chosen
    every = (_with_splits(problem, card, shape) for shape in _shapes(problem, card, chosen.backend))
    return chosen._replace(candidates=tuple(tiling.name for splits in every for tiling in splits))
