"""The table of dense kernels: what each gives, which options and tiles it takes, and how it is launched.

A kernel's name serves only to name it, in `plan=` and in its measured rates. All else about it is in its record.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from headway.call.problem import FP8, HALVES, Problem
from headway.dense.launch import ampere, hopper, portable, slabs
from headway.dense.launch.operands import Operands
from headway.dense.tilings import (
    PLAIN,
    STEADY,
    Shape,
    Tiling,
    chunked_widths,
    in_two_chunks,
    over_bias,
    square,
    tiles_bias,
    widths,
)
from headway.runtime.card import Card
from headway.runtime.launch import Launch, is_known_triton
from headway.runtime.sizes import padded

# What a kernel may give. The forward's LSE goes with its output.
OUT, DQ, DKDV, DBIAS = map(frozenset, (["out"], ["dq"], ["dk", "dv"], ["dbias"]))
GRADIENTS = DQ | DKDV

# A program of the bias's gradient waits for each load, so an SM takes several. Each needs enough sequences to repay its
# share of the last sum.
_BIAS_RESIDENTS, _LEAST_SEQUENCES = 4, 4

# Each has the numbers of a `Shape`: rows, keys, warps, stages and perhaps residents.
_Shapes = list[tuple[int, ...]]


@dataclass(frozen=True, eq=False)
class Kernel:
    """One kernel. `shapes` lists its tiles for a problem, and there are none if it cannot serve those sizes.

    Attributes:
        takes: the options that it serves. None is for a kernel that applies the score function, the masks and dropout,
            which serves them all.
        anchors: the options under which its softmax may be anchored, if it has that form.
        folds: the options under which it may take the rows' statistics through its products, if it has that form.
        persistent: one program runs on each SM, and takes one work tile after another.
        by_keys: a program owns a tile of keys, and not one of rows.
        sums_dq: it adds dQ to a float32 buffer, in no fixed order.
        float32: it is a Hopper kernel for that dtype, which the others do not take.
        on_ampere: it is in Gluon, for cards with `mma.sync`.
        splits: a tile's block range may be split among programs.
        scratch: the sizes of the buffers between its launches, if it has several.
    """

    name: str
    gives: frozenset[str]
    shapes: Callable[[Problem, Card], _Shapes]
    launch: Callable[[Operands, Tiling], Launch | list[Launch]]
    takes: frozenset[str] | None
    anchors: frozenset[str] | None = None
    folds: frozenset[str] | None = None
    on_hopper: bool = False
    persistent: bool = False
    by_keys: bool = False
    sums_dq: bool = False
    float32: bool = False
    on_ampere: bool = False
    splits: bool = True
    scratch: Callable[[Problem, Tiling], dict[str, int]] | None = None

    def launches(self, call: Operands, tiling: Tiling) -> list[Launch]:
        made = self.launch(call, tiling)
        return made if isinstance(made, list) else [made]

    @property
    def rank(self) -> int:
        """Of those that offer a shape, only the highest are weighed. One of rank 2 has no rival where it does."""
        return 2 if self.on_ampere or self.scratch else int(self.on_hopper)

    @property
    def short(self) -> bool:
        """Whether a program is one warpgroup, and several share an SM."""
        return self.on_hopper and not (self.persistent or self.float32)


def plain_width(problem: Problem) -> int:
    """The width of 16-bit heads that pad to one width of up to 256. It is 0 for any others."""
    width, v_width = widths(problem, "hopper")
    return width if problem.dtype.itemsize == 2 and width == v_width <= 256 else 0


# By width, for plain calls. More groups hide more of the exponentials, and narrow tiles make less code.
_PLAIN_FORWARD: dict[int, _Shapes] = {32: [(192, 128, 12, 3)], 64: [(256, 64, 16, 4)], 256: [(128, 64, 8, 2)]}
_PLAIN_FORWARD |= {48: [(192, 128, 12, 3)], 128: [(128, 64, 8, 4), (128, 128, 8, 2)]}
_PLAIN_FORWARD |= {width: [(128, 128, 8, 3), (192, 64, 12, 4)] for width in (80, 96)}
_PLAIN_FORWARD |= {width: [(128, 64, 8, 3)] for width in (144, 160, 192)}
# Keys and residents. One slot each for K and V leaves room for more programs, which hide more than a second would.
_SHORT = {32: [(128, 4), (64, 6)], 64: [(128, 4), (64, 5)], 128: [(128, 2), (64, 4)], 256: [(64, 2)]}
# Rows, stages and residents, where there is a slot for every tile of keys.
_KEYS_STAY = {32: (512, 4, 5), 64: (256, 2, 4), 128: (256, 1, 3)}


def _forward(problem: Problem, card: Card) -> _Shapes:
    widest, fp8 = max(widths(problem, "hopper")), problem.dtype in FP8
    width, v_width = chunked_widths(problem)
    if not fp8 and problem.given <= PLAIN and (width == v_width <= 256 or (width, v_width) == (192, 128)):
        return _PLAIN_FORWARD[width]
    if widest == 512:  # two groups share 64 rows, and divide the output's columns
        return [(64, 64 if fp8 else 32, 8, 2)]
    keys, stages = (128 if widest <= 128 else 64), (4 if fp8 else 3 if widest <= 64 else 2)
    reads = problem.custom is not None and problem.custom.captured
    if (widest == 128 and problem.has("bias")) or (
        widest <= 128 and reads and not fp8
    ):  # what is read takes registers as well
        keys, stages = 64, 3
    # A tile must lie within a mask's block.
    groups = (
        (2, 3)
        if widest <= (128 if fp8 else 32) and not (problem.masked or problem.has("bias") or problem.custom)
        else (2,)
    )
    return [(64 * n, keys, 4 * n, stages) for n in groups]


def _lean_forward(problem: Problem, card: Card) -> _Shapes:
    """At the other widths the short kernel, or the one for long block ranges, is about as quick."""
    stages = 3 if chunked_widths(problem)[0] == 128 else 4
    return [(128, 64, 8, 4), (192, 64, 12, stages)] if plain_width(problem) == 128 else []


def _dkdv(problem: Problem, card: Card) -> _Shapes:
    """Heads of 512 fit no Hopper backward."""
    widest = max(widths(problem, "hopper"))
    if widest == 512 or problem.dtype in FP8:
        return []
    if widest == 256:
        width, v_width = chunked_widths(problem)
        return [(64, 128 if width + v_width <= 320 and problem.given <= PLAIN else 64, 8, 2)]
    return [(128 if widest <= 64 else 64, 128, 8, 2 if tiles_bias(problem) else 3)]


def _dq(problem: Problem, card: Card) -> _Shapes:
    width, v_width = chunked_widths(problem)
    keys = 128 if width <= 64 else 64 if width + v_width <= 320 else 32
    return [(128, keys, warps, stages) for _, _, warps, stages in _dkdv(problem, card)]


def _backward(problem: Problem, card: Card) -> _Shapes:
    widest = max(chunked_widths(problem))
    if widest > 128 or (tiles_bias(problem) and widest <= 64):  # dS would leave the bias no room
        return []
    stages = 3 if widest in (32, 80, 96) and problem.given <= PLAIN else 2
    return [(rows, keys, warps, stages) for rows, keys, warps, _ in _dkdv(problem, card)]


def _short_forward(problem: Problem, card: Card) -> _Shapes:
    width = plain_width(problem)
    shapes: _Shapes = [(64, keys, 4, 1, residents) for keys, residents in _SHORT.get(width, ())]
    rows, stages, residents = _KEYS_STAY.get(width, (0, 0, 0))
    return [*shapes, (rows, 64, 4, stages, residents)] if rows and problem.kv_size <= 64 * stages else shapes


def _short_backward(problem: Problem, rows: int, keys: int) -> _Shapes:
    """A whole axis stays on chip. A thread has room for 64 values of dQ, or of each of dK and dV."""
    width = plain_width(problem)
    fits = not problem.packed and 0 < max(rows, keys) * width <= 8192
    return [(rows, keys, 4, {32: 4, 64: 3}.get(width, 2), 2)] if fits else []


def _few_rows(problem: Problem, card: Card) -> _Shapes:
    return _short_backward(problem, max(64, padded(problem.q_size)), 64) if problem.heads == problem.kv_heads else []


def _few_keys(problem: Problem, card: Card) -> _Shapes:
    return _short_backward(problem, 64, max(64, padded(problem.kv_size)))


def _float32_shapes(gives: frozenset[str], problem: Problem, card: Card) -> _Shapes:
    """A value's three pieces take six bytes of shared memory."""
    step, stages = (32, 2) if widths(problem, "hopper")[0] == 128 else (64, 3)
    return [(step, 64, 8, stages) if gives == DKDV else (128 if gives == OUT else 64, step, 8, stages)]


def _slabs(problem: Problem, card: Card) -> _Shapes:
    """A tile of 128 rows and keys must be worth its scratch."""
    wide = max(problem.dim, problem.v_dim) > 256 and problem.dtype in HALVES
    return [(128, 128, 8, 4 if card.roomy else 3)] if wide and min(problem.q_size, problem.kv_size) >= 128 else []


def _suits_ampere(problem: Problem, card: Card) -> bool:
    """Hopper takes them for many tiny sequences with options, which would leave its own tiles three quarters empty.

    Gluon is experimental, so under a Triton that we do not know the portable kernels serve.
    """
    tiny = max(problem.q_size, problem.kv_size) <= 64 and problem.sequences * problem.heads >= 8 * card.sms
    wanted = card.by_warps or (card.arch == 90 and tiny and not problem.given <= PLAIN)
    return wanted and problem.dtype in HALVES and max(problem.dim, problem.v_dim) <= 256 and is_known_triton()


def _ampere_forward(problem: Problem, card: Card) -> _Shapes:
    """A warp with 32 rows reads half as much shared memory for each product. Two programs share an SM where they fit."""
    if not _suits_ampere(problem, card):
        return []
    width, v_width = in_two_chunks(problem.dim), in_two_chunks(problem.v_dim)
    widest, plain = max(width, v_width), problem.given <= PLAIN
    if problem.q_size <= 64:
        return [(64, 64, 4, 2 if widest <= 128 else 1, 4 if widest <= 32 else 2)]
    if widest > 128:
        return [(128, 64, 8, 1) if 2 * (192 * width + 64 * v_width) < card.shared_bytes - 2048 else (64, 64, 4, 1)]
    if not plain:  # options take registers
        return [(128, 64 if widest <= 32 else 32, 4, 1, 2)]
    if widest <= 64:
        return [(128, 128, 4, 1, 2) if widest <= 32 else (128, 64, 4, 2, 2)]
    return [(128, 64 if widest < 128 or card.roomy else 32, 4, 1, 2)]


def _ampere_backward(problem: Problem, card: Card) -> _Shapes:
    """A thread has room for 160 values of dK and dV. Two programs of four warps hide each other's barriers."""
    if not _suits_ampere(problem, card):
        return []
    columns = in_two_chunks(problem.dim) + in_two_chunks(problem.v_dim)
    if columns > 320:
        return [(64, 64, 8, 1) if card.roomy else (32, 32, 4, 1)]
    if columns > 256:
        return [(32, 64, 4, 1, 2)]
    if columns > 192 and not card.roomy:
        return [(64, 64, 8, 1)]
    if columns > 128 or problem.kv_size <= 64 or not problem.given <= PLAIN:
        return [(64, 64, 4, 1, 3 if columns <= 64 and problem.kv_size <= 64 else 2)]
    return [(64 if columns <= 64 else 32, 128, 4, 1, 2)]


def _dbias(problem: Problem, card: Card) -> _Shapes:
    """TMA stores the gradient, whose rows must then be whole pieces of 16 bytes. No user's function may follow."""
    keys = 128 if max(problem.dim, problem.v_dim) <= 64 else 64
    fits = tiles_bias(problem) and problem.axes("bias")[3] % 8 == 0 and problem.custom is None
    return [(128, keys, 8, 2)] if fits else []


def _portable_shapes(gives: frozenset[str], problem: Problem, card: Card) -> _Shapes:
    """Large tiles that do not spill. `wgmma` leaves more registers than `mma.sync` does."""
    widest, wgmma = max(widths(problem, "triton")), card.arch == 90
    if widest > 256:
        forward, dq, dkdv = (32, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)
        if problem.dtype == torch.float32:
            forward = dq
        elif card.roomy:
            forward, dq, dkdv = (64, 32, 8, 2) if wgmma else (32, 32, 8, 2), (32, 32, 8, 1), (32, 16, 8, 2)
    elif problem.dtype == torch.float32 and widest == 256:  # products run on the FMA units, from registers
        forward, dq, dkdv = (32, 16, 8, 2), (32, 16, 8, 2), (16, 32, 8, 1)
        if not card.roomy:  # leave room for a bias
            dq, dkdv = (32, 16, 8, 1), (16, 16, 8, 1)
    elif problem.dtype == torch.float32 and wgmma:
        forward, dq, dkdv = (128, 64, 8, 1), (64, 32, 4, 1), (64, 32, 8, 1)
        if widest <= 64:
            forward, dq, dkdv = (128, 128 if problem.given <= PLAIN else 64, 8, 1), (128, 64, 8, 2), (64, 128, 8, 1)
    elif problem.dtype == torch.float32:
        forward, dq = ((64, 32, 4, 2), (64, 32, 4, 1)) if widest <= 64 else ((32, 32, 4, 1), (32, 32, 4, 1))
        dkdv = (32, 32, 4, 1)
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
    if card.by_warps and plain_width(problem) in (64, 128) and problem.given <= PLAIN:  # each row stays in one warp
        dq, dkdv = (128, 32, 4, 3), (32, 128, 4, 3) if widest == 64 else (64 if card.roomy else 32, 128, 8, 2)
    return [{OUT: forward, DKDV: dkdv, DQ: dq, DBIAS: square(problem)}[gives]]


def _tangent_shapes(problem: Problem, card: Card) -> _Shapes:
    """Beside the forward's, it holds a second tile of each input, and a second sum for each output."""
    widest, wgmma = max(widths(problem, "triton")), card.arch == 90
    if problem.dtype == torch.float32:
        if widest > 256 and card.arch and card.shared_bytes < 200 * 1024:
            return []
        return [(32, 16, 8, 2) if widest <= 64 else (16, 16, 8, 1)]
    if widest <= 64:
        return [(64, 64 if wgmma else 32, 4, 2)]
    if widest <= 128:
        return [(128, 32 if wgmma else 16, 8, 2)]
    return [(32, 16, 8, 1) if widest <= 256 else (16, 16, 8, 1)]


def _portable(name: str, gives: frozenset[str], launch: Callable[[Operands, Tiling], Launch]) -> Kernel:
    return Kernel(name, gives, partial(_portable_shapes, gives), launch, takes=None, by_keys=gives == DKDV)


def _float32(name: str, gives: frozenset[str], job: str) -> Kernel:
    shapes, launch = partial(_float32_shapes, gives), partial(hopper.float32, job=job)
    return Kernel(name, gives, shapes, launch, takes=None, on_hopper=True, by_keys=gives == DKDV, float32=True)


_persistent = partial(Kernel, takes=None, on_hopper=True, persistent=True)
_ampere = partial(Kernel, takes=None, on_ampere=True)
_short = partial(Kernel, takes=PLAIN, on_hopper=True)
_lean = partial(_persistent, takes=PLAIN, splits=False)  # it is for block ranges too short to split
_with_dq = partial(hopper.dkdv, with_dq=True)

# Where two tie, the planner takes the first.
_TABLE = (
    _persistent("hopper_forward", OUT, _forward, hopper.forward, anchors=STEADY),
    _lean("hopper_lean_forward", OUT, _lean_forward, partial(hopper.forward, lean=True), anchors=STEADY),
    _persistent("hopper_backward", GRADIENTS, _backward, _with_dq, folds=PLAIN, by_keys=True, sums_dq=True),
    _persistent("hopper_dkdv", DKDV, _dkdv, hopper.dkdv, folds=PLAIN, by_keys=True),
    _persistent("hopper_dq", DQ, _dq, hopper.dq),
    _persistent("hopper_dbias", DBIAS, _dbias, hopper.dbias),
    _short("hopper_short_forward", OUT, _short_forward, hopper.short_forward, anchors=STEADY),
    _short("hopper_short_q_backward", GRADIENTS, _few_rows, hopper.short_backward, folds=PLAIN),
    _short("hopper_short_kv_backward", GRADIENTS, _few_keys, hopper.short_backward, folds=PLAIN, by_keys=True),
    _float32("hopper_float32_forward", OUT, "out"),
    _float32("hopper_float32_dkdv", DKDV, "dkdv"),
    _float32("hopper_float32_dq", DQ, "dq"),
    _ampere("ampere_forward", OUT, _ampere_forward, ampere.forward, anchors=PLAIN),
    _ampere("ampere_backward", GRADIENTS, _ampere_backward, ampere.backward, by_keys=True, sums_dq=True),
    Kernel("slab_backward", GRADIENTS, _slabs, slabs.backward, takes=None, splits=False, scratch=slabs.scratch),
    _portable("portable_forward", OUT, portable.forward),
    _portable("portable_dkdv", DKDV, portable.dkdv),
    _portable("portable_dq", DQ, portable.dq),
    PORTABLE_DBIAS := _portable("bias_gradient", DBIAS, portable.dbias),
)
# It alone serves a forward with tangents, and so is never weighed against the others.
TANGENTS = Kernel("portable_tangents", OUT | {"tout"}, _tangent_shapes, portable.tangents, takes=None, splits=False)
KERNELS = {kernel.name: kernel for kernel in (*_TABLE, TANGENTS)}


def shapes_for(problem: Problem, card: Card, backend: str) -> list[Shape]:
    """Of every kernel that may serve."""
    given, deterministic = problem.given, problem.deterministic
    kernels = [x for x in _TABLE if (backend == "hopper" or not x.on_hopper) and not (deterministic and x.sums_dq)]
    kernels = [x for x in kernels if not x.on_hopper or x.float32 == (problem.dtype == torch.float32)]
    kernels = [x for x in kernels if x.takes is None or given <= x.takes]
    return [Shape(kernel.name, *numbers) for kernel in kernels for numbers in kernel.shapes(problem, card)]


def portable_bias_tiling(problem: Problem, sms: int) -> Tiling:
    """Where the sequences share a bias of too few tiles to fill the card, each tile's sum over them is split."""
    whole = over_bias(problem, Shape(PORTABLE_DBIAS.name, *square(problem)))
    splits = min(problem.sequences // _LEAST_SEQUENCES, _BIAS_RESIDENTS * sms // max(1, whole.programs))
    if problem.axes("bias")[0] > 1 or splits < 2 or whole.programs > sms:
        return whole
    return whole._replace(splits=splits, programs=whole.programs * splits)


def kernel_in(name: str) -> Kernel:
    """The kernel of a tiling's name, such as "hopper_dq:128x64/1"."""
    return KERNELS[name.partition(":")[0]]
