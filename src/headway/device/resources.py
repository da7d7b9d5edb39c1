"""What a compiled kernel costs: read it here before spending time on a GPU."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia.compiler import get_ptxas

from headway.device.assembler import assemble


class Resources(NamedTuple):
    shared_bytes: int
    registers: int
    spilled_bytes: int
    serialised_wgmma: bool


def resources(compiled: Any, log: str = "") -> Resources:
    """Triton keeps no `log` of ptxas. Without one, this assembles the kernel's PTX once more."""
    log = log or assemble(compiled, get_ptxas(compiled.metadata.target.arch).path)[1]
    return Resources(
        compiled.metadata.shared,
        int(re.findall(r"Used (\d+) registers", log)[0]),
        int(re.findall(r"(\d+) bytes spill stores", log)[0]),
        "instructions are serialized" in log,
    )


def sass(compiled: Any) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True)
