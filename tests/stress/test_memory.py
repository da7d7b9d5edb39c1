"""No index leads outside a buffer, a failed allocation spoils nothing, and nothing piles up."""

import functools
import gc
import itertools
import random
import weakref

import pytest
import torch

import headway
from headway.runtime.launch import Launch
from headway.testing import patches
from tests.compiling import compiled_for
from tests.dense.harness import (
    DEVICE,
    GPU,
    HALF,
    KERNELS,
    draw,
    every_plain_kernel,
    ints,
)
from tests.dense.test_splits import split
from tests.latent.harness import BACKENDS as LATENT_BACKENDS
from tests.paged.harness import normal
from tests.stress.calls import CALLS, ON_HOPPER

WILD = [-(2**31), -70, -1, 0, 3, 64, 69, 71, 200, 2**31 - 1]


@pytest.fixture
def guarded():
    """Copies a tensor between guards of NaN, where outputs and scratch lie too. None may change during the test."""
    guards = patches.Guards()
    with patches.allocating(lambda x: guards.surround(x).zero_()):  # so that any NaN has come from a guard
        yield lambda x: torch.empty_like(x, memory_format=torch.contiguous_format).copy_(x)
    assert guards.overwritten() == 0


def wild(seed, *shape):
    return ints(*random.Random(seed).choices(WILD, k=torch.Size(shape).numel())).view(shape)


def assert_no_nan(*results):
    assert not any(x.isnan().any() for x in results)


@every_plain_kernel
@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("packed", [False, True])
def test_wild_lengths_offsets_and_boundaries(guarded, backend, packed, parts):
    problem = draw(1 if packed else 3, 70, heads=1, dim=32)
    q, k, v, dout = (guarded(x[0] if packed else x) for x in problem)
    # A packed call has no short backward.
    plan = split(parts, backend, *(draw(1, 300, heads=1, dim=32) if packed else problem)[:3])
    for seed in range(0, 500 if GPU else 5, 5):
        names = ["q_lengths", "kv_lengths", "q_offset"][2 * packed :] + ["cu_seqlens_q", "cu_seqlens_k"] * packed
        options = {name: guarded(wild(seed + i, 3 + name.startswith("cu"))) for i, name in enumerate(names)}
        options |= {"causal": True, "backend": backend, "plan": plan}
        out, lse = headway.functional.forward(q, k, v, **options)
        # Sequences that overlap leave each other's LSE, under which weights could overflow.
        assert_no_nan(out, lse, *headway.functional.backward(dout, q, k, v, out, lse.clamp(min=9), **options))


def assert_nan_only_where_keys_are_missing(results, missing):
    """Any other NaN has come from a guard."""
    assert_no_nan(*(x[~missing] for x in results))


def lacks_keys(lengths, table, pages, page_size):
    used = torch.arange(table.shape[1], device=DEVICE) * page_size < lengths[:, None]
    return (lengths > table.shape[1] * page_size) | (used & ((table < 0) | (table >= pages))).any(1)


@pytest.mark.usefixtures("unread_indices")
def test_wild_page_tables(guarded):
    q, k, v = (guarded(normal(*shape, 2, 32, dtype=HALF)) for shape in ((4, 2), (70, 16), (70, 16)))
    for seed in range(0, 300 if GPU else 6, 3):
        lengths, offsets, table = (guarded(wild(seed + i, *shape)) for i, shape in enumerate([(4,), (4,), (4, 9)]))
        options = {"block_table": table, "q_offset": offsets, "return_lse": True, "backend": "triton"}
        results = headway.paged_attention(q, k, v, lengths, **options)
        assert_nan_only_where_keys_are_missing(results, lacks_keys(lengths, table, 70, 16))


@pytest.mark.usefixtures("unread_indices")
def test_wild_bounds_over_pages(guarded):
    """The reference marks the same rows as spoilt, so any other NaN has come from a guard."""
    q, k, v, out = (guarded(normal(*shape, 2, 32, dtype=HALF)) for shape in ((70,), (70, 16), (70, 16), (70,)))
    lengths, table = guarded(ints(9, 0, 40, 70)), guarded(ints(*range(20)).view(4, 5))
    for seed in range(100 if GPU else 4):
        options = {"block_table": table, "cu_seqlens_q": guarded(wild(seed, 5))}
        headway.paged_attention(q, k, v, lengths, **options, out=out, backend="triton")
        expected = headway.paged_attention(q, k, v, lengths, **options, backend="reference")
        assert torch.equal(out.isnan(), expected.isnan()) and torch.equal(out == 0, expected == 0)


@pytest.mark.parametrize("kernel", LATENT_BACKENDS[:-1])
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.usefixtures("unread_indices")
def test_wild_latent_tables_starts_and_slots(guarded, kernel, format, paged):
    latents = normal(*(70, 2) if paged else (70,), 576, dtype=HALF)
    q, cache, scale = map(guarded, (normal(4, 1, 16, 576, dtype=HALF), *headway.quantize_latents(latents, format)))
    slots = ints(*(slot for slot in WILD if slot < 70))
    headway.append_latents(cache, normal(len(slots), 576, dtype=HALF), slots, cache_scale=scale, backend="triton")
    for seed in range(0, 200 if GPU else 2, 2):
        places = {"block_table": guarded(wild(seed, 4, 40))} if paged else {"kv_starts": guarded(wild(seed, 4))}
        options = {"scale": 0.04, "cache_scale": scale, "return_lse": True, "backend": kernel}
        lengths = guarded(wild(seed + 1, 4))
        table = places["block_table"] if paged else places["kv_starts"][:, None] + torch.arange(70, device=DEVICE)
        missing = lacks_keys(lengths, table, 70, 2 if paged else 1)
        results = headway.mla_decode(q, cache, lengths, **places, **options)
        assert_nan_only_where_keys_are_missing(results, missing)
        assert all(x[missing].isnan().all() for x in results)


@pytest.mark.parametrize("name", ["dense few queries", "latent fp8 16", "paged", "depth 8"])
def test_the_call_after_running_out_of_memory_is_right(name):
    call = CALLS[name](KERNELS[0] if GPU and name in ON_HOPPER else "triton")
    expected, allowed = call(), 0

    def allocate(granted, x):
        if next(granted) == allowed:
            raise torch.OutOfMemoryError
        return x

    while True:  # each of its allocations fails in turn
        try:
            with patches.allocating(functools.partial(allocate, itertools.count())):
                results = call()
            break
        except torch.OutOfMemoryError:
            allowed += 1
    assert allowed > 2 and all(map(torch.equal, results, expected))


def every_operator(n):
    """Calls on shapes that differ for each `n`. Returns their tensors."""
    batch, length = 1 + n % 7, 1 + n // 7
    q, latents, source = (
        torch.ones(batch, length, *rest, dtype=HALF, device=DEVICE) for rest in ((2, 64), (576,), (64,))
    )
    lengths, queries = torch.full((batch,), length, dtype=torch.int32, device=DEVICE), source.new_ones(2, 64)
    results = [
        headway.paged_attention(q[:, :1], q, q, lengths, backend="triton"),
        headway.mla_decode(latents[:, :1, None], latents, lengths, scale=1.0, backend=None if GPU else "triton"),
        headway.attention(q.requires_grad_(), q, q, kv_lengths=lengths),
        *headway.depth_attention([source.requires_grad_()] * 2, queries, backend="triton"),
    ]
    sum(x.sum() for x in results).backward()
    return [q, latents, source, lengths, queries, q.grad, source.grad, *results]


def unbounded_caches():
    caches = [x for x in gc.get_objects() if type(x) is type(functools.cache(int))]
    ours = [x for x in caches if x.__module__.startswith("headway")]
    return {x: x.cache_info().currsize for x in ours if x.cache_info().maxsize is None}


def test_new_shapes_fill_only_bounded_caches_and_keep_no_tensor(monkeypatch):
    variants = set()
    if not GPU:
        monkeypatch.setattr(Launch, "__call__", lambda launch, _: variants.add(compiled_for(launch)))
    before, count = unbounded_caches(), 10_000 if GPU else 300
    references = [weakref.ref(x) for n in range(count) for x in every_operator(n)]
    gc.collect()
    assert not any(reference() is not None for reference in references)
    assert len(variants) < 40  # each is compiled, and then has an entry in those caches
    assert before and all(size - before.get(cache, 0) < 40 for cache, size in unbounded_caches().items())
