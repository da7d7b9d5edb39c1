"""Plans for cards that need not be here, and what their kernels cost once compiled."""

import re

import pytest
import torch

from headway.decode.latent.launches import append_launch, decode_launches, scratch_size
from headway.decode.latent.plan import in_items, plan_decode
from headway.decode.latent.problem import describe, describe_append, describe_sparse
from headway.decode.latent.storage import View
from headway.runtime.build import build
from headway.runtime.card import A100, H100, RTX_3090
from tests.compiling import TRITONS, compile_all, release_of

E4M3 = torch.float8_e4m3fn
STORED = {"plain": (torch.bfloat16, 576), "fp8": (E4M3, 576), "mxfp4": (torch.uint8, 288)}


def view(dtype, *shape):
    return View(
        shape, torch.empty(shape, device="meta", dtype=torch.uint8).stride(), dtype, torch.device("cuda", 0), 16
    )


def storage(format, *leading):
    scales = {"plain": None, "fp8": view(torch.float32, 1), "mxfp4": view(torch.uint8, *leading, 18)}
    return (view(STORED[format][0], *leading, STORED[format][1]),), scales[format]


def problem(format="plain", page_size=64, heads=16, batch=4, length=8192, invariant=False, dtype=torch.bfloat16):
    """With no page size the cache is packed."""
    cache, scale = storage(format, *((batch * length // page_size, page_size) if page_size else (batch * length,)))
    each = view(torch.int32, batch)
    places = (view(torch.int32, batch, length // page_size), None) if page_size else (None, each)
    q, rough = (view(dtype, batch, 1, heads, 576),), dtype == E4M3
    return describe(q, cache, each, *places, scale, 1.0, 512, True, invariant, None, None, None, None, rough)


def sparse(size=656, width=576, caches=1, dtype=torch.bfloat16, beside=None):
    """DeepSeek's sparse attention, over tokens of so many bytes. `beside` is the format of a second cache."""
    cache = view(dtype, 99, 64, width) if size == 2 * width else view(torch.uint8, 99, 64, size)
    source = (cache,), view(torch.int32, 128, 2048), view(torch.int32, 128), None
    q, sinks = (view(dtype, 128, 64, width),), view(torch.float32, 64)
    sources = (source,) * caches
    if beside:
        parts, scale = storage(beside, 99, 64)
        sources += ((parts, *source[1:3], scale),)
    return describe_sparse(q, sources, sinks, 128, 1.0, 512, keys_only=caches > 1)


def packed(tokens=128, heads=8, sequences=4, backend="triton"):
    q, each, table = (
        (view(torch.bfloat16, tokens, heads, 576),),
        view(torch.int32, sequences),
        view(torch.int32, sequences, 99),
    )
    more = view(torch.int32, sequences + 1), None, view(torch.bfloat16, heads)
    return in_items(
        describe(q, storage("plain", 99, 64)[0], each, table, None, None, 1.0, 512, True, False, *more), backend
    )


def scratch(backend, **options):
    call = problem(**options)
    return scratch_size(call, plan_decode(call, H100, backend))


@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize("invariant", [False, True])
def test_scratch_does_not_grow_with_length(backend, invariant):
    sizes = {scratch(backend, length=length, invariant=invariant) for length in (2**13, 2**17, 2**22)}
    assert len(sizes) == 1 and 2 * sizes.pop() < 10 << 20


def test_new_lengths_and_batch_sizes_compile_little():
    calls = [problem(batch=batch, length=length) for batch in (1, 3, 64, 65, 999) for length in (64, 2**20)]
    variants = [decode_launches(call, plan_decode(call, H100, "hopper"))[0].variant for call in calls]
    assert len({variant._replace(kernel=None) for variant in variants}) == 2


def test_a_packed_call_s_scratch_does_not_grow_with_its_tokens():
    calls = [packed(tokens) for tokens in (512, 2**16)]
    assert all(2 * scratch_size(call, plan_decode(call, H100, "triton")) < 10 << 20 for call in calls)


@pytest.mark.parametrize(
    ("options", "runs", "spare"),
    [({"batch": 32}, 128, 12), ({"batch": 4}, 132, 0), ({"length": 1024}, 64, 0), ({"batch": 32, "heads": 64}, 128, 0)],
)
def test_the_merge_has_spare_programs_only_for_a_few_idle_sms(options, runs, spare):
    call = problem(**options)
    decode, merge = decode_launches(call, plan_decode(call, H100, "hopper"))
    assert (decode.grid[0], merge.grid[0]) == (runs, runs + spare)


def launches():
    for name, backend, card, arch, options in [
        ("narrow plain", "hopper", H100, 90, {"page_size": 1}),
        ("narrow fp8", "hopper", H100, 90, {"format": "fp8", "batch": 256}),
        ("narrow mxfp4", "hopper", H100, 90, {"format": "mxfp4", "page_size": None, "invariant": True}),
        ("wide plain", "hopper", H100, 90, {"heads": 128}),
        ("wide plain alone", "hopper", H100, 90, {"heads": 64, "batch": 256, "page_size": None}),
        ("wide plain gathered", "hopper", H100, 90, {"heads": 128, "page_size": 16}),
        ("wide fp8", "hopper", H100, 90, {"format": "fp8", "heads": 128}),
        ("wide in fp8", "hopper", H100, 90, {"format": "fp8", "heads": 128, "dtype": E4M3}),
        ("wide in fp8 gathered", "hopper", H100, 90, {"format": "fp8", "heads": 64, "page_size": 1, "dtype": E4M3}),
        ("wide mxfp4 to fp16", "hopper", H100, 90, {"format": "mxfp4", "heads": 128, "dtype": torch.float16}),
        ("portable plain", "triton", A100, 80, {}),
        ("portable fp8", "triton", RTX_3090, 80, {"format": "fp8"}),
        ("portable mxfp4 gfx942", "triton", A100, "gfx942", {"format": "mxfp4", "page_size": None}),
        ("portable fp8 gfx950", "triton", A100, "gfx950", {"format": "fp8", "page_size": None}),
    ]:
        call = problem(**options)
        decode, merge = decode_launches(call, plan_decode(call, card, backend))
        if arch == 80:
            ptx = build(decode.variant, arch).asm["ptx"]
            assert not re.search(r"ld\.global\.[bu](8|16)", ptx), f"{name}: the cache is read one value at a time"
        yield name, decode, arch
        if not re.search("fp8|gathered|alone", name):  # the merge depends on neither format nor loader
            yield f"{name} merge", merge, arch
    for name, call, card, kernels in [
        ("sparse fp8_blocks", sparse(), H100, 1),
        ("sparse fp8_v4 twice", sparse(584, 512, 2), RTX_3090, 2),
        ("sparse fp8_blocks beside mxfp4", sparse(beside="mxfp4"), RTX_3090, 1),
        ("packed", packed(), A100, 1),
    ]:
        steps = decode_launches(call, plan_decode(call, card, "triton"))[-2:][:kernels]
        yield from zip((name, f"{name} merge"), steps, [card.arch // 10 * 10] * 2, strict=False)
    for name, call in [
        ("fp8_blocks", sparse()),
        ("plain", sparse(1152)),
        ("no rotary part", sparse(1024, 512)),
        ("items", packed(backend="hopper")),
    ]:
        *_, decode, merge = decode_launches(call, plan_decode(call, H100, "hopper"))
        yield f"wide by token {name}", decode, 90
        if name in ("plain", "items"):
            yield f"wide by token {name} merge", merge, 90
    appending = describe_append(
        (view(torch.uint8, 9, 64, 656),), (view(torch.bfloat16, 5, 576),), view(torch.int64, 5), None
    )
    yield "append fp8_blocks", append_launch(appending), 90
    for format, arch in (("fp8", 80), ("mxfp4", 90), ("mxfp4", "gfx942"), ("fp8", "gfx950")):
        cache, scale = storage(format, 9, 64)
        appending = describe_append(cache, (view(torch.bfloat16, 5, 576),), view(torch.int64, 5), scale)
        yield f"append {format} {arch}", append_launch(appending), arch


# Known spills, in bytes. Under Triton 3.6 the Hopper ones are outside the loop over tiles. The portable kernel holds
# all of q.
SPILLS = {"narrow mxfp4": 64, "portable plain": 128, "portable fp8": 512}
SPILLS |= {"sparse fp8_blocks": 160, "sparse fp8_v4 twice": 256, "sparse fp8_blocks beside mxfp4": 208, "packed": 128}
SPILLS |= {"wide fp8": 16, "wide in fp8 gathered": 8, "wide mxfp4 to fp16": 24, "wide by token fp8_blocks": 8}
# Those of single Triton releases.
SPILLS_UNDER = {
    "3.6": {"wide plain alone": 8, "wide plain gathered": 4},
    "3.8": {"narrow plain merge": 32, "wide plain merge": 32, "wide plain gathered": 4}
    | {"wide fp8": 56, "wide in fp8": 56, "wide in fp8 gathered": 40},
    "3.9": {"wide plain": 48, "wide plain alone": 28, "wide plain gathered": 80, "wide fp8": 180, "wide in fp8": 56}
    | {"wide in fp8 gathered": 112, "wide mxfp4 to fp16": 88, "wide by token fp8_blocks": 44, "wide by token plain": 68}
    | {"wide by token no rotary part": 56, "wide by token items": 60},
}


@pytest.mark.parametrize("triton", TRITONS)
def test_every_kernel_compiles_and_fits(triton):
    known = SPILLS | SPILLS_UNDER.get(release_of(triton), {})
    for name, cost in compile_all(launches, triton).items():
        if cost is not None:
            card = H100 if name.startswith(("narrow", "wide")) else RTX_3090
            assert cost.shared_bytes <= card.shared_bytes, (name, cost)
            assert not cost.serialised_wgmma and cost.spilled_bytes <= known.get(name, 0), (name, cost)
