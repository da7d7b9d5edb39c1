"""Let a Hopper GPU stand in for an older card, with that card's plans, shared memory and PTX.

Only the assembler is told the truth. The GPU keeps its own SMs, L2 and clocks, so what a run shows is whether the code
is right, and how it compares with a peer that uses the same instructions.
"""

import os

# Each card's compute capability, and the shared memory that it allows a block.
OLDER_CARDS = {"a100": (80, 163 << 10), "l40s": (89, 99 << 10)}
# The choice lies in the environment, where the processes of a command's workers find it.
VARIABLE = "HEADWAY_AS_CARD"


def older_card() -> str | None:
    """The name of the card that this process's GPU stands in for, if any."""
    return os.environ.get(VARIABLE)
