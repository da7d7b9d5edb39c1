"""Assemble a kernel's PTX once more: for the assembler's log, or where its first binary is wrong or slow.

When `wgmma` reads two tiles of different layouts from one address, ptxas 12.8 may build a descriptor from a register
that it never set. Results are then wrong, or an address is illegal. About one variant in a thousand is hit, and which
cannot be told from the source. So each binary is searched as it is loaded, and such a one goes to Triton's other ptxas.

ptxas 13 lifts a warpgroup's constants out to where the group has given up its registers, and so spills them.
Under Triton 3.9 the Gluon kernels therefore go to its older ptxas.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton

from headway.runtime.private_triton import cached_beside, ptxas_for, tool_path
from headway.runtime.stand_in import older_card

# The newest PTX that ptxas 12.9 reads.
OLDER_PTX = 88

# An sm_90 instruction has 16 bytes, and its operation in the first nine bits. These write uniform registers.
_SIZE, _UNIFORM = 16, {*range(0x80, 0xD0), 0x1C3, 0x1C4}
_ADDS, _WRITE_PAIRS = (0x10, 0x90), (0x05, 0x25, 0x97, 0xA5)
# `IADD3` or `UIADD3` with a descriptor's high word as its constant, for each of the three swizzles.
_HIGH_HALF = re.compile(b"[\x10\x90]\x78..(?:\x40\0\0\x40|\x20\0\0\x80|\x10\0\0\xc0)", re.DOTALL)
# `UMOV`, `MOV`, `IMAD.MOV` and `CS2R`, from a register that is always zero.
_CLEARS = re.compile(rb"\x82\x7c..\x3f|\x02\x72..\xff|\x24\x72.\xff\xff...\xff\0|\x05\x78.{7}\xff", re.DOTALL)
_NO_PREDICATE = 7


class _Instruction(NamedTuple):
    """ptxas builds descriptors in `uniform` registers, and in a thread's own where it has too few of those."""

    operation: int
    uniform: bool
    result: int
    operand: int
    carry_out: int
    carry_in: int
    clears: bool

    @classmethod
    def at(cls, cubin: bytes, start: int) -> "_Instruction":
        word = cubin[start : start + _SIZE]
        bits = int.from_bytes(word, "little")
        operation, clears = bits & 0x1FF, _CLEARS.match(word) is not None
        return cls(operation, operation in _UNIFORM, word[2], word[3], bits >> 81 & 7, bits >> 87 & 7, clears)

    def writes(self, register: int) -> bool:
        return 0 <= register - self.result <= (self.operation in _WRITE_PAIRS)


def assemble(compiled: Any, ptxas: str, *flags: str, arch: str | None = None) -> tuple[bytes, str]:
    """The binary, and the log. It is for the PTX's own target, unless `arch` names a later one."""
    ptx = compiled.asm["ptx"]
    arch = arch or re.findall(r"\.target (sm_\w+)", ptx)[0]
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        fusion = [] if compiled.metadata.enable_fp_fusion else ["--fmad=false"]
        command = [ptxas, "-v", *fusion, *flags, f"--gpu-name={arch}", str(source), "-o", str(binary)]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
        return binary.read_bytes(), log


def _is_widened(cubin: bytes, start: int) -> bool:
    """A descriptor is a constant plus a 32-bit address. So the sum's high half, at `start`, must add a register that
    was last cleared, and that has not served the low half since."""
    high = _Instruction.at(cubin, start)
    if high.operand == (63 if high.uniform else 255) or high.carry_in == _NO_PREDICATE:
        return True
    before_low = False
    for earlier in (_Instruction.at(cubin, at) for at in range(start - _SIZE, -1, -_SIZE)):
        if earlier.uniform != high.uniform:
            continue
        if earlier.writes(high.operand):
            return earlier.clears
        if not before_low and earlier.operation in _ADDS and earlier.carry_out == high.carry_in:
            if earlier.operand == high.operand:
                return False
            before_low = True
    return False


def has_unset_descriptor(cubin: bytes) -> bool:
    return not all(_is_widened(cubin, match.start()) for match in _HIGH_HALF.finditer(cubin))


def prefers_older_ptxas() -> bool:
    """Whether this Triton assembles for sm_90 with ptxas 13, and ships 12.9 as well."""
    is_known = triton.__version__.startswith("3.9.")
    return bool(is_known and ptxas_for(90).version.startswith("13.") and ptxas_for(80).version == "12.9")


def other_ptxas(compiled: Any) -> str | None:
    """The assembler whose binary takes the place of Triton's, if any does."""
    if compiled.metadata.target.arch != 90:
        return None
    if compiled.metadata.ptx_version == OLDER_PTX:
        return str(ptxas_for(80).path)
    if ptxas_for(90).version != "12.8" or not has_unset_descriptor(compiled.asm["cubin"]):
        return None
    try:
        return tool_path("ptxas_blackwell")
    except RuntimeError as error:
        raise RuntimeError(f"ptxas 12.8 has assembled {compiled.name} wrongly: use Triton 3.8 or later") from error


def sound_binary(compiled: Any) -> bytes:
    """The binary to load. One that is assembled again is kept beside the first, in Triton's cache."""
    if older_card() and (arch := compiled.metadata.target.arch) < 90:
        return cached_beside(compiled, "sm_90.cubin", lambda: assemble(compiled, ptxas_for(arch).path, arch="sm_90")[0])
    if (ptxas := other_ptxas(compiled)) is None:
        return bytes(compiled.asm["cubin"])
    return cached_beside(compiled, "reassembled.cubin", lambda: assemble(compiled, ptxas)[0])
