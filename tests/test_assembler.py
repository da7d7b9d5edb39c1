"""A binary that ptxas 12.8 gets wrong is found, and made again."""

import pytest
import torch
import triton as installed
from triton.backends.nvidia.compiler import get_ptxas

from headway.call.arguments import Options
from headway.decode.paged.launches import launches_for
from headway.decode.paged.plan import plan_for
from headway.decode.paged.problem import describe
from headway.runtime.assembler import has_unset_descriptor, sound_binary
from headway.runtime.build import build
from headway.runtime.card import H100
from tests.compiling import TRITONS, compile_all
from tests.paged.test_plans import meta

# Instructions as cuobjdump shows them.
LOW = (0x000000020C0E7890, 0x000FE2000FF1E03F)  # UIADD3 UR14, UP0, UR12, 0x2, URZ
CLEAR = (0x0000003F000C7C82, 0x000FE20008000000)  # UMOV UR12, URZ
HIGH = (0x400000400C0F7890, 0x000FE400087FE43F)  # UIADD3.X UR15, UR12, 0x40000040, URZ, UP0, !UPT
OTHER_HIGH = (0x400000400D117890, 0x000FE400087FE43F)  # the same from UR13
OTHER_CLEAR = (0x0000003F000D7C82, 0x000FE20008000000)  # UMOV UR13, URZ
OTHER_SET = (0x00000004000D7C82, 0x000FE20008000000)  # UMOV UR13, UR4


@pytest.mark.parametrize(
    ("code", "wrong"),
    [
        ((LOW, HIGH), True),
        ((CLEAR, LOW, HIGH), True),
        ((LOW, CLEAR, HIGH), False),
        ((LOW, OTHER_HIGH), True),
        ((OTHER_CLEAR, LOW, OTHER_HIGH), False),
        ((OTHER_CLEAR, OTHER_SET, LOW, OTHER_HIGH), True),
    ],
)
def test_the_search(code, wrong):
    assert has_unset_descriptor(b"".join(x.to_bytes(8, "little") for pair in code for x in pair)) == wrong


def launches():
    """Keys and values of an fp8 cache are widened into one piece of shared memory, in two layouts."""
    for dim, dtype, release in ((32, torch.float8_e5m2, "3.6."), (64, torch.float8_e4m3fn, "3.7.")):
        q, cache, each = meta(torch.float16, 1, 3, 20, dim), meta(dtype, 1, 1, 20, dim), meta(torch.int32, 1)
        tensors = {"q": q, "k_cache": cache, "v_cache": cache, "kv_lengths": each, "q_offset": each}
        options = Options("bhsd", 20, 0, None, -0.1, softcap=50.0, out_dtype=torch.float32)
        call = describe(tensors | {"v_descale": meta(torch.float32)}, options)
        (decode,) = launches_for(call, plan_for(call, H100))
        compiled = build(decode.variant, 90)
        if installed.__version__.startswith(release) and get_ptxas(90).version == "12.8":
            assert has_unset_descriptor(compiled.asm["cubin"]), "this variant no longer shows the fault: find another"
        assert not has_unset_descriptor(sound_binary(compiled))
        yield f"decode {dim}", decode, 90


@pytest.mark.parametrize("triton", TRITONS)
def test_the_binary_that_is_loaded_is_sound(triton):
    assert all(cost.shared_bytes <= H100.shared_bytes for cost in compile_all(launches, triton).values())
