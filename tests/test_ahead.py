"""Kernels are compiled side by side, and before they are needed."""

import random
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch

import headway
from headway.call.arguments import named_settings
from headway.call.problem import describe
from headway.call.strides import padded_strides
from headway.decode.paged import ops as paged
from headway.dense import ahead as dense
from headway.dense import sequence
from headway.dense.launch.operands import Operands
from headway.dense.plan.planner import plan
from headway.runtime import ahead, launch
from headway.runtime.build import build
from headway.runtime.card import A100, H100, RTX_3090
from tests.compiling import TRITONS, compile_all, compiled_for
from tests.paged.harness import draw
from tests.paged.test_plans import problem


def kernels_of(launches):
    return {x.variant if torch.cuda.is_available() else compiled_for(x) for x in launches}


@pytest.mark.parametrize("card", [H100, A100, RTX_3090])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        {},
        {"dim": 64, "cache": torch.float8_e4m3fn},
        {"dim": 64, "page_size": None},
        {"page_size": None},
        {"dim": 512},
        {"invariant": True},
    ],
)
def test_one_paged_call_foresees_every_size(card, packed, kind):
    dice, small = random.Random(0), problem(batch=1, length=16, tokens=int(packed), **kind)
    foreseen, needed = kernels_of(paged.resized(small, card)), set()
    for _ in range(150):
        batch, queries, pages = (int(2 ** dice.uniform(0, bits)) for bits in (9, dice.choice([0, 5, 11]), 14))
        sizes = {"queries": queries}
        if packed:
            sizes = {"tokens": dice.randint(1, batch * queries), "hint": dice.choice([None, queries])}
        call = problem(batch=batch, length=16 * pages, **sizes, **kind)
        needed |= kernels_of(paged.steps_on(call, card).launches)
    assert needed <= foreseen and len(foreseen) <= 29


def dense_call(card, batch, rows, keys, dim, packed=False, kv_heads=12, **options):
    shapes = (batch, rows, 12, dim), (batch, keys, kv_heads, dim)
    q, k = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    packing = None
    if packed:
        bounds = torch.empty(batch + 1, dtype=torch.int32, device="meta")
        q, k, packing = q.flatten(0, 1), k.flatten(0, 1), (bounds, bounds, rows, keys)
    call = describe(q, k, k, *named_settings(k, options, packing))
    return Operands(call, plan(call, card), {name: padded_strides(call, name) for name in ("q", "k", "v", "out")})


@pytest.mark.parametrize(("card", "dim"), [(H100, 64), (H100, 80), (H100, 128), (H100, 256), (A100, 64)])
@pytest.mark.parametrize("kind", [{}, {"kv_heads": 3}, {"packed": True}, {"packed": True, "causal": True}])
@pytest.mark.parametrize("cross", [False, True])
def test_one_dense_call_foresees_every_size(card, dim, kind, cross):
    dice = random.Random(0)
    foreseen = kernels_of(dense.resized(dense_call(card, 1, 16, 16 + cross, dim, **kind), card))
    for _ in range(100):
        batch, rows, keys = (int(2 ** dice.uniform(0, bits)) for bits in (7, 15, 15))
        call = dense_call(card, batch, rows, keys if cross else rows, dim, **kind)
        assert kernels_of(sequence.forward(call)) <= foreseen, call.plan.forward
    assert len(foreseen) <= 32


def variants(launches):
    return {x.variant for x in launches}


def dense_launches():
    """This runs where the kernels are compiled, and so can tell their variants."""
    for options in ({}, {"causal": True, "softcap": 3.0}):
        call = dense_call(H100, 2, 4096, 4096, 128, **options)
        strides = {f"d{name}": (1 << 24, 128, 1 << 20, 1) for name in call.strides} | call.strides
        assert variants(dense.backward(call)) == variants(sequence.backward(Operands(call.problem, call.plan, strides)))

    small = [x for x in dense.backward(call) if not x.kernel.is_gluon() or "sums" in x.kernel.__name__]
    filters = list(warnings.filters)
    ahead.build_all([x.variant for x in small], 90)
    assert build.cache_info().currsize == len(small) > 1 and warnings.filters == filters
    for i, each in enumerate(small):
        yield str(i), each, 90


@pytest.mark.parametrize("triton", TRITONS)
def test_a_dense_call_foresees_its_backward(triton):
    assert compile_all(dense_launches, triton)


@pytest.fixture
def built(monkeypatch):
    """A card on which launches are names, and nothing runs. The list has each name that was compiled, and where."""
    built = {}

    def note(variant, arch):
        if variant == "broken":
            raise RuntimeError("it does not compile")
        built.setdefault(variant, threading.current_thread())

    monkeypatch.setattr(ahead, "_tried", set())
    monkeypatch.setattr(ahead, "sound_binary", lambda _: None)
    for module in (ahead, launch):
        monkeypatch.setattr(module, "build", note)
    monkeypatch.setattr(launch, "interpreting", lambda: False)
    monkeypatch.setattr(launch, "_is_direct", lambda: False)
    monkeypatch.setattr(launch, "card_of", lambda _: H100)
    return built


class Named(SimpleNamespace):
    device, grid = torch.device("cuda", 0), (1,)

    def __call__(self, buffers):
        pass


def chain_of(own, resized, backward):
    def named(names):
        return [Named(variant=name) for name in names]

    return launch.Chain(named(own), ["x"], lambda: named(resized), lambda: named(backward))


@pytest.mark.parametrize("training", [False, True])
def test_the_backward_is_compiled_beside_a_forward_that_needs_one(built, training):
    chain_of(["forward", "combine"], ["other"], ["backward", "broken"])([torch.zeros(1, requires_grad=training)])
    assert set(built) == {"forward", "combine", *["backward"] * training}
    assert threading.current_thread() not in built.values()


def test_precompile_reaches_a_call_that_has_run_before(built):
    chain, buffers = chain_of(["forward", "combine"], ["short", "long"], []), [torch.zeros(1)]
    chain(buffers)
    with headway.precompile():
        chain(buffers)
    chain_of(["forward"], ["too late"], [])(buffers)
    assert set(built) == {"forward", "combine", "short", "long"}


def test_precompile_raises_what_a_server_would_meet_later(built):
    with pytest.raises(RuntimeError, match="it does not compile"), headway.precompile():
        chain_of(["forward"], ["broken"], [])([torch.zeros(1)])
    assert not ahead.blocks.open


@pytest.mark.gpu
def test_after_precompile_no_batch_compiles():
    with headway.precompile():
        draw([1], queries=[1], dim=16).check("triton")
    before = build.cache_info().misses
    for lengths, queries in (([5000], [1]), ([900] * 70, [1] * 69 + [300]), ([4000, 9], [12, 2])):
        draw(lengths, queries=queries, dim=16).check("triton")
    assert build.cache_info().misses == before
