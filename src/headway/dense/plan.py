"""From a problem and a card to kernels and tiles, by rule. Nothing here measures or compiles."""

import functools
from typing import NamedTuple

import torch

from headway.dense.options import BACKENDS
from headway.dense.problem import FP8, MAX_LENGTH, MAX_ROWS, Problem
from headway.device.card import Card

_MAX_HOPPER_DIM = 256


class Tiling(NamedTuple):
    """How one kernel divides its work.

    Each of `lanes` heads has `tiles` work items, which `programs` programs share. The last `tail` heads run together.
    Items are `contested` if programs take them as they come free, and not in turn.
    """

    kernel: str
    rows: int
    keys: int
    warps: int
    stages: int
    lanes: int
    tiles: int
    tail: int
    programs: int
    contested: bool = False
    anchored: bool = False
    by_keys: bool = False

    @property
    def on_hopper(self) -> bool:
        return self.kernel.startswith("hopper")

    def __str__(self) -> str:
        return (
            f"{self.kernel}: {self.rows} rows x {self.keys} keys, {self.warps} warps, {self.stages} stages, "
            f"{self.lanes * self.tiles} tiles on {self.programs} programs{', anchored softmax' * self.anchored}"
        )


class Plan(NamedTuple):
    """The back end that serves a call, its kernels, and why each other back end does not.

    The kernels hold a head of q in `width` columns, and one of v in `v_width`.
    """

    backend: str
    passed_over: tuple[tuple[str, str], ...]
    forward: Tiling | None = None
    backward: tuple[Tiling, ...] = ()
    width: int = 0
    v_width: int = 0
    bias_backward: Tiling | None = None
    native_fp8: bool = False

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
    if problem.dtype == torch.float64 or (backend == "hopper" and problem.dtype in (torch.float32, *FP8)):
        return f"it has no kernel for {problem.dtype}"
    if card.arch == 0 and problem.dtype == torch.bfloat16:
        return "Triton's interpreter cannot multiply bfloat16"
    dim = max(problem.dim, problem.v_dim)
    if backend == "hopper" and dim > _MAX_HOPPER_DIM:
        return f"it takes head sizes up to {_MAX_HOPPER_DIM}, not {dim}"
    if backend == "hopper" and problem.dtype_of("out") != problem.dtype:
        return "its output has q's dtype"
    if problem.dtype == torch.float32 and dim > 256 and card.arch > 0 and card.shared_bytes < 160 << 10:
        return f"float32 heads of size {dim} do not fit this GPU's shared memory"
    spare = 128 * (problem.sequences + 2) * problem.packed  # each packed sequence may end in a partial tile
    q_size, kv_size = problem.q_size + spare, problem.kv_size + spare
    rows = problem.entries * max(problem.heads * q_size, problem.kv_heads * kv_size)
    if max(q_size, kv_size) > MAX_LENGTH or rows > MAX_ROWS:
        return f"it takes lengths up to {MAX_LENGTH}, and {MAX_ROWS} rows over all heads"
    return None


@functools.lru_cache(1024)
def plan(problem: Problem, card: Card | None) -> Plan:
    """The plan of the named back end, or else of the fastest that can serve. `card` is None where there is no GPU."""
    named, refusals = problem.options.backend, {backend: _refusal(backend, problem, card) for backend in BACKENDS}
    if named is not None and refusals[named]:
        raise ValueError(f"backend={named!r} cannot serve this call: {refusals[named]}")
    chosen = named or next(backend for backend in BACKENDS if not refusals[backend])
    otherwise = f"backend={named!r} was named" if named else f"{chosen} is faster"
    passed_over = tuple((backend, refusals[backend] or otherwise) for backend in BACKENDS if backend != chosen)
    if card is None or chosen == "reference":
        return Plan(chosen, passed_over)
    forward, backward, width, v_width = (_hopper if chosen == "hopper" else _portable)(problem, card)
    bias_backward = _bias_backward(problem, max(width, v_width)) if problem.has("bias") else None
    return Plan(chosen, passed_over, forward, backward, width, v_width, bias_backward, card.arch >= 89)


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def _width(dim: int, least: int) -> int:
    return max(least, 1 << (dim - 1).bit_length())


def _typical(problem: Problem, size: int, hint: int | None) -> int:
    """The length of a sequence that weighs in the total time."""
    if not problem.packed:
        return size
    return min(size, hint) if hint else _cdiv(size, max(1, problem.sequences))


def tiling(
    problem: Problem, card: Card, kernel: str, rows: int, keys: int, warps: int, stages: int, *, by_keys: bool = False
) -> Tiling:
    """One program for each tile of rows, or of keys."""
    size, block = (problem.kv_size, keys) if by_keys else (problem.q_size, rows)
    # Packed tiles are numbered as `kernels.tiles` finds them: a spare for each sequence and for the rows around them.
    tiles = size // block + problem.sequences + 2 if problem.packed else _cdiv(size, block)
    lanes = problem.entries * (problem.kv_heads if by_keys else problem.heads)
    # Under a causal mask tiles differ in length. The tail has enough of them to outlast the longest, but its lanes
    # must share L2, of which the backward needs more.
    tail = max(1, min(lanes, _cdiv((2 if by_keys else 3) * card.sms, max(1, tiles))))
    if problem.options.right is None or problem.packed:
        tail = 1
    return Tiling(kernel, rows, keys, warps, stages, lanes, tiles, tail, lanes * tiles, by_keys=by_keys)


_Kernels = tuple[Tiling, tuple[Tiling, ...], int, int]


def _hopper(problem: Problem, card: Card) -> _Kernels:
    widest = _width(max(problem.dim, problem.v_dim), 32)
    width, v_width = (_width(dim, min(widest, 128)) for dim in (problem.dim, problem.v_dim))
    rows, keys = (128 if widest <= 64 else 64), (128 if widest <= 128 else 64)
    backward: tuple[Tiling, ...] = (tiling(problem, card, "hopper_backward", rows, keys, 8, 2, by_keys=True),)
    if problem.deterministic:  # that kernel sums dQ in no fixed order
        backward = _portable(problem, card)[1]
    return _hopper_forward(problem, card, widest), backward, width, v_width


def _hopper_forward(problem: Problem, card: Card, width: int) -> Tiling:
    def time(groups: int) -> float:
        """Three groups hide more of the exponentials, but may leave more of the last round idle."""
        tiles = _cdiv(_typical(problem, problem.q_size, problem.options.max_seqlen_q), 64 * groups)
        return _cdiv(problem.sequences * problem.heads * tiles, card.sms) * groups / (1.2 if groups == 3 else 1)

    groups = min((2, 3), key=time) if width == 32 and not problem.masked else 2  # a tile lies within a mask's block
    keys, stages = (128 if width <= 128 else 64), (3 if width <= 64 else 2)
    if width == 128 and problem.has("bias"):  # a tile of the bias takes registers as well
        keys, stages = 64, 4
    forward = tiling(problem, card, "hopper_forward", 64 * groups, keys, 4 * groups, stages)
    uneven = problem.ragged or problem.options.left is not None or problem.options.right is not None
    # An anchor needs a first full tile whose scores are like the rest, and all of whose weights reach the output.
    steady = not (problem.has("bias", "alibi_slopes", "mask", "mask_bits") or problem.options.dropout)
    return forward._replace(
        programs=min(forward.programs, card.sms),
        contested=uneven and forward.programs > card.sms,
        anchored=problem.dtype == torch.bfloat16 and steady and not problem.deterministic,
    )


def _portable(problem: Problem, card: Card) -> _Kernels:
    width, v_width = _width(problem.dim, 16), _width(problem.v_dim, 16)
    # Rows, keys, warps and stages: large tiles that do not spill. `wgmma` leaves more registers than `mma.sync` does.
    widest, wgmma = max(width, v_width), card.arch == 90
    if widest > 256:
        forward, dq, dkdv = (32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)
        if problem.dtype == torch.float32:
            forward = dq
        elif card.shared_bytes >= 160 << 10:
            forward, dq, dkdv = (64, 32, 8, 2) if wgmma else (32, 32, 8, 2), (32, 32, 8, 1), (32, 16, 8, 2)
    elif problem.dtype == torch.float32:  # products run on the FMA units, from registers
        forward = dq = (32, 32, 4, 2) if widest <= 32 else (32, 32 if widest <= 128 else 16, 8, 2)
        dkdv = (32, 32, 8, 2) if widest <= 64 else (16, 32, 8, 2 if widest <= 128 else 1)
    elif widest <= 64:
        forward, dq, dkdv = (64, 64, 4, 3), (64, 64, 4, 3), (32, 32, 4, 3)
        if wgmma:
            forward, dkdv = (64, 128, 4, 2), (32, 64, 4, 2)
    elif widest <= 128:
        forward, dq, dkdv = (64, 64 if wgmma else 32, 4, 3), (64, 32, 4, 3), (32, 128 if wgmma else 64, 8, 2)
    else:
        forward, dq, dkdv = (64, 32, 8, 2), (32, 32, 4, 2), (32, 32, 8, 2)
    backward = (
        tiling(problem, card, "portable_dkdv", *dkdv, by_keys=True),
        tiling(problem, card, "portable_dq", *dq),
    )
    return tiling(problem, card, "portable_forward", *forward), backward, width, v_width


def _bias_backward(problem: Problem, widest: int) -> Tiling:
    """One program for each tile of the bias. A tile each of q, k, v and dout takes at most 64 KB, where that can be."""
    side = max(16, min(32 if problem.dtype == torch.float32 else 64, 2**14 // (widest * problem.dtype.itemsize)))
    sequences, heads, rows, keys = problem.axes("bias")
    lanes, tiles = sequences * heads, _cdiv(rows, side) * _cdiv(keys, side)
    return Tiling("bias_gradient", side, side, 4, 1, lanes, tiles, 1, lanes * tiles)
