"""Assemble a kernel's PTX once more: for the assembler's log, or where its first binary is wrong.

When `wgmma` reads two tiles of different layouts from one address, ptxas 12.8 may build a descriptor from a register
that it never set. Results are then wrong, or an address is illegal. About one variant in a thousand is hit, and which
cannot be told from the source. So each binary is searched as it is loaded, and such a one goes to Triton's other ptxas.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia.compiler import get_ptxas

# An sm_90 instruction has 16 bytes. Those from 0x80 to 0xCF in the first work on uniform registers.
_SIZE, _UNIFORM_ADD, _UNIFORM_OPERATIONS = 16, b"\x90\x78", range(0x80, 0xD0)
# `UIADD3` with a descriptor's high word as its constant, for each of the three swizzles.
_HIGH_HALF = re.compile(_UNIFORM_ADD + b"..(?:\x40\0\0\x40|\x20\0\0\x80|\x10\0\0\xc0)", re.DOTALL)
_ZERO, _NO_PREDICATE = 63, 7


class _Instruction(NamedTuple):
    uniform: bool
    adds: bool
    result: int
    operand: int
    carry_out: int
    carry_in: int

    @classmethod
    def at(cls, cubin: bytes, start: int) -> "_Instruction":
        word = cubin[start : start + _SIZE]
        bits, adds = int.from_bytes(word, "little"), word.startswith(_UNIFORM_ADD)
        return cls(word[0] in _UNIFORM_OPERATIONS, adds, word[2], word[3], bits >> 81 & 7, bits >> 87 & 7)


def assemble(compiled: Any, ptxas: str) -> tuple[bytes, str]:
    """The binary, and the log."""
    ptx = compiled.asm["ptx"]
    arch = re.findall(r"\.target (sm_\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        fusion = [] if compiled.metadata.enable_fp_fusion else ["--fmad=false"]
        command = [ptxas, "-v", *fusion, f"--gpu-name={arch}", str(source), "-o", str(binary)]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return binary.read_bytes(), log


def has_unset_descriptor(cubin: bytes) -> bool:
    """Whether a 64-bit sum takes both of its halves from one register, with nothing written to it in between."""
    for match in _HIGH_HALF.finditer(cubin):
        high = _Instruction.at(cubin, match.start())
        if high.operand == _ZERO or high.carry_in == _NO_PREDICATE:
            continue
        for start in range(match.start() - _SIZE, -1, -_SIZE):
            earlier = _Instruction.at(cubin, start)
            low = earlier.adds and earlier.carry_out == high.carry_in
            if low and high.operand in (earlier.operand, earlier.result):
                return True
            if low or (earlier.uniform and earlier.result == high.operand):
                break
    return False


def sound_binary(compiled: Any) -> bytes:
    cubin: bytes = compiled.asm["cubin"]
    if compiled.metadata.target.arch != 90 or not has_unset_descriptor(cubin) or get_ptxas(90).version != "12.8":
        return cubin
    try:
        return assemble(compiled, triton.knobs.nvidia.ptxas_blackwell.path)[0]
    except (KeyError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        raise RuntimeError(f"ptxas 12.8 has assembled {compiled.name} wrongly: use Triton 3.8, or its ptxas") from error
