"""Let a kernel learn where its code lies, which PTX has no way to ask.

A kernel's name, as a value, is a relocation that the driver fills with 0, or with a handle for launches from the
device. Here it becomes the ordinary relocation for an address, and its addend puts the code's size in the top bits.
A binary that is loaded without this reads a size of 0.
"""

import struct
from typing import NamedTuple

# The size is in bits from this one up, and counts so many bytes.
SIZE_AT, SIZE_UNIT = 52, 256

# From the ELF format, and `R_CUDA_FUNC_DESC_64` and `R_CUDA_64` as cuobjdump shows them.
_HEADER, _SECTION, _RELOCATION = struct.Struct("<40xQ12xH"), struct.Struct("<4xIQ8xQQ24x"), struct.Struct("<QIIQ")
_HOLDS_RELOCATIONS, _IS_CODE, _HANDLE, _ADDRESS = 4, 4, 0x23, 0x02


class _Section(NamedTuple):
    kind: int
    flags: int
    start: int
    size: int


def with_own_address(cubin: bytes) -> bytes:
    table, count = _HEADER.unpack_from(cubin)
    sections = [_Section(*_SECTION.unpack_from(cubin, table + i * _SECTION.size)) for i in range(count)]
    size = max(section.size for section in sections if section.flags & _IS_CODE)
    addend = min(size // SIZE_UNIT, (1 << 64 - SIZE_AT) - 1) << SIZE_AT
    changed = bytearray(cubin)
    for section in (x for x in sections if x.kind == _HOLDS_RELOCATIONS):
        for at in range(section.start, section.start + section.size, _RELOCATION.size):
            place, kind, symbol, _ = _RELOCATION.unpack_from(cubin, at)
            if kind == _HANDLE:
                _RELOCATION.pack_into(changed, at, place, _ADDRESS, symbol, addend)
    return bytes(changed)
