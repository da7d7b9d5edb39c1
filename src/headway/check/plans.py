"""Which kernels a dense problem pins."""

from headway.check.dice import Dice
from headway.dense.kernels import kernel_in
from headway.dense.tilings import DKDV, DQ, GRADIENTS, OUT, STACKED, Plan


def _keeps_an_axis(name: str) -> bool:
    """Which must then be short."""
    kernel = kernel_in(name)
    return kernel.short and (kernel.gives == GRADIENTS or ":64x" not in name)


def pick(plan: Plan, number: int | None, reshaped: bool) -> list[str]:
    """A forward and a backward among the plan's candidates, without their splits. With no `number`, its own.

    A `reshaped` call may have other axes than the plan was made for: it is packed, or an option may unstack its heads.
    """
    own = [name.partition("/")[0] for name in plan.name.split("+")]
    if number is None and not (reshaped and any(map(_keeps_an_axis, own))):
        return own
    names = dict.fromkeys(name.partition("/")[0] for name in plan.candidates if STACKED not in name)

    def of(gives: frozenset[str]) -> list[str]:
        every = [name for name in names if kernel_in(name).gives == gives and not (reshaped and _keeps_an_axis(name))]
        return [name for name in every if kernel_in(name).rank] or every

    # A kernel that few problems can take comes last, and is taken whenever it can be.
    forwards, backwards = of(OUT), [of(DKDV)[:1] + of(DQ)[:1], *([name] for name in of(GRADIENTS))]
    forward, backward = forwards[(number or 0) % len(forwards)], backwards[(number or 0) // 5 % len(backwards)]
    rare = _keeps_an_axis(forwards[-1]), _keeps_an_axis(backwards[-1][0])
    forward = forwards[-1] if rare[0] else forward
    stack = (number or 0) >= 20 and f"{forward}{STACKED}/1" in plan.candidates  # two in three, as few problems can
    return [forward + STACKED * stack, *(backwards[-1] if rare[1] else backward)]


def parts(name: str, dice: Dice, reshaped: bool) -> str:
    """How to split that kernel's tiles: evenly, or at times in rounds or only a remainder, if it takes those."""
    if kernel_in(name).in_slabs:
        return "1"
    if kernel_in(name).persistent and not (reshaped or STACKED in name) and dice.chance(0.3):
        return f"{1 + dice.count(5)}@{dice.count(3)}"
    if not kernel_in(name).by_keys and dice.chance(0.3):
        return f"{dice.count(3)}x{dice.randint(2, 4)}"
    return str(1 + dice.count(9))
