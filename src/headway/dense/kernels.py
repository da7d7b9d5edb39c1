"""The table of dense kernels: what each gives, which options and tiles it takes, and how it is launched.

A kernel's name serves only to name it, in `plan=` and in its measured rates. All else about it is in its record.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from headway.call.problem import MAX_LENGTH, Problem
from headway.dense import shapes
from headway.dense.launch import ampere, hopper, portable, slabs
from headway.dense.launch.operands import Operands
from headway.dense.shapes import Shapes
from headway.dense.tilings import (
    DBIAS,
    DKDV,
    DQ,
    GRADIENTS,
    OUT,
    PLAIN,
    STEADY,
    Shape,
    Tiling,
    over_bias,
    square,
)
from headway.runtime.card import Card
from headway.runtime.launch import Launch

# A program of the bias's gradient waits for each load, so an SM takes several. Each needs enough sequences to repay its
# share of the last sum.
_BIAS_RESIDENTS, _LEAST_SEQUENCES = 4, 4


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
        keeps_maxima: in bf16 it can find each row's largest score beside an anchor.
        on_ampere: it is in Gluon, for cards with `mma.sync`.
        splits: a tile's block range may be split among programs.
        scratch: the sizes of the buffers between its launches, if it has several.
    """

    name: str
    gives: frozenset[str]
    shapes: Callable[[Problem, Card], Shapes]
    launch: Callable[[Operands, Tiling], Launch | list[Launch]]
    takes: frozenset[str] | None
    anchors: frozenset[str] | None = None
    folds: frozenset[str] | None = None
    on_hopper: bool = False
    persistent: bool = False
    by_keys: bool = False
    sums_dq: bool = False
    float32: bool = False
    keeps_maxima: bool = False
    on_ampere: bool = False
    splits: bool = True
    scratch: Callable[[Problem, Tiling], dict[str, int]] | None = None

    def launches(self, call: Operands, tiling: Tiling) -> list[Launch]:
        made = (self.launch(call, part) for part in tiling.parts)
        return [launch for each in made for launch in (each if isinstance(each, list) else [each])]

    @property
    def rank(self) -> int:
        """Of those that offer a shape, only the highest are weighed. One of rank 2 serves with its first shape."""
        return 2 if self.on_ampere or self.in_slabs else int(self.on_hopper)

    @property
    def in_slabs(self) -> bool:
        """Whether it is several launches, which pass P and dS through memory."""
        return self.scratch is not None

    @property
    def short(self) -> bool:
        """Whether a program is one warpgroup, and several share an SM."""
        return self.on_hopper and not (self.persistent or self.float32)


def _portable(name: str, gives: frozenset[str], launch: Callable[[Operands, Tiling], Launch]) -> Kernel:
    return Kernel(name, gives, partial(shapes.portable, gives), launch, takes=None, by_keys=gives == DKDV)


def _float32(name: str, gives: frozenset[str], job: str) -> Kernel:
    tiles, launch = partial(shapes.float32, gives), partial(hopper.float32, job=job)
    return Kernel(name, gives, tiles, launch, takes=None, on_hopper=True, by_keys=gives == DKDV, float32=True)


_persistent = partial(Kernel, takes=None, on_hopper=True, persistent=True)
_ampere = partial(Kernel, takes=None, on_ampere=True)
_short = partial(Kernel, takes=PLAIN, on_hopper=True)
_lean = partial(_persistent, takes=PLAIN, splits=False)  # it is for block ranges too short to split
_with_dq = partial(hopper.dkdv, with_dq=True)

# Where two tie, the planner takes the first.
_TABLE = (
    _persistent("hopper_forward", OUT, shapes.forward, hopper.forward, anchors=STEADY, keeps_maxima=True),
    _lean("hopper_lean_forward", OUT, shapes.lean_forward, partial(hopper.forward, lean=True), anchors=STEADY),
    _persistent("hopper_backward", GRADIENTS, shapes.backward, _with_dq, folds=PLAIN, by_keys=True, sums_dq=True),
    _persistent("hopper_dkdv", DKDV, shapes.dkdv, hopper.dkdv, folds=PLAIN, by_keys=True),
    _persistent("hopper_dq", DQ, shapes.dq, hopper.dq),
    _persistent("hopper_dbias", DBIAS, shapes.dbias, hopper.dbias),
    _short(
        "hopper_short_forward", OUT, shapes.short_forward, hopper.short_forward, takes=PLAIN | {"mask"}, anchors=STEADY
    ),
    _short("hopper_short_q_backward", GRADIENTS, shapes.few_rows, hopper.short_backward, folds=PLAIN),
    _short("hopper_short_kv_backward", GRADIENTS, shapes.few_keys, hopper.short_backward, folds=PLAIN, by_keys=True),
    _float32("hopper_float32_forward", OUT, "out"),
    _float32("hopper_float32_dkdv", DKDV, "dkdv"),
    _float32("hopper_float32_dq", DQ, "dq"),
    _ampere("ampere_forward", OUT, shapes.ampere_forward, ampere.forward, anchors=PLAIN),
    _ampere("ampere_backward", GRADIENTS, shapes.ampere_backward, ampere.backward, by_keys=True, sums_dq=True),
    Kernel("slab_backward", GRADIENTS, shapes.slabs, slabs.backward, takes=None, splits=False, scratch=slabs.scratch),
    _portable("portable_forward", OUT, portable.forward),
    _portable("portable_dkdv", DKDV, portable.dkdv),
    _portable("portable_dq", DQ, portable.dq),
    PORTABLE_DBIAS := _portable("bias_gradient", DBIAS, portable.dbias),
)
# The first of these that offers a shape serves a forward with tangents.
_TANGENTS = (
    _persistent("hopper_tangents", OUT | {"tout"}, shapes.hopper_tangents, hopper.tangents, splits=False),
    Kernel("portable_tangents", OUT | {"tout"}, shapes.tangents, portable.tangents, takes=None, splits=False),
)
KERNELS = {kernel.name: kernel for kernel in (*_TABLE, *_TANGENTS)}


def shapes_for(problem: Problem, card: Card, backend: str, tangents: bool = False) -> list[Shape]:
    """Of every kernel that may serve. A tile must lie within one of a mask's blocks."""
    given, deterministic, side = problem.given, problem.deterministic, problem.options.mask_block or MAX_LENGTH
    kernels = [x for x in (_TANGENTS if tangents else _TABLE) if backend == "hopper" or not x.on_hopper]
    kernels = [x for x in kernels if not x.on_hopper or x.float32 == (problem.dtype == torch.float32)]
    kernels = [x for x in kernels if (x.takes is None or given <= x.takes) and not (deterministic and x.sums_dq)]
    offered = (Shape(kernel.name, *numbers) for kernel in kernels for numbers in kernel.shapes(problem, card))
    return [shape for shape in offered if max(shape.rows, shape.keys) <= side]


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
