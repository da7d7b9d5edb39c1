"""The model of Hopper, for the latent kernels. They move every cache as 16-bit words, so bits must be kept exactly."""

import functools
import re

import torch
import triton.language as tl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from headway.decode.latent import ops
from headway.decode.latent.formats import from_mxfp4
from headway.runtime.arguments import Pointer
from headway.tracing.blocks import FLOATS, Block, data_of
from headway.tracing.machine import _OFFSET_BITS
from tests.dense import hopper_model

ELEMENTS = FLOATS | {getattr(torch, x): getattr(tl, x) for x in ("uint8", "int8", "int16", "int32", "int64")}
TORCH = {ours.name: theirs for theirs, ours in ELEMENTS.items()}
E2M1 = from_mxfp4(torch.arange(16, dtype=torch.uint8), torch.tensor([127], dtype=torch.uint8), torch.float32)[::2]
convert = Block.to


def from_bits(bits, dtype):
    """A block of 16-bit floats, whose NaNs keep their bits."""
    bits = bits.int() & 0xFFFF
    if dtype == tl.bfloat16:
        return Block((bits << 16).view(torch.float32), dtype)
    values, kept = bits.short().view(torch.float16).float(), bits >> 15 << 31 | 0xFF << 23 | (bits & 0x3FF) << 13
    return Block(kept.where(values.isnan(), values.view(torch.int32)).view(torch.float32), dtype)


def bits_of(x):
    if x.dtype.is_int():
        return x.data & 0xFFFF
    wide = x.data.view(torch.int32)
    if x.dtype == tl.bfloat16:
        return wide >> 16 & 0xFFFF
    kept = wide >> 16 & 0x8000 | 0x7C00 | wide >> 13 & 0x3FF
    return kept.where(x.data.isnan(), x.data.half().view(torch.int16).int() & 0xFFFF)


def to(x, dtype, bitcast=False):
    if dtype.is_ptr():  # a pointer counts elements
        buffer = x.data >> _OFFSET_BITS << _OFFSET_BITS
        offset = (x.data - buffer) * x.dtype.element_ty.primitive_bitwidth
        return Block(buffer + offset // dtype.element_ty.primitive_bitwidth, dtype)
    if bitcast and dtype.primitive_bitwidth == 16:
        return from_bits(bits_of(x), dtype) if dtype.is_floating() else Block(bits_of(x), dtype)
    return convert(x, dtype, bitcast)


def e4m3(words, place):
    return Block((bits_of(words) >> 8 * place).to(torch.uint8).view(torch.float8_e4m3fn), tl.float16)


def in_pairs(places, dtype):
    """Each two words' values, by their place in a word, as one result for each pair of neighbours."""
    pairs = torch.stack(places, -1).unflatten(1, (-1, 2)).flatten(2).unflatten(2, (-1, 2))
    return tuple(Block(pair.flatten(1)).to(dtype) for pair in pairs.unbind(2))


class Memory(hopper_model.Memory):
    def load(self, layout):
        return from_bits(self.data.view(torch.int16), self.dtype) if self.data.itemsize == 2 else super().load(layout)


class Hopper(hopper_model.Hopper):
    memory = Memory
    commit_group, wait_group = hopper_model.Hopper.commit_copies, hopper_model.Hopper.wait_for_copies

    def value(self, x):
        value = super().value(x)
        return Block(value.data, tl.pointer_type(ELEMENTS[x.dtype])) if isinstance(x, Pointer) else value

    def _global(self, value):
        return self if value is async_copy else super()._global(value)

    def _reach(self, addresses, live, dtype, stores):
        for buffer, lanes, offsets in super()._reach(addresses, live, dtype, stores):
            assert (offsets >= 0).all()
            whole = buffer.view(torch.uint8)
            yield whole[: len(whole) // dtype.itemsize * dtype.itemsize].view(TORCH[dtype.name]), lanes, offsets

    def broadcast(self, a, b):
        return Block(a.data.expand(b.shape), a.dtype), b

    def start_copy(self, tile, pointers, mask):
        if tile.dtype == tl.float32:
            return super().start_copy(tile, pointers, mask)
        words = self.load(pointers.to(tl.pointer_type(tl.int16)), mask)
        tile.data.view(torch.int16).fill_(-1)
        self.copies.append((Memory(tile.data.view(torch.int16), tl.int16), words))

    def mbarrier_arrive(self, arrived):
        self._settle(arrived, -128, 0)
        self.arrive_after_copies(arrived)

    def inline_asm_elementwise(self, text, constraints, args, dtype, is_pure, pack):
        if "prefetch" in text:
            return None
        if text.startswith("shfl"):
            return args[0][torch.arange(args[0].shape[0]) ^ int(args[1])]
        if "{low, high}, $2" in text:
            return in_pairs([e4m3(args[0], place).data for place in range(2)], tl.float16)
        if "even, odd" in text:
            values = [E2M1[bits_of(args[0]) >> at & 15] * data_of(args[1]) for at in (0, 4, 8, 12)]
            return in_pairs(values, dtype[0])
        if "e4m3" in text:
            return (e4m3(args[0], 0), e4m3(args[0], 1)) if "0x3120" in text else e4m3(args[0], "0x4431" in text)
        if shift := re.search(r"codes, \$2, (\d+)", text):
            codes = bits_of(args[0]) >> int(shift[1])
            return tuple(Block(E2M1[codes >> at & 15] * data_of(args[1])).to(dtype[0]) for at in (0, 4))
        return super().inline_asm_elementwise(text, constraints, args, dtype, is_pure, pack)


def install(monkeypatch, sms=3):
    hopper_model.install(monkeypatch, card=hopper_model.CARD._replace(sms=sms), model=Hopper)
    monkeypatch.setattr(ops, "_prepare", functools.lru_cache(ops._prepare.__wrapped__))
    monkeypatch.setattr(Block, "to", to)
    monkeypatch.setattr(Block, "split", lambda x: (x[..., 0], x[..., 1]), raising=False)
    monkeypatch.setattr(Block, "expand_dims", lambda x, axis: Block(x.data.unsqueeze(axis), x.dtype), raising=False)
