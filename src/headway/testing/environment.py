"""The device that a command runs on, and the versions that its results depend on."""

import os
import platform
from importlib import metadata
from typing import Any

import torch

import headway
from headway.runtime import stand_in
from headway.runtime.card import card_of, refusal


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def stand_in_for(name: str) -> None:
    """From now on the GPU runs an older card's code, here and in new processes. Call it before any kernel."""
    import triton

    from headway.runtime.launch import KNOWN_TRITONS

    if name not in stand_in.OLDER_CARDS:
        raise ValueError(f"{name!r} is not one of {', '.join(stand_in.OLDER_CARDS)}")
    if stand_in.older_card() != name and (reason := refusal("hopper", default_device())):
        raise ValueError(reason)
    if not triton.__version__.startswith(KNOWN_TRITONS):  # the public launcher would load the older card's binary
        raise ValueError(f"it needs Triton {KNOWN_TRITONS[-1]}x or older")
    os.environ[stand_in.VARIABLE] = name
    card_of.cache_clear()


def stand_in_notice() -> str | None:
    name = stand_in.older_card()
    return name and f"A stand-in: this GPU ran the code that headway builds for an {name.upper()}."


def environment(device: torch.device) -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    role = f", standing in for an {name.upper()}" if (name := stand_in.older_card()) else ""
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "gpu": gpu.name + role if gpu else None,
        "sm": f"{gpu.major}.{gpu.minor}" if gpu else None,
        "py": platform.python_version(),
        "plat": platform.platform(),
        "cudnn": torch.backends.cudnn.version() if gpu else None,
        "triton": next((found.version for found in metadata.distributions(name="triton")), None),
        "headway": headway.__version__,
    }
