"""Plans for cards that need not be here, and what their kernels cost once compiled."""

import math
import re

import pytest
import torch

from headway.call.arguments import Options
from headway.decode.paged.kernels.items import list_batch
from headway.decode.paged.launches import steps_for
from headway.decode.paged.ops import steps_on
from headway.decode.paged.plan import plan_for
from headway.decode.paged.problem import describe
from headway.runtime.build import build
from headway.runtime.card import A100, H100, RTX_3090
from headway.runtime.tensors import Meta
from tests.compiling import TRITONS, compile_all, release_of


def meta(dtype, *shape):
    return Meta(
        shape, dtype, torch.device("cuda", 0), torch.empty(shape, device="meta", dtype=torch.uint8).stride(), True
    )


def problem(
    q=torch.bfloat16, cache=None, dim=128, page_size=16, batch=4, queries=1, length=8192, options=False, **serving
):
    """32 heads over 8. With no page size there is no table, and with a number of `tokens` the call is packed."""
    each, by_head, size = meta(torch.int32, batch), meta(torch.float32, 32), page_size or length
    stored = meta(cache or q, batch * length // size, size, 8, dim)
    tensors = {"q": meta(q, batch, queries, 32, dim), "k_cache": stored, "v_cache": stored, "kv_lengths": each}
    if page_size:
        tensors["block_table"] = meta(torch.int32, batch, length // size)
    if cache:
        tensors |= dict.fromkeys(("k_descale", "v_descale"), meta(torch.float32))
    if options:
        tensors |= {"q_offset": each, "q_lengths": each, "alibi_slopes": by_head, "sinks": by_head}
    if tokens := serving.get("tokens"):
        tensors |= {"q": meta(q, tokens, 32, dim), "cu_seqlens_q": meta(torch.int32, batch + 1)}
    if drafts := serving.get("drafts"):
        tensors["draft_mask"] = meta(torch.bool, batch, drafts, drafts)
    settings = Options("bshd", None, 0, None, max_seqlen_q=serving.get("hint"), softcap=30.0 if options else None)
    return describe(tensors, settings._replace(output_only=q.itemsize == 1), serving.get("invariant", False))


def scratch_bytes(call):
    return sum(4 * math.prod(x.shape) for x in steps_for(call, plan_for(call, H100)).scratch.values())


def test_scratch_grows_with_neither_length_nor_batch():
    calls = [problem(batch=batch, length=length) for batch in (1, 256) for length in (2**13, 2**22)]
    sizes = [scratch_bytes(call) for call in calls]
    longer = problem(batch=1, length=2**16)
    assert sizes[1] == scratch_bytes(longer) and sizes[2] == sizes[3]
    assert max(sizes) < 2 << 20


def test_a_mixed_batchs_scratch_does_not_grow_with_the_table():
    sizes = {scratch_bytes(problem(batch=256, tokens=8192, length=length)) for length in (2**13, 2**22)}
    assert len(sizes) == 1 and max(sizes) < 20 << 20


def test_an_invariant_call_has_one_cut():
    shapes = [{"batch": 1}, {"queries": 2048, "length": 128}, {"batch": 300, "tokens": 300, "hint": 1}]
    (cut,) = {plan_for(problem(**shape, invariant=True), H100).cut for shape in shapes}
    assert not cut.split


@pytest.mark.parametrize(
    ("shape", "split"),
    [
        ({"batch": 1, "length": 1024}, True),
        ({"batch": 256, "length": 32768}, True),
        ({"batch": 64, "length": 1024}, False),
        ({"batch": 1, "length": 128}, False),
        ({"batch": 2, "queries": 2048}, False),
    ],
)
def test_keys_are_split_where_that_fills_the_card_or_evens_the_work(shape, split):
    plan = plan_for(problem(**shape), H100)
    assert plan.cut.split == split
    assert not split or 0.95 * H100.sms <= plan.strips * plan.runs <= plan.resident * H100.sms


def test_packed_decodes_take_no_more_launches_than_others():
    packed, plain = (steps_on(problem(batch=16, **x), H100).launches for x in ({"tokens": 16, "hint": 1}, {}))
    assert [x.kernel for x in packed] == [x.kernel for x in plain]


KERNELS = {
    "bf16": (H100, {"dim": 64}),
    "fp8": (H100, {"cache": torch.float8_e4m3fn, "page_size": 1}),
    "many queries": (H100, {"queries": 2048, "page_size": None}),
    "every option": (A100, {"options": True, "dim": 64}),
    "mixed": (H100, {"batch": 64, "tokens": 2048}),
    "mixed fp8": (A100, {"batch": 64, "tokens": 2048, "cache": torch.float8_e4m3fn}),
    "decodes": (H100, {"batch": 16, "tokens": 16, "hint": 1}),
    "narrow decodes": (H100, {"batch": 16, "tokens": 16, "hint": 1, "dim": 64}),
    "wide decodes": (H100, {"dim": 256}),
    "decodes on a small card": (RTX_3090, {}),
    "wide decodes on a small card": (RTX_3090, {"dim": 256}),
    "drafts": (H100, {"tokens": 16, "hint": 4, "drafts": 4, "options": True}),
    "invariant": (H100, {"tokens": 4, "invariant": True}),
    "head size 512": (RTX_3090, {"dim": 512}),
}
# In bytes. No kernel spills under Triton 3.6 or 3.7. These take every register.
SPILLS = {"3.8": {"mixed fp8": 80}, "3.9": {"mixed": 16, "mixed fp8": 12, "drafts": 8}}


def launches():
    """This runs where the kernels are compiled, so it checks their variants and their PTX too."""
    calls = [problem(batch=batch, length=length) for batch in (1, 3, 64, 999) for length in (16, 1024, 2**20)]
    variants = {launch.variant for call in calls for launch in steps_for(call, plan_for(call, H100)).launches}
    assert len(variants) == 6, "new lengths and batch sizes compile more than three decoding kernels and three merges"
    for name, (card, shape) in KERNELS.items():
        call = problem(**shape)
        steps = steps_for(call, plan_for(call, card)).launches
        decode, *merge = [x for x in steps if x.kernel is not list_batch]
        ptx = build(decode.variant, card.arch).asm["ptx"]
        stored = call.tensor("k_cache").dtype.itemsize * 2 * call.dim * plan_for(call, card).cut.keys
        copies = len(re.findall(r"cp\.async\.cg\.shared\.global[^;]*\], (?:0x10|16)\b", ptx))
        if not decode.kernel.is_gluon():  # which leaves none of this to the compiler
            assert copies * 16 * 128 == 3 * stored, f"{name}: K and V are not copied by 16 bytes, two tiles ahead"
            assert re.search(r"cp\.async\.wait_group\s+[1-9]", ptx), f"{name}: no copy stays in flight"
        yield name, decode, card.arch
        if name in ("bf16", "every option", "mixed", "decodes"):
            ptx = build(merge[0].variant, card.arch).asm["ptx"]
            assert "ld.global.v4" in ptx, f"{name}: the splits are not read 16 bytes at a time"
            yield f"{name}: merge", merge[0], card.arch
        if name == "mixed":
            yield f"{name}: listing", steps[0], card.arch


@pytest.mark.parametrize("triton", TRITONS)
def test_kernels_compile_and_fit(triton):
    for name, cost in compile_all(launches, triton).items():
        (card, shape), spills = KERNELS[name.partition(":")[0]], SPILLS.get(release_of(triton), {}).get(name, 0)
        resident = plan_for(problem(**shape), card).resident
        assert resident * (cost.shared_bytes + 1024) <= card.shared_bytes + 1024, (name, cost)
        assert not cost.serialised_wgmma and cost.spilled_bytes <= spills, (name, cost)


FOR_PROMPTS = {
    "hopper": (H100, {}),
    "hopper fp8": (H100, {"cache": torch.float8_e4m3fn}),
    "hopper fp8 q": (H100, {"q": torch.float8_e4m3fn}),
    "hopper fp8 q 64": (H100, {"q": torch.float8_e4m3fn, "dim": 64, "tokens": 512}),
    "hopper fp8 q 64 in three groups": (H100, {"q": torch.float8_e4m3fn, "dim": 64}),
    "hopper fp8 q 256": (H100, {"q": torch.float8_e4m3fn, "dim": 256}),
    "hopper 64 in three groups": (H100, {"dim": 64}),
    "hopper invariant": (H100, {"invariant": True}),
    "hopper 256 with options": (H100, {"dim": 256, "options": True}),
    "ampere": (A100, {}),
    "ampere drafts": (A100, {"hint": 32}),
    "ampere 64": (RTX_3090, {"dim": 64}),
    "ampere 256 with options": (RTX_3090, {"dim": 256, "options": True, "q": torch.float16}),
}
# In bytes. Triton 3.8 spills more than the other releases.
PROMPT_SPILLS = {"ampere: ampere_paged": 48, "ampere 64: ampere_paged": 68}
PROMPT_SPILLS |= {"ampere drafts: ampere_paged": 76, "hopper fp8 q 256: hopper_paged": 192}
PROMPT_SPILLS |= {"hopper fp8 q: hopper_paged": 24}  # as the partitions start, and outside their loops over keys
UNDER_3_8 = {"hopper fp8 q: hopper_paged": 8, "ampere: ampere_paged": 120, "ampere 64: ampere_paged": 128}
UNDER_3_8 |= {"ampere drafts: ampere_paged": 144, "hopper fp8 q 256: hopper_paged": 160}
# These are outside the loops over keys.
THREE_GROUPS = {"hopper 64 in three groups: hopper_paged": 48, "hopper fp8 q 64 in three groups: hopper_paged": 56}


@pytest.mark.parametrize(
    ("shape", "rows", "keys"),
    [
        ({"dim": 64}, 192, 64),
        ({"dim": 64, "tokens": 512}, 128, 64),
        ({"dim": 64, "tokens": 1, "invariant": True}, 192, 64),
        ({"dim": 64, "page_size": 128}, 192, 64),
        ({"dim": 64, "page_size": 128, "batch": 64}, 128, 128),
        ({"dim": 64, "page_size": 1}, 128, 64),
        ({"page_size": 128}, 128, 128),
        ({"page_size": 128, "batch": 64}, 128, 64),
        ({"page_size": 128, "batch": 64, "invariant": True}, 128, 128),
    ],
    ids=str,
)
def test_the_tiles_for_prompts_follow_the_mix(shape, rows, keys):
    cut = steps_on(problem(**{"tokens": 2048} | shape), H100).launches[0].args[-1]
    assert (cut.rows, cut.keys) == (rows, keys)


def prompt_launches():
    for name, (card, shape) in FOR_PROMPTS.items():
        for launch in steps_on(problem(**{"batch": 64, "tokens": 2048} | shape), card).launches:
            assert launch.kernel.__name__ != "paged_decode"
            if launch.kernel.is_gluon() or name in ("hopper", "hopper invariant"):
                yield f"{name}: {launch.kernel.__name__}", launch, card.arch


@pytest.mark.parametrize("triton", TRITONS)
def test_the_kernels_for_prompts_compile_and_fit(triton):
    known = THREE_GROUPS | (UNDER_3_8 if release_of(triton) == "3.8" else PROMPT_SPILLS)
    for name, cost in compile_all(prompt_launches, triton).items():
        card, shape = FOR_PROMPTS[name.partition(":")[0]]
        assert cost.shared_bytes <= card.shared_bytes and not cost.serialised_wgmma, (name, cost)
        assert "options" in shape or cost.spilled_bytes <= known.get(name, 0), (name, cost)
