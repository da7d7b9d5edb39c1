"""A binary that ptxas 12.8 gets wrong is found, and made again."""

import pytest
import torch
import triton as installed
from triton.backends.nvidia.compiler import get_ptxas

from headway.call.arguments import Options, named_settings
from headway.call.problem import describe as describe_dense
from headway.call.strides import padded_strides
from headway.decode.paged.launches import steps_for
from headway.decode.paged.plan import plan_for
from headway.decode.paged.problem import describe
from headway.dense import sequence
from headway.dense.launch.operands import Operands
from headway.dense.launch.scores import BiasLayout
from headway.dense.plan.planner import plan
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
OWN_HIGH = (0x4000004005057810, 0x000FE200017FE4FF)  # IADD3.X R5, R5, 0x40000040, RZ, P2, !PT
OWN_SET = (0x0000004008057810, 0x000FE20007FDE0FF)  # IADD3 R5, P6, R8, 0x40, RZ
OWN_CLEARS = [
    (0x000000FFFF057224, 0x010FE400078E00FF),  # IMAD.MOV.U32 R5, RZ, RZ, RZ
    (0x000000FF00057202, 0x000FE20000000F00),  # MOV R5, RZ
    (0x0000000000047805, 0x000FE2000001FF00),  # CS2R R4, SRZ
]


@pytest.mark.parametrize(
    ("code", "wrong"),
    [
        ((LOW, HIGH), True),
        ((CLEAR, LOW, HIGH), True),
        ((LOW, CLEAR, HIGH), False),
        ((LOW, OTHER_HIGH), True),
        ((OTHER_CLEAR, LOW, OTHER_HIGH), False),
        ((OTHER_CLEAR, OTHER_SET, LOW, OTHER_HIGH), True),
        *(((clear, OWN_HIGH), False) for clear in OWN_CLEARS),
        ((OWN_CLEARS[0], OWN_SET, OWN_HIGH), True),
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
        (decode,) = steps_for(call, plan_for(call, H100)).launches
        compiled = build(decode.variant, 90)
        if installed.__version__.startswith(release) and get_ptxas(90).version == "12.8":
            assert has_unset_descriptor(compiled.asm["cubin"]), "this variant no longer shows the fault: find another"
        assert not has_unset_descriptor(sound_binary(compiled))
        yield f"decode {dim}", decode, 90

    # Here the pieces of K and V share a place, and the descriptors are built in a thread's own registers.
    q, v = (torch.empty(1, 700, 2, dim, device="meta") for dim in (128, 32))
    options = {
        "causal": True,
        "bias": q.new_empty(2, 700, 700),
        "plan": "portable_forward:128x64/1",
    }
    problem = describe_dense(q, q, v, *named_settings(q, options | {"backend": "triton"}))
    strides = {name: padded_strides(problem, name) for name in ("q", "k", "v", "out")}
    (forward,) = sequence.forward(Operands(problem, plan(problem, H100), strides, BiasLayout((492800, 704, 1), True)))
    compiled = build(forward.variant, 90)
    if installed.__version__.startswith("3.6."):
        assert has_unset_descriptor(compiled.asm["cubin"]), "this variant no longer shows the fault: find another"
    assert not has_unset_descriptor(sound_binary(compiled))
    yield "float32 forward", forward, 90


@pytest.mark.parametrize("triton", TRITONS)
def test_the_binary_that_is_loaded_is_sound(triton):
    assert all(cost.shared_bytes <= H100.shared_bytes for cost in compile_all(launches, triton).values())
