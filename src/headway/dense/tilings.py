"""The tiles that each kernel may take for a problem, and the grids that follow from them."""

import math
from typing import NamedTuple

import torch

from headway.dense.problem import FP8, Problem
from headway.device.card import Card
from headway.device.sizes import cdiv, padded, width_of

# SMs differ a little in speed. Beyond so many equal items to each, that costs more than a counter of items does.
_MANY_WAVES = 8


class Tiling(NamedTuple):
    """How one kernel divides its work.

    Each of `lanes` heads has `tiles` tiles of rows, or `by_keys` of keys. The last `tail` heads run together. A tile
    makes `splits` work items, which `programs` programs share. Items are `contested` if programs take them as they come
    free, and not in turn. A kernel with `bias_tiles` has room for the bias in shared memory. Parts of a tile of keys
    first divide its query heads, in `teams`. Parts of a tile of rows may come in `rounds` that halve in size.
    """

    kernel: str
    rows: int
    keys: int
    warps: int
    stages: int
    residents: int
    lanes: int
    tiles: int
    tail: int
    programs: int
    contested: bool = False
    anchored: bool = False
    by_keys: bool = False
    splits: int = 1
    bias_tiles: bool = False
    teams: int = 1
    rounds: int = 1

    @property
    def on_hopper(self) -> bool:
        return self.kernel.startswith("hopper")

    @property
    def short(self) -> bool:
        return self.kernel.startswith("hopper_short")

    @property
    def lean(self) -> bool:
        return self.kernel == "hopper_lean_forward"

    @property
    def items(self) -> int:
        return self.lanes * self.tiles * self.splits

    @property
    def name(self) -> str:
        parts = f"{self.splits // self.rounds}x{self.rounds}" if self.rounds > 1 else self.splits
        return f"{self.kernel}:{self.rows}x{self.keys}/{parts}"

    def __str__(self) -> str:
        parts = f" in {self.splits} parts each" * (self.splits > 1) + f", in {self.rounds} rounds," * (self.rounds > 1)
        return (
            f"{self.kernel}: {self.rows} rows x {self.keys} keys, {self.warps} warps, {self.stages} stages, "
            f"{self.lanes * self.tiles} tiles{parts} on {self.programs} programs{', anchored softmax' * self.anchored}"
        )


class Shape(NamedTuple):
    """A kernel as it is compiled. So many `residents` share an SM, where the kernel is built for that."""

    kernel: str
    rows: int
    keys: int
    warps: int
    stages: int
    residents: int = 1

    @property
    def persistent(self) -> bool:
        return self.kernel.startswith("hopper") and not self.kernel.startswith("hopper_short")

    @property
    def by_keys(self) -> bool:
        return self.kernel in ("hopper_backward", "hopper_short_kv_backward", "hopper_dkdv", "portable_dkdv")


def widths(problem: Problem, backend: str) -> tuple[int, int]:
    """The columns in which kernels hold a head of q, and one of v."""
    width, v_width = width_of(problem.dim), width_of(problem.v_dim)
    least = min(max(width, v_width, 32), 128) if backend == "hopper" else 16
    return max(width, least), max(v_width, least)


def tiles_bias(problem: Problem) -> bool:
    """Whether the Hopper kernels make room for the bias: one in q's dtype, with rows and keys, beside narrow heads."""
    bias = problem.extra("bias")
    narrow = max(problem.dim, problem.v_dim) <= 128
    return bias is not None and bias[1] == problem.dtype and narrow and min(problem.axes("bias")[2:]) > 1


def _tiles(problem: Problem, size: int, block: int) -> int:
    """Packed tiles are numbered as `kernels.tiles` finds them: a spare for each sequence and the rows around them."""
    return size // block + problem.sequences + 2 if problem.packed else cdiv(size, block)


def key_tiles(problem: Problem, kernel: str, keys: int) -> Tiling:
    """One program for each tile of keys."""
    lanes, tiles = problem.entries * problem.kv_heads, _tiles(problem, problem.kv_size, keys)
    return Tiling(kernel, 0, keys, 4, 1, 1, lanes, tiles, 1, lanes * tiles)


def _anchors(problem: Problem) -> bool:
    """An anchor needs first scores that are like the rest, and all of whose weights reach the output."""
    steady = not (problem.has("bias", "alibi_slopes", "mask", "mask_bits") or problem.options.dropout)
    return steady and problem.dtype == torch.bfloat16 and not problem.deterministic


def tiling(problem: Problem, card: Card, shape: Shape, splits: int = 1, rounds: int = 1) -> Tiling:
    by_keys, options = shape.by_keys, problem.options
    tiles = _tiles(problem, *((problem.kv_size, shape.keys) if by_keys else (problem.q_size, shape.rows)))
    lanes = problem.entries * (problem.kv_heads if by_keys else problem.heads)
    # Under a causal mask tiles differ in length. The tail has enough of them to outlast the longest, but its lanes
    # must share L2, of which the backward needs more.
    tail = max(1, min(lanes, cdiv((2 if by_keys else 3) * card.sms, max(1, tiles))))
    if options.right is None or problem.packed:
        tail = 1
    items = lanes * tiles * splits
    teams = math.gcd(splits, problem.heads // problem.kv_heads) if by_keys else 1
    forward = shape.kernel.endswith("forward")
    anchored = forward and shape.kernel.startswith("hopper") and _anchors(problem)
    each = Tiling(*shape, lanes, tiles, tail, items, False, anchored, by_keys, splits, False, teams, rounds)
    if not shape.persistent:
        return each
    uneven = problem.ragged or rounds > 1 or options.left is not None or options.right is not None
    # The backward's counters cost nothing.
    contested = items > card.sms * (1 if uneven or not forward else _MANY_WAVES)
    return each._replace(programs=min(items, card.sms), contested=contested, bias_tiles=tiles_bias(problem))


def is_plain(problem: Problem) -> bool:
    """Whether scores are 16-bit products, of heads that pad to one width, under no mask but that of positions."""
    (width, v_width), options = widths(problem, "hopper"), problem.options
    modified = problem.masked or problem.has("bias", "alibi_slopes") or options.softcap or options.dropout
    return not modified and problem.dtype.itemsize == 2 and width == v_width <= 256


# By width, for plain calls. More groups hide more of the exponentials, and narrow tiles make less code.
_PERSISTENT = {32: [(192, 128, 12, 3)], 64: [(256, 64, 16, 4)]}
_PERSISTENT |= {128: [(128, 64, 8, 4), (128, 128, 8, 2)], 256: [(128, 64, 8, 2)]}
# At the other widths the short kernel, or the one for long walks, is about as quick.
_LEAN = {128: [(128, 64, 8, 4), (192, 64, 12, 3)]}
# Keys and residents. One slot each for K and V leaves room for more programs, which hide more than a second would.
_SHORT = {32: [(128, 4), (64, 6)], 64: [(128, 4), (64, 5)], 128: [(128, 2), (64, 4)], 256: [(64, 2)]}
# Rows, stages and residents, where there is a slot for every tile of keys.
_KEYS_STAY = {32: (512, 4, 5), 64: (256, 2, 4), 128: (256, 1, 3)}


def hopper_forwards(problem: Problem) -> list[Shape]:
    """The persistent kernel's."""
    widest, fp8 = max(widths(problem, "hopper")), problem.dtype in FP8
    if is_plain(problem):
        lean = [Shape("hopper_lean_forward", *x) for x in _LEAN.get(widest, ())]
        return [Shape("hopper_forward", *x) for x in _PERSISTENT[widest]] + lean
    if widest == 512:  # two groups share 64 rows, and divide the output's columns
        return [Shape("hopper_forward", 64, 64 if fp8 else 32, 8, 2)]
    keys, stages = (128 if widest <= 128 else 64), (4 if fp8 else 3 if widest <= 64 else 2)
    if widest == 128 and problem.has("bias"):  # a tile of the bias takes registers as well
        keys, stages = 64, 3
    # A tile must lie within a mask's block.
    groups = (2, 3) if widest <= (128 if fp8 else 32) and not (problem.masked or problem.has("bias")) else (2,)
    return [Shape("hopper_forward", 64 * n, keys, 4 * n, stages) for n in groups]


def hopper_backwards(problem: Problem) -> list[Shape]:
    """One kernel for all three gradients, which sums dQ in no fixed order, and a pair. Heads of 512 fit none."""
    widest = max(widths(problem, "hopper"))
    if widest == 512 or problem.dtype in FP8:
        return []
    rows, keys = 128 if widest <= 64 else 64, 128 if widest <= 128 else 64
    stages = 3 if widest <= 128 and not tiles_bias(problem) else 2
    pair = [Shape("hopper_dkdv", rows, keys, 8, stages), Shape("hopper_dq", 128, min(128, 8192 // widest), 8, stages)]
    if problem.deterministic or (tiles_bias(problem) and widest <= 64):  # where dS would leave the bias no room
        return pair
    return [Shape("hopper_backward", rows, keys, 8, 3 if widest == 32 and is_plain(problem) else 2), *pair]


def hopper_shorts(problem: Problem) -> list[Shape]:
    """The kernels of one warpgroup. Some keep a whole axis on chip, which must then fit."""
    if not is_plain(problem):
        return []
    width = widths(problem, "hopper")[0]
    shapes = [Shape("hopper_short_forward", 64, keys, 4, 1, residents) for keys, residents in _SHORT[width]]
    rows, stages, residents = _KEYS_STAY.get(width, (0, 0, 0))
    if rows and problem.kv_size <= 64 * stages:
        shapes.append(Shape("hopper_short_forward", rows, 64, 4, stages, residents))
    if problem.packed:
        return shapes
    # A thread has room for 64 values of dQ, or of each of dK and dV.
    rows, keys = (max(64, padded(size)) for size in (problem.q_size, problem.kv_size))
    stages = {32: 4, 64: 3}.get(width, 2)
    if rows * width <= 8192 and problem.heads == problem.kv_heads:
        shapes.append(Shape("hopper_short_q_backward", rows, 64, 4, stages, 2))
    if keys * width <= 8192:
        shapes.append(Shape("hopper_short_kv_backward", 64, keys, 4, stages, 2))
    return shapes


def portable(problem: Problem, card: Card) -> list[Shape]:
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
            forward, dkdv = (forward, (32, 128, 4, 3)) if widest <= 32 else ((128, 64, 8, 3), (64, 64, 4, 3))
    elif widest <= 128:
        forward, dq, dkdv = (64, 32, 4, 3), (64, 32, 4, 3), (32, 64, 8, 2)
        if wgmma:
            forward, dq, dkdv = (64, 64, 4, 3), (128, 64, 8, 3), (64, 128, 8, 2)
    else:
        forward, dq, dkdv = (64, 32, 8, 2), (32, 32, 4, 2), (32, 32, 8, 2)
    return [Shape("portable_forward", *forward), Shape("portable_dkdv", *dkdv), Shape("portable_dq", *dq)]


def hopper_dbias(problem: Problem, card: Card) -> Tiling | None:
    """TMA stores the gradient, whose rows must then be whole pieces of 16 bytes."""
    sequences, heads, rows, keys = problem.axes("bias")
    if not tiles_bias(problem) or keys % 8:
        return None
    step = 128 if max(problem.dim, problem.v_dim) <= 64 else 64
    lanes, tiles = sequences * heads, cdiv(rows, 128) * cdiv(keys, step)
    return Tiling("hopper_dbias", 128, step, 8, 2, 1, lanes, tiles, 1, min(lanes * tiles, card.sms), bias_tiles=True)


def _square_side(problem: Problem, widest: int) -> int:
    """A tile each of q, k, v and dout takes at most 64 KB, where that can be."""
    return max(16, min(32 if problem.dtype == torch.float32 else 64, 2**14 // (widest * problem.dtype.itemsize)))


def level_rows(problem: Problem, widest: int) -> Tiling:
    side = _square_side(problem, widest)
    lanes, tiles = problem.entries * problem.heads, _tiles(problem, problem.q_size, side)
    return Tiling("level_rows", side, side, 4, 1, 1, lanes, tiles, 1, lanes * tiles)


def portable_dbias(problem: Problem, widest: int) -> Tiling:
    """One program for each tile of the bias."""
    side, (sequences, heads, rows, keys) = _square_side(problem, widest), problem.axes("bias")
    lanes, tiles = sequences * heads, cdiv(rows, side) * cdiv(keys, side)
    return Tiling("bias_gradient", side, side, 4, 1, 1, lanes, tiles, 1, lanes * tiles)
