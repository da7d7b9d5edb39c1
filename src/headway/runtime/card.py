"""What a plan may know about the processor that will run it."""

import functools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from headway.runtime.stand_in import OLDER_CARDS, older_card


class Card(NamedTuple):
    """A GPU's limits. `arch` is the compute capability, as in 90, or 0 for Triton's interpreter."""

    arch: int
    sms: int
    shared_bytes: int
    l2_bytes: int

    @property
    def roomy(self) -> bool:
        """Whether it has a data-centre card's shared memory. The others have 99 KB."""
        return self.shared_bytes > 160 << 10

    @property
    def by_warps(self) -> bool:
        """Whether each warp multiplies by itself, with `mma.sync`, as on all but Hopper and data-centre Blackwell."""
        return self.arch // 10 in (8, 12)


# The interpreter gets few SMs, so that small problems already take several rounds of a persistent grid.
INTERPRETER = Card(0, 4, 99 << 10, 1 << 20)
A100 = Card(80, 108, 163 << 10, 40 << 20)
RTX_3090 = Card(86, 82, 99 << 10, 6 << 20)
H100 = Card(90, 132, 227 << 10, 50 << 20)


def interpreting() -> bool:
    """Whether Triton runs its kernels on the CPU. It must have been so when they were first imported."""
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


@functools.cache
def card_of(device: torch.device) -> Card | None:
    """The card behind `device`, or None where no kernel can run."""
    if interpreting():
        return INTERPRETER if device.type in ("cpu", "cuda") else None
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return None
    gpu: Any = torch.cuda.get_device_properties(device)
    own = gpu.major * 10 + gpu.minor, gpu.shared_memory_per_block_optin
    arch, shared_bytes = OLDER_CARDS[name] if (name := older_card()) else own
    return Card(arch, gpu.multi_processor_count, shared_bytes, gpu.L2_cache_size)


def refusal(backend: str, device: torch.device) -> str | None:
    """Why a back end cannot run here, if it cannot."""
    card = card_of(device)
    if backend == "hopper" and (card is None or card.arch != 90):
        obstacle = " and no --as-card" if older_card() else " and no TRITON_INTERPRET" * interpreting()
        return f"it needs a Hopper GPU (sm_90){obstacle}"
    if backend == "triton" and (card is None or 0 < card.arch < 80):
        return "it needs an NVIDIA GPU from sm_80 on, or TRITON_INTERPRET=1"
    return None


def card_refusal(card: Card | None, device: torch.device, dtypes: Sequence[torch.dtype]) -> str | None:
    """Why no portable kernel can run there, on tensors of these dtypes."""
    if card is None:
        return f"the tensors are on {device}, and it needs an NVIDIA GPU or TRITON_INTERPRET=1"
    if 0 < card.arch < 80:
        return f"it needs sm_80 or later, and this GPU is sm_{card.arch}"
    if torch.float64 in dtypes:
        return "it takes no float64"
    if card.arch == 0 and torch.bfloat16 in dtypes:
        return "Triton's interpreter cannot compute in bfloat16"
    return None
