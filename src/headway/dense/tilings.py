"""What a plan is made of: the shapes of tiles, and the grids that follow from them."""

from typing import NamedTuple

import torch

from headway.blocks.score_mod import steady_mods
from headway.call.arguments import INDICES
from headway.call.problem import FP8, Problem
from headway.runtime.sizes import cdiv, width_of

# What a kernel may give. The forward's LSE goes with its output.
OUT, DQ, DKDV, DBIAS = map(frozenset, (["out"], ["dq"], ["dk", "dv"], ["dbias"]))
GRADIENTS = DQ | DKDV
# What follows the tile in the name of a forward whose heads are stacked.
STACKED = ":stacked"

# These are allow-lists, so an option that is new to the library stays off every shortcut until it is entered here.
# The plain options leave each score that is seen a scaled product, and hide keys by their position alone.
PLAIN = frozenset({*INDICES, "causal", "window", "scale", "sinks", "out_dtype", "dropout_seed"})
# An anchor needs first scores that are like the rest. Of masks, the planner admits only those of ranges.
STEADY = PLAIN | steady_mods() | {"mask", "dropout"}


class Tiling(NamedTuple):
    """How one kernel divides its work.

    Each of `batch_heads` heads has `tiles` tiles of rows, or `by_keys` of keys. The last `tail` heads run together. A
    tile makes `splits` work tiles, which `programs` programs share: in turn, or under a `dynamic_schedule` as they come
    free. A kernel with `bias_tiles` has room for the bias in shared memory. The splits of a tile of keys first divide
    its query heads, in `teams`. Those of a tile of rows may come in `rounds` that halve in size. A `folded` backward
    may take the rows' statistics through its products. A Gluon kernel holds a head of q in `width` columns, and one of
    v in `v_width`. The backward's `pairs` of tiles are in each of its first `paired_heads`: see
    `hopper.backward.order`. A `stacked` forward serves each KV head's query heads as its rows.

    With a `remainder`, only so many of each head's first tiles are split, and the work is done in two `parts`. Then
    `programs` and the schedule are those of the whole tiles.
    """

    kernel: str
    rows: int
    keys: int
    warps: int
    stages: int
    residents: int
    batch_heads: int
    tiles: int
    tail: int
    programs: int
    dynamic_schedule: bool = False
    anchored: bool = False
    by_keys: bool = False
    splits: int = 1
    bias_tiles: bool = False
    teams: int = 1
    rounds: int = 1
    folded: bool = False
    on_hopper: bool = False
    persistent: bool = False
    width: int = 0
    v_width: int = 0
    pairs: int = 0
    paired_heads: int = 0
    stacked: bool = False
    remainder: int = 0
    first: int = 0

    @property
    def block(self) -> int:
        """The rows or keys that a program owns."""
        return self.keys if self.by_keys else self.rows

    @property
    def work_tiles(self) -> int:
        return self.batch_heads * (self.tiles + (self.remainder or self.tiles) * (self.splits - 1))

    @property
    def share_split(self) -> float:
        """Of the tiles, if any is split."""
        return self.remainder / self.tiles if self.remainder else 1

    @property
    def parts(self) -> tuple["Tiling", ...]:
        """One for each launch. Each split of a remainder has a program, which starts on the first SM to come free."""
        if not self.remainder:
            return (self,)
        whole = self._replace(first=self.remainder, tiles=self.tiles - self.remainder, remainder=0)
        split = self._replace(tiles=self.remainder, dynamic_schedule=False)
        return whole._replace(splits=1, teams=1, rounds=1), split._replace(programs=split.work_tiles)

    @property
    def name(self) -> str:
        splits = f"{self.splits // self.rounds}x{self.rounds}" if self.rounds > 1 else self.splits
        remainder = f"@{self.remainder}" * (self.remainder > 0)
        return f"{self.kernel}:{self.rows}x{self.keys}{STACKED * self.stacked}/{splits}{remainder}"

    def __str__(self) -> str:
        splits = f" in {self.splits} parts each" * (self.splits > 1) + f", in {self.rounds} rounds," * (self.rounds > 1)
        if self.remainder:
            splits = f", {self.batch_heads * self.remainder} of them{splits.removesuffix(',')},"
        return (
            f"{self.kernel}: {self.rows} rows x {self.keys} keys, {self.warps} warps, {self.stages} stages, "
            f"{self.batch_heads * self.tiles} tiles{splits} on {self.programs} programs"
            f"{', anchored softmax' * self.anchored}{', stacked heads' * self.stacked}"
        )


class Shape(NamedTuple):
    """A kernel as it is compiled. So many `residents` share an SM, where the kernel is built for that."""

    kernel: str
    rows: int
    keys: int
    warps: int
    stages: int
    residents: int = 1


class Plan(NamedTuple):
    """The back end that serves a call, its kernels, and why each other back end does not.

    A head of q pads to a power of two in `width` columns, and one of v in `v_width`. With `overlap`, each begins while
    the one before ends. In a plan from `explain`, `candidates` name the tilings worth trying, each of which `plan=`
    takes. A `stacked` plan serves one query's grouped heads as the rows of their KV head, in every kernel.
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
    stacked: bool = False

    @property
    def name(self) -> str:
        """What to pass as `plan=` for these kernels, tiles and splits, whatever the lengths."""
        return "+".join(tiling.name for tiling in (self.forward, *self.backward) if tiling)

    def __str__(self) -> str:
        lines = [f"backend: {self.backend}"]
        lines += ["rows: the query heads of each KV head"] * self.stacked
        lines += [f"forward: {self.forward}"] if self.forward else []
        lines += [f"backward: {tiling}" for tiling in self.backward]
        lines += [f"backward, if the bias needs it: {self.bias_backward}"] if self.bias_backward else []
        return "\n".join(lines + [f"not {backend}: {reason}" for backend, reason in self.passed_over])


def widths(problem: Problem, backend: str) -> tuple[int, int]:
    """The columns in which kernels hold a head of q, and one of v."""
    width, v_width = width_of(problem.dim), width_of(problem.v_dim)
    least = min(max(width, v_width, 32), 128) if backend == "hopper" else 16
    return max(width, least), max(v_width, least)


def in_two_chunks(dim: int) -> int:
    """The columns that hold a head as two powers of two, or as one where that is no more."""
    half = width_of(dim) // 2
    return half + width_of(dim - half) if half >= 32 else 2 * half


def chunked_widths(problem: Problem) -> tuple[int, int]:
    """The columns of a Hopper kernel that may hold each head as two powers of two: see `blocks.chunks`."""
    width, v_width = widths(problem, "hopper")
    if problem.dtype in FP8 or max(width, v_width) > 256:
        return width, v_width
    if width == v_width:
        return (in_two_chunks(max(problem.dim, problem.v_dim, 32)),) * 2
    return 192 if 128 < problem.dim <= 192 else width, v_width


def forward_widths(problem: Problem) -> tuple[int, int]:
    """The same for a forward. Up to 64 columns the exponentials bound it, and a second chunk only adds instructions."""
    return chunked_widths(problem) if max(problem.dim, problem.v_dim) > 64 else widths(problem, "hopper")


def tiles_bias(problem: Problem) -> bool:
    """Whether the Hopper kernels make room for the bias: one in q's dtype, with rows and keys, beside narrow heads."""
    bias = problem.extra("bias")
    narrow = max(problem.dim, problem.v_dim) <= 128
    return bias is not None and bias[1] == problem.dtype and narrow and min(problem.axes("bias")[2:]) > 1


def _one_each(shape: Shape, batch_heads: int, tiles: int) -> Tiling:
    return Tiling(*shape, batch_heads, tiles, 1, batch_heads * tiles)


def over_heads(problem: Problem, shape: Shape, by_keys: bool) -> Tiling:
    """One program for each tile of rows, or of keys.

    Packed tiles are numbered as `blocks.tiles` finds them: a spare for each sequence and the rows around them.
    """
    heads, size = (problem.kv_heads, problem.kv_size) if by_keys else (problem.heads, problem.q_size)
    block = shape.keys if by_keys else shape.rows
    tiles = size // block + problem.sequences + 2 if problem.packed else cdiv(size, block)
    return _one_each(shape, problem.entries * heads, tiles)


def over_bias(problem: Problem, shape: Shape) -> Tiling:
    """One program for each tile of the bias."""
    sequences, heads, rows, keys = problem.axes("bias")
    return _one_each(shape, sequences * heads, cdiv(rows, shape.rows) * cdiv(keys, shape.keys))


def square(problem: Problem) -> tuple[int, int, int, int]:
    """The numbers of a `Shape` in which a tile each of q, k, v and dout takes at most 64 KB, where that can be."""
    row_bytes = max(widths(problem, "triton")) * problem.dtype.itemsize
    side = max(16, min(32 if problem.dtype == torch.float32 else 64, 2**14 // row_bytes))
    return side, side, 4, 1
