"""Which kernels a dense problem pins."""

from headway.check.dice import Dice
from headway.dense.plan import Plan

# They need a whole axis to be short, and the axes of a packed call are those of all its sequences together.
_NOT_PACKED = tuple(f"hopper_short_{x}" for x in ("q_backward", "kv_backward", "forward:256", "forward:512"))


def pick(plan: Plan, number: int | None, packed: bool) -> list[str]:
    """A forward and a backward among the plan's candidates, without their splits. With no `number`, its own."""
    own = [name.partition("/")[0] for name in plan.name.split("+")]
    if number is None and not (packed and any(name.startswith(_NOT_PACKED) for name in own)):
        return own
    names = dict.fromkeys(name.partition("/")[0] for name in plan.candidates)

    def of(job: str) -> list[str]:
        every = [name for name in names if f"{job}:" in name and not (packed and name.startswith(_NOT_PACKED))]
        return [name for name in every if name.startswith("hopper")] or every

    # A kernel that few problems can take comes last, and is taken whenever it can be.
    forwards, backwards = of("forward"), [of("dkdv") + of("dq"), *([name] for name in of("backward"))]
    forward, backward = forwards[(number or 0) % len(forwards)], backwards[(number or 0) // 5 % len(backwards)]
    rare = forwards[-1].startswith(_NOT_PACKED), backwards[-1][0].startswith(_NOT_PACKED)
    return [forwards[-1] if rare[0] else forward, *(backwards[-1] if rare[1] else backward)]


def parts(name: str, dice: Dice) -> str:
    """How to split that kernel's tiles: evenly, or at times in rounds, if it takes those."""
    if any(kind in name for kind in ("forward:", "dq:", "short_q_backward:")) and dice.chance(0.3):
        return f"{dice.count(3)}x{dice.randint(2, 4)}"
    return str(1 + dice.count(9))
