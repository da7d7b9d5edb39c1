"""What a compiled kernel costs: read it here before spending time on a GPU."""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton


class Resources(NamedTuple):
    shared_bytes: int
    registers: int
    spilled_bytes: int
    serialised_wgmma: bool


def resources(compiled: Any) -> Resources:
    """Triton keeps no log of ptxas, so this assembles the kernel's PTX once more."""
    ptx = compiled.asm["ptx"]
    arch = re.findall(r"\.target (sm_\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "kernel.ptx")
        source.write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"--gpu-name={arch}", source, "-o", source.with_suffix(".o")]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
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
