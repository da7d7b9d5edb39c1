"""A kernel finds its own code."""

import re

import pytest
import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from headway.blocks.code import own_code
from headway.runtime.arguments import Pointer
from headway.runtime.assembler import sound_binary
from headway.runtime.build import build
from headway.runtime.card import card_of
from headway.runtime.launch import Launch
from headway.runtime.relocation import SIZE_AT, SIZE_UNIT, with_own_address
from headway.runtime.resources import dump, sass
from tests.compiling import TRITONS, compile_all
from tests.latent import test_plans as latent


def relocations(cubin):
    """As NVIDIA's own tool reads them."""
    text = dump(cubin, "-elf")
    return {(name, kind, int(addend, 16)) for name, kind, addend in re.findall(r"(\w+) +(R_CUDA\w+) +(0x\w+)", text)}


def launches():
    call = latent.problem(heads=128)
    decode, merge = latent.decode_launches(call, latent.plan_decode(call, latent.H100, "hopper"))
    compiled, other = build(decode.variant, 90), sound_binary(build(merge.variant, 90))
    size = int(re.findall(r"/\*([0-9a-f]{4,5})\*/", sass(compiled))[-1], 16) + 16
    before, after = relocations(sound_binary(compiled)), relocations(with_own_address(sound_binary(compiled)))
    assert before - after == {("decode_wide", "R_CUDA_FUNC_DESC_64", 0)}
    assert after - before == {("decode_wide", "R_CUDA_64", size // SIZE_UNIT << SIZE_AT)}
    assert with_own_address(other) == other
    yield "wide", decode, 90


@pytest.mark.parametrize("triton", TRITONS)
def test_only_a_kernel_s_own_name_is_changed(triton):
    assert "wide" in compile_all(launches, triton)


@gluon.jit
def read_own_code(out):
    start, size = own_code("read_own_code")
    words = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    gl.store(out + words, gl.load(start.to(gl.pointer_type(gl.int32)) + words, words * 4 < size, 0))


@pytest.mark.gpu
def test_the_address_is_that_of_the_code():
    out = torch.zeros(128, dtype=torch.int32, device="cuda")
    if card_of(out.device).arch != 90:
        pytest.skip("only Hopper's kernels ask")
    launch = Launch(read_own_code, out.device, (1,), (Pointer("out", torch.int32),), num_warps=4)
    launch({"out": out})
    found = out.cpu().numpy().tobytes()[:SIZE_UNIT]
    assert any(found[-16:]) and found in sound_binary(launch.compiled())
