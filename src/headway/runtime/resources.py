"""What a compiled kernel costs: read it here before spending time on a GPU."""

import re
import subprocess
import tempfile
from typing import Any, NamedTuple

import triton

from headway.runtime.assembler import assemble, other_ptxas, sound_binary
from headway.runtime.private_triton import ptxas_for, tool_path


class Resources(NamedTuple):
    shared_bytes: int
    registers: int
    spilled_bytes: int
    serialised_wgmma: bool


def resources(compiled: Any, log: str = "") -> Resources:
    """Triton keeps no `log` of ptxas. Without one, this assembles the kernel's PTX once more."""
    if ptxas := other_ptxas(compiled):
        log = assemble(compiled, ptxas)[1]
    elif not log:  # with the flag that Triton gives its assembler from 3.7 on, which changes the spills
        flags = [] if triton.__version__.startswith("3.6.") else ["--regAllocOptLevel=2"]
        log = assemble(compiled, ptxas_for(compiled.metadata.target.arch).path, *flags)[1]
    return Resources(
        compiled.metadata.shared,
        int(re.findall(r"Used (\d+) registers", log)[0]),
        int(re.findall(r"(\d+) bytes spill stores", log)[0]),
        "instructions are serialized" in log,
    )


def dump(cubin: bytes, flag: str) -> str:
    """What cuobjdump says of a binary."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([tool_path("cuobjdump"), flag, file.name], text=True)


def sass(compiled: Any) -> str:
    return dump(sound_binary(compiled), "-sass")
