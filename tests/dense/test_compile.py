"""Every kernel family compiles and fits, with no GPU, under each Triton."""

import pytest
import torch

from headway import Mask
from headway.call.arguments import named_settings
from headway.call.problem import describe
from headway.dense import sequence
from headway.dense.launch.operands import Operands
from headway.dense.launch.scores import BiasLayout
from headway.dense.plan.planner import plan, tangent_plan
from headway.runtime.card import A100, H100, RTX_3090
from tests.compiling import TRITONS, compile_all, release_of

CARDS = {card.arch: card for card in (A100, RTX_3090, H100)}
SPLIT = {
    "hopper": "hopper_forward:128x64/2+hopper_dkdv:64x64/2+hopper_dq:128x64/2",
    "triton": "portable_forward:64x32/2+portable_dkdv:32x64/2+portable_dq:64x32/2",
}
TALL = "portable_dkdv:32x128/2+portable_dq:128x32/2"
FEW_KEYS = [(128, f"main hopper_lean_forward:{rows}x64") for rows in (128, 192)]
FEW_KEYS += [(dim, "main hopper_short_forward:256x64") for dim in (64, 80, 128)]
FEW_KEYS += [(128, "float16 hopper_lean_forward:128x64"), (64, "float16 hopper_short_forward:64x64")]
STACKED = [(128, "hopper_short_forward:64x128:stacked/2"), (64, "hopper_short_forward:64x64:stacked/1")]
STACKED += [(128, "hopper_forward:128x64:stacked/1"), (80, "hopper_forward:192x64:stacked/2")]
STACKED = [(dim, f"main stacked {name}") for dim, name in STACKED]
# Known spills, in bytes. This one is outside the loop: it is what a repeat after an overflow needs.
SPILLS = {"short rows hopper_short_forward 128": 32}
# The kernels for `mma.sync` fill every register with their tiles. These are the most under any release.
SPILLS |= {"main ampere_forward 64": 24, "main ampere_forward 128": 68, "main ampere_forward 256": 288}
SPILLS |= {"main ampere_backward 64": 40, "main ampere_backward 128": 96, "main windows ampere_backward": 12}
SPILLS |= {"main stacked ampere_forward:64x64:stacked/1 ampere_forward 128": 16}  # as it does unstacked
# These kernels take all the registers that they may, and under one Triton release a few more.
# Folded statistics take more registers, and are quicker even so.
SPILLS |= {"main hopper_backward 64": 16, "main hopper_backward 128": 28}
SPILLS_UNDER = {
    "3.7": {"short rows hopper_short_q_backward 128": 4, "short rows hopper_short_forward 128": 36},
    "3.8": {"main hopper_backward 64": 40, "main remainder sum_splits 128": 24},
    "3.9": {"main hopper_forward 256": 8, "short keys hopper_short_kv_backward 32": 12, "main portable_dkdv 128": 64},
}
SPILLS_UNDER["3.9"] |= {"main hopper_forward 32": 8}


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def problem_of(backend, dim, kind):
    """A "main" problem is plain bf16. "rare" has every option that changes code, and values of another size."""
    if kind.startswith("rare"):
        q, v, cu = *(meta(9000, 8, n, dtype=torch.float16) for n in (dim, 72)), meta(4, dtype=torch.int64)
        options = {"layout": "thd", "window": (9, 0), "scale": -1.0, "softcap": 3.0, "dropout": 0.1}
        options |= {"mask": meta(99, 99, dtype=torch.bool), "bias": meta(99, 99), "dropout_seed": cu[0]}
        options |= {"sinks": meta(8), "alibi_slopes": meta(8), "backend": backend, "plan": SPLIT[backend]}
        if kind != "rare":
            del options["plan"]
        return describe(q, q, v, *named_settings(q, options, (cu, cu, None, None)))
    if kind == "tall":  # with every option that such tiles take
        q, cu = meta(9000, 8, dim, dtype=torch.float16), meta(4, dtype=torch.int64)
        options = {"window": (900, 0), "scale": -1.0, "sinks": meta(8), "plan": TALL}
        return describe(q, q, q, *named_settings(q, options, (cu, cu, None, None)))
    if kind == "main windows":
        q = meta(4096, 49, 4, dim, dtype=torch.bfloat16)
        return describe(q, q, q, *named_settings(q, {"bias": meta(4, 49, 49, dtype=q.dtype)}))
    dtypes = {"float16": torch.float16, "float32": torch.float32, "e4m3": torch.float8_e4m3fn}
    q, ids = meta(4, 8192, 8, dim, dtype=dtypes.get(kind, torch.bfloat16)), meta(1, 8192, dtype=torch.int32)
    if kind.startswith(("main hopper", "float16 hopper")):
        q, k = (meta(4, n, 8, dim, dtype=dtypes.get(kind.split()[0], q.dtype)) for n in (8192, 64))
        return describe(q, k, k, *named_settings(q, {"plan": f"{kind.split()[1]}/1"}))
    if kind == "main remainder":
        return describe(q, q, q, *named_settings(q, {"plan": "hopper_forward:128x128/2@1+hopper_backward:64x128/2@1"}))
    if kind.startswith("main stacked"):
        q, k = meta(64, 17, 32, dim, dtype=q.dtype), meta(64, 8192, 8, dim, dtype=q.dtype)
        return describe(q, k, k, *named_settings(q, {"causal": True, "plan": kind.split()[2]}))
    if kind.startswith("short"):
        q = meta(64, 8192 // dim, 64, dim, dtype=torch.bfloat16)
        pins = f"hopper_short_forward:512x64/1+hopper_short_kv_backward:64x{8192 // dim}/1"
        if kind == "short rows":
            pins = f"hopper_short_forward:64x64/1+hopper_short_q_backward:{8192 // dim}x64/1"
        return describe(q, q, q, *named_settings(q, {"plan": pins}))
    mask = Mask.from_segments(ids, ids) if kind == "documents" else None
    bias = meta(8192, 8192, dtype=q.dtype) if kind == "bias" else None
    options = {"backend": backend, "mask": mask, "bias": bias, "deterministic": kind == "main deterministic"}
    extras, options = named_settings(q, options)
    return describe(q, q, q, extras, options._replace(output_only=kind == "e4m3"))


def launches(backend, arch, cases):
    for dim, kind in cases:
        problem = problem_of(backend, dim, kind)
        names = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
        strides = {name: meta(*problem.shape_of(name)).stride() for name in names}
        bias, learned = (BiasLayout((99, 1), False), ["dbias", "dsinks"]) if kind.startswith("rare") else (None, [])
        if kind == "bias":
            bias, learned = BiasLayout((8192, 1), True), ["dbias"]
        if kind == "main windows":
            call = Operands(problem, plan(problem, CARDS[arch]), strides, BiasLayout((2401, 49, 1), True))
            yield from ((f"{kind} {x.kernel.__name__}", x, arch) for x in sequence.backward(call, ["dbias"]))
            continue
        call = Operands(problem, plan(problem, CARDS[arch]), strides, bias)
        forward_only = kind == "e4m3" or ":" in kind
        for launch in (*sequence.forward(call), *(() if forward_only else sequence.backward(call, ["dlse", *learned]))):
            yield f"{kind} {launch.kernel.__name__} {dim}", launch, arch


@pytest.mark.parametrize("triton", TRITONS)
@pytest.mark.parametrize(
    ("backend", "arch", "cases"),
    [
        pytest.param("hopper", 90, [(32, "main"), (64, "main")], id="hopper narrow"),
        pytest.param("hopper", 90, [(128, "main"), (256, "main")], id="hopper wide"),
        pytest.param("hopper", 90, [(32, "short keys"), (32, "short rows"), (128, "short rows")], id="hopper short"),
        pytest.param("hopper", 90, FEW_KEYS, id="hopper few keys"),
        pytest.param("hopper", 90, STACKED, id="hopper stacked"),
        pytest.param("hopper", 90, [(128, "main remainder")], id="hopper remainder"),
        pytest.param("triton", 80, [(128, "main stacked ampere_forward:64x64:stacked/1")], id="sm_80 stacked"),
        pytest.param("hopper", 90, [(192, "rare"), (64, "documents")], id="hopper rare"),
        pytest.param("hopper", 90, [(128, "main deterministic"), (64, "bias"), (128, "bias")], id="hopper pair"),
        pytest.param("hopper", 90, [(128, "e4m3"), (512, "e4m3"), (512, "wide")], id="hopper fp8 and 512"),
        pytest.param("triton", 80, [(64, "main"), (128, "main"), (40, "rare"), (64, "e4m3")], id="sm_80"),
        pytest.param("triton", 86, [(256, "main"), (256, "float32"), (512, "wide"), (128, "tall")], id="sm_86"),
        pytest.param(
            "triton", 86, [(128, "main"), (128, "float32"), (160, "rare free"), (320, "rare free")], id="small"
        ),
        pytest.param("hopper", 90, [(72, "main"), (96, "main"), (40, "main"), (128, "float16")], id="hopper chunks"),
        pytest.param("hopper", 90, [(64, "float32"), (128, "float32"), (320, "rare free")], id="hopper float32"),
        pytest.param("triton", 90, [(128, "main"), (128, "e4m3"), (32, "main windows")], id="sm_90"),
    ],
)
def test_kernels_fit(triton, backend, arch, cases):
    for name, cost in compile_all(launches, triton, backend, arch, cases).items():
        assert cost.shared_bytes <= CARDS[arch].shared_bytes, (name, cost)
        assert not cost.serialised_wgmma, (name, cost)
        known = (SPILLS | SPILLS_UNDER.get(release_of(triton), {})).get(name, 0)
        assert not (name.startswith(("main", "short")) and cost.spilled_bytes > known), (name, cost)


def tangent_launches(backend, arch, cases):
    for dim, kind in cases:
        problem = problem_of(backend, dim, kind)
        names = ("q", "k", "v", "out", "tq", "tk", "tv", "tout")
        strides = {name: meta(*problem.shape_of(name)).stride() for name in names}
        bias = BiasLayout((99, 1), False) if kind == "rare" else None
        (launch,) = sequence.forward(
            Operands(problem, tangent_plan(problem, CARDS[arch], plan(problem, CARDS[arch])), strides, bias)
        )
        yield f"{kind} {dim}", launch, arch


@pytest.mark.parametrize("triton", TRITONS)
@pytest.mark.parametrize(("backend", "arch", "spills"), [("triton", 80, 0), ("triton", 90, 0), ("hopper", 90, 72)])
def test_the_tangent_kernel_fits(triton, backend, arch, spills):
    (cost,) = compile_all(tangent_launches, triton, backend, arch, [(128, "main")]).values()
    assert cost.shared_bytes <= CARDS[arch].shared_bytes and cost.spilled_bytes <= spills, cost
    assert not cost.serialised_wgmma


def test_tangents_that_do_not_fit_go_to_the_reference():
    problem = problem_of(None, 512, "float32")
    assert [tangent_plan(problem, card, plan(problem, card)).backend for card in (A100, H100)] == [
        "reference",
        "triton",
    ]
    problem = problem_of("triton", 512, "float32")
    with pytest.raises(ValueError, match="their tangents do not fit"):
        tangent_plan(problem, A100, plan(problem, A100))
