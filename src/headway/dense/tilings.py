"""The tiles that each kernel may take for a problem, and the grids that follow from them."""

from typing import NamedTuple

import torch

from headway.dense.problem import Problem
from headway.device.card import Card
from headway.device.sizes import cdiv, width_of


class Tiling(NamedTuple):
    """How one kernel divides its work.

    Each of `lanes` heads has `tiles` tiles of rows, or `by_keys` of keys. The last `tail` heads run together. A tile
    makes `splits` work items, which `programs` programs share. Items are `contested` if programs take them as they come
    free, and not in turn.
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
    splits: int = 1

    @property
    def on_hopper(self) -> bool:
        return self.kernel.startswith("hopper")

    @property
    def items(self) -> int:
        return self.lanes * self.tiles * self.splits

    @property
    def name(self) -> str:
        return f"{self.kernel}:{self.rows}x{self.keys}/{self.splits}"

    def __str__(self) -> str:
        parts = f" in {self.splits} parts each" * (self.splits > 1)
        return (
            f"{self.kernel}: {self.rows} rows x {self.keys} keys, {self.warps} warps, {self.stages} stages, "
            f"{self.lanes * self.tiles} tiles{parts} on {self.programs} programs{', anchored softmax' * self.anchored}"
        )


class Shape(NamedTuple):
    """A kernel as it is compiled."""

    kernel: str
    rows: int
    keys: int
    warps: int
    stages: int

    @property
    def by_keys(self) -> bool:
        return self.kernel in ("hopper_backward", "portable_dkdv")


def widths(problem: Problem, backend: str) -> tuple[int, int]:
    """The columns in which kernels hold a head of q, and one of v."""
    width, v_width = width_of(problem.dim), width_of(problem.v_dim)
    least = min(max(width, v_width, 32), 128) if backend == "hopper" else 16
    return max(width, least), max(v_width, least)


def tiling(problem: Problem, card: Card, shape: Shape, splits: int = 1) -> Tiling:
    by_keys, options = shape.by_keys, problem.options
    size, block = (problem.kv_size, shape.keys) if by_keys else (problem.q_size, shape.rows)
    # Packed tiles are numbered as `kernels.tiles` finds them: a spare for each sequence and for the rows around them.
    tiles = size // block + problem.sequences + 2 if problem.packed else cdiv(size, block)
    lanes = problem.entries * (problem.kv_heads if by_keys else problem.heads)
    # Under a causal mask tiles differ in length. The tail has enough of them to outlast the longest, but its lanes
    # must share L2, of which the backward needs more.
    tail = max(1, min(lanes, cdiv((2 if by_keys else 3) * card.sms, max(1, tiles))))
    if options.right is None or problem.packed:
        tail = 1
    items = lanes * tiles * splits
    if shape.kernel != "hopper_forward":
        return Tiling(*shape, lanes, tiles, tail, items, by_keys=by_keys, splits=splits)
    uneven = problem.ragged or options.left is not None or options.right is not None
    # An anchor needs a first full tile whose scores are like the rest, and all of whose weights reach the output.
    steady = not (problem.has("bias", "alibi_slopes", "mask", "mask_bits") or options.dropout)
    anchored = problem.dtype == torch.bfloat16 and steady and not problem.deterministic
    return Tiling(
        *shape, lanes, tiles, tail, min(items, card.sms), uneven and items > card.sms, anchored, splits=splits
    )


def hopper_forwards(problem: Problem) -> list[Shape]:
    widest = max(widths(problem, "hopper"))
    keys, stages = (128 if widest <= 128 else 64), (3 if widest <= 64 else 2)
    if widest == 128 and problem.has("bias"):  # a tile of the bias takes registers as well
        keys, stages = 64, 4
    # Three groups hide more of the exponentials. A tile must lie within a mask's block.
    groups = (2, 3) if widest == 32 and not problem.masked else (2,)
    return [Shape("hopper_forward", 64 * n, keys, 4 * n, stages) for n in groups]


def hopper_backward(problem: Problem) -> Shape:
    widest = max(widths(problem, "hopper"))
    return Shape("hopper_backward", 128 if widest <= 64 else 64, 128 if widest <= 128 else 64, 8, 2)


def portable(problem: Problem, card: Card) -> tuple[Shape, Shape, Shape]:
    """The forward, dK/dV and dQ: large tiles that do not spill. `wgmma` leaves more registers than `mma.sync` does."""
    widest, wgmma = max(widths(problem, "triton")), card.arch == 90
    if widest > 256:
        forward, dq, dkdv = (32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)
        if problem.dtype == torch.float32:
            forward = dq
        elif card.roomy:
            forward, dq, dkdv = (64, 32, 8, 2) if wgmma else (32, 32, 8, 2), (32, 32, 8, 1), (32, 16, 8, 2)
    elif problem.dtype == torch.float32:  # products run on the FMA units, from registers
        forward = dq = (32, 32, 4, 2) if widest <= 32 else (32, 32 if widest <= 128 else 16, 8, 2)
        dkdv = (32, 32, 8, 2) if widest <= 64 else (16, 32, 8, 2 if widest <= 128 else 1)
        if widest == 256 and not card.roomy:  # leave room for a bias
            dq, dkdv = (32, 16, 8, 1), (16, 16, 8, 1)
    elif widest <= 64:
        forward, dq, dkdv = (64, 64, 4, 3), (64, 64, 4, 3), (32, 32, 4, 3)
        if wgmma:
            forward, dkdv = (64, 128, 4, 2), (32, 64, 4, 2)
    elif widest <= 128:
        forward, dq, dkdv = (64, 64 if wgmma else 32, 4, 3), (64, 32, 4, 3), (32, 128 if wgmma else 64, 8, 2)
    else:
        forward, dq, dkdv = (64, 32, 8, 2), (32, 32, 4, 2), (32, 32, 8, 2)
    return Shape("portable_forward", *forward), Shape("portable_dkdv", *dkdv), Shape("portable_dq", *dq)


def bias_backward(problem: Problem, widest: int) -> Tiling:
    """One program for each tile of the bias. A tile each of q, k, v and dout takes at most 64 KB, where that can be."""
    side = max(16, min(32 if problem.dtype == torch.float32 else 64, 2**14 // (widest * problem.dtype.itemsize)))
    sequences, heads, rows, keys = problem.axes("bias")
    lanes, tiles = sequences * heads, cdiv(rows, side) * cdiv(keys, side)
    return Tiling("bias_gradient", side, side, 4, 1, lanes, tiles, 1, lanes * tiles)
