"""The device that a command runs on, and the versions that its results depend on."""

import platform
from importlib import metadata
from typing import Any

import torch

import headway


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def environment(device: torch.device) -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return {
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "gpu": gpu.name if gpu else None,
        "sm": f"{gpu.major}.{gpu.minor}" if gpu else None,
        "py": platform.python_version(),
        "plat": platform.platform(),
        "cudnn": torch.backends.cudnn.version() if gpu else None,
        "triton": next((found.version for found in metadata.distributions(name="triton")), None),
        "headway": headway.__version__,
    }
