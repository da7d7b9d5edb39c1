"""Whether this Python can run a command of ./run as it is: `serves.py COMMAND cpu|cuda`. If not, it says why.

It reads versions from metadata, since importing PyTorch takes seconds, and runs on Pythons too old to serve.
"""

from __future__ import annotations

import re
import runpy
import sys
from importlib import metadata

ANY = ()
# Each package's oldest release that serves, as in pyproject.toml.
RUNTIME = {"torch": (2, 11), "triton": (3, 6), "typer": (0, 12), "rich": (13,), "charset-normalizer": (3,)}
PLOT = {"matplotlib": (3, 8)}
# Tests that need attn-gym, Matplotlib, Playwright, diffusers, JAX or Flax skip where it is missing.
EXTRAS = {
    "test": dict.fromkeys(["pytest", "pytest-xdist", "pytest-timeout", "hypothesis", "numpy", "ml_dtypes"], ANY)
    | {"transformers": (5,)},
    "lint": dict.fromkeys(["ruff", "mypy", "import-linter"], ANY) | PLOT,
    "plot": PLOT,
    "test on cpu": dict.fromkeys(["greenlet", "psutil"], ANY),
}


def release(package: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", metadata.version(package))[:2])


def lack(command: str, device: str) -> str | None:
    if sys.version_info[:2] < (3, 11):  # noqa: UP036
        return "it is older than 3.11"
    for package, oldest in (RUNTIME | EXTRAS.get(command, {}) | EXTRAS.get(f"{command} on {device}", {})).items():
        try:
            found = release(package)
        except metadata.PackageNotFoundError:
            return f"it has no {package}"
        if found < oldest:
            return f"its {package} {metadata.version(package)} is not supported"
    if device == "cuda":
        build = runpy.run_path(str(metadata.distribution("torch").locate_file("torch/version.py")))
        return None if build["cuda"] else "its torch has no CUDA"
    if command == "test" and release("triton") == (3, 6) and release("numpy") >= (2, 4):
        return "Triton 3.6's interpreter needs numpy<2.4"
    return None


if __name__ == "__main__":
    reason = lack(*sys.argv[1:])
    print(reason or "", end="")
    sys.exit(1 if reason else 0)
