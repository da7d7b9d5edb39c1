"""The score function: what a call's options do to its scaled products, before the mask and the softmax.

Each option is a `ScoreMod`, and `SCORE_MODS` lists them all. Every kernel that scores, dense or paged, takes a call's
chain of them as its constant `MODS`, and calls `modify` on each tile. So a new option needs no change to a kernel or to
its launch. Nothing here creates a tensor, and so it compiles in Triton and in Gluon alike.
"""

import functools
from collections import namedtuple
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.softmax import soft_cap
from headway.blocks.views import entry_of
from headway.runtime.private_triton import settle_key


class ScoreMod(NamedTuple):
    """`function(s, at, args, EDGE, F)` returns a tile's new scores and their *gain*, which is their derivative by `s`.

    `at` is the tile's `Place`, and only a tile on the `EDGE` may have keys past the length. The field of `args` with
    the option's name holds what `from_number` makes of a Python number. With no `from_number` the option is a tensor,
    and one that is `[H]` or `[B, H]` is read with `of_head`.
    """

    function: Any
    from_number: Callable[[float], Any] | None = None
    positional: bool = False  # it reads `at.work.offset`
    may_hide: bool = False  # it may give -inf, and so hide all of a row's keys in a tile that needs no mask
    bulky: bool = False  # its gain, or what it reads, is a whole tile, for which a backward leaves registers
    steady: bool = False  # a row's first scores stay like its later ones, so that one of them can be its anchor


class Place(NamedTuple):
    """A tile of sequence `work.sequence`, in which row `i` has the position `i + work.offset`.

    Its keys are `first_key + steps`. `head`, `rows` and `steps` each broadcast against the tile, whichever way round
    that is. `bias` is its values, where they came through shared memory.
    """

    work: Any
    head: Any
    rows: Any
    first_key: Any
    steps: Any
    bias: Any


class Bias(NamedTuple):
    """A `Table` of the bias's rows, its stride along the keys, and the value at or below which it hides a key."""

    rows: Any
    key: Any
    hiding: Any


@triton.jit
def of_head(table, at):
    return tl.load(entry_of(table, at.work.sequence, at.head, 0)).to(tl.float32)


@triton.jit
def _cap(s, at, args, EDGE: tl.constexpr, F: tl.constexpr):
    cap, per_cap = args.softcap
    if F.native_math:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [s * per_cap], tl.float32, True, 1)
        s = tanh * cap
    else:
        s = soft_cap(s, cap, per_cap)
        tanh = s * per_cap
    return s, 1 - tanh * tanh


@triton.jit
def _add_bias(s, at, args, EDGE: tl.constexpr, F: tl.constexpr):
    if F.bias_tiles:
        bias = at.bias.to(tl.float32)
    else:
        keys, inside = at.first_key + at.steps, at.rows < at.work.q.length
        if EDGE:
            inside &= keys < at.work.kv.length
        line = entry_of(args.bias.rows, at.work.sequence, at.head, at.rows)
        bias = tl.load(line + (keys if F.bias_by_key else keys * args.bias.key), inside, 0.0).to(tl.float32)
    s = tl.fma(s, args.scale, bias) if F.bias_scales else s + bias
    return tl.where(bias <= args.bias.hiding, float("-inf"), s) if F.short_bias else s, 1.0


@triton.jit
def distances(at, offset, SIGN: tl.constexpr = 1):
    """Each row, plus the `offset`, less each key, times the `SIGN`. As floats, they are exact wherever they are short.

    In a tensor core's layout all of a column but for two bits is a constant, which takes no register or conversion.
    """
    if at.steps.shape[1] > 1:
        fixed, others = at.steps & ~6, at.steps & 6
        return (SIGN * (at.rows + offset - at.first_key - others)).to(tl.float32) - (SIGN * fixed).to(tl.float32)
    else:
        COLUMNS: tl.constexpr = at.rows.shape[1]
        fixed, others = at.rows & (COLUMNS - 1 & ~6), at.rows & (-COLUMNS | 6)
        return (SIGN * (others + offset - at.first_key - at.steps)).to(tl.float32) + (SIGN * fixed).to(tl.float32)


@triton.jit
def _alibi(s, at, args, EDGE: tl.constexpr, F: tl.constexpr):
    return tl.fma(-of_head(args.alibi_slopes, at), tl.abs(distances(at, at.work.offset)), s), 1.0


# By their arguments' names. They apply in this order, but that those which may hide a key come after all the others.
# The bias must be the very last, since its gradient is taken to be that of the final scores.
SCORE_MODS = {
    "softcap": ScoreMod(_cap, from_number=lambda cap: (cap, 1 / cap), bulky=True, steady=True),
    "bias": ScoreMod(_add_bias, may_hide=True),
    "alibi_slopes": ScoreMod(_alibi, positional=True),
}
ModArgs = namedtuple("ModArgs", ["scale", *SCORE_MODS, "custom"])  # type: ignore[misc]


@dataclass(frozen=True, eq=False)
class ScoreMods:
    """A call's chain of `ScoreMod`s, and what holds of the whole. With no options it has no `functions`.

    Its gain is that of those from `first_gain` on. A `custom` one ends in a user's function.
    """

    functions: tuple[Any, ...]
    positional: bool
    may_hide: bool
    bulky: bool = False
    first_gain: int = 0
    custom: bool = False

    @property
    def cache_key(self) -> str:
        """Triton keys a binary by this, but only for a kernel's own argument. Nested in another, such as `Features`,
        the functions would count by name alone, and an old binary would outlive an edit to their source."""
        for function in self.functions:
            settle_key(function)
        return str([repr(self), *(function.cache_key for function in self.functions)])


@functools.cache
def _chain(*names: str) -> ScoreMods:
    mods = sorted((SCORE_MODS[name] for name in names), key=lambda mod: mod.may_hide)
    positional, may_hide = any(mod.positional for mod in mods), any(mod.may_hide for mod in mods)
    return ScoreMods(tuple(mod.function for mod in mods), positional, may_hide, any(mod.bulky for mod in mods))


def score_mods(given: frozenset[str]) -> ScoreMods:
    """The chain for a call that was `given` the options of these names."""
    return _chain(*(name for name in SCORE_MODS if name in given))


def steady_mods() -> frozenset[str]:
    """The options under which the planner may anchor the softmax."""
    return frozenset(name for name, mod in SCORE_MODS.items() if mod.steady and not mod.may_hide)


def mod_args(problem: Any, tensor: Callable[[str], Any], custom: tuple[Any, ...]) -> ModArgs:
    """For a dense or a paged problem, whose launch describes each `tensor`. An absent number has 1 as its stand-in."""

    def argument(name: str, mod: ScoreMod) -> Any:
        if mod.from_number is None:
            return tensor(name)
        return mod.from_number(problem.value(name) if name in problem.given else 1.0)

    return ModArgs(*(problem.scale, *(argument(*entry) for entry in SCORE_MODS.items()), custom))


@triton.jit
def modify(s, at, score_args, EDGE: tl.constexpr, MODS: tl.constexpr, F: tl.constexpr):
    """A tile's scores after all the call's options, and their gain."""
    gain = 1.0
    for i in tl.static_range(len(MODS.functions)):
        s, each = MODS.functions[i](s, at, score_args.mods, EDGE, F)
        if i >= MODS.first_gain:
            gain *= each
    return s, gain


@triton.jit
def times_gain(x, gain, F: tl.constexpr):
    """The chain rule, on dS or on either of its factors. The compiler drops a gain that is the constant 1."""
    if F.wild_gain:
        return tl.where(x == 0, 0.0, x * gain)
    else:
        return x * gain
