"""Allocate and launch, as operators that `torch.compile` can see.

Whatever follows from shapes, strides and options alone is worked out on the first such call, and kept.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.call.arguments import INTS
from headway.call.checks import check_meta, meta
from headway.call.pages import count_keys
from headway.decode.latent import launches, plan, reference
from headway.decode.latent.problem import (
    PREFIXES,
    Appending,
    Problem,
    describe,
    describe_append,
    describe_sparse,
    result_dtype,
)
from headway.decode.latent.reference import Source
from headway.decode.latent.storage import check_pair, view_of
from headway.runtime.backends import choose
from headway.runtime.launch import Launch, can_build
from headway.runtime.operator import define_operator
from headway.runtime.private_torch import assert_on_device, is_fake
from headway.runtime.tensors import materialised

Results = tuple[Tensor, Tensor]


class Prepared(NamedTuple):
    """With no launches, the reference serves the call. The kernels may need a copy of q, in the dtype `copy_q`."""

    problem: Problem
    launches: tuple[Launch, ...] = ()
    scratch: int = 0
    copy_q: torch.dtype | None = None
    items: int = 0


@functools.lru_cache(4096)
def _prepare(backend: str | None, describer: Callable[..., Problem], *arguments: Any) -> Prepared:
    problem = describer(*arguments)
    chosen = choose("latents", backend, plan.KERNELS, problem.device, functools.partial(plan.refusal, problem))
    if chosen is None or problem.batch * problem.rows == 0:
        return Prepared(problem)
    work = plan.in_items(problem, chosen[0])
    how = plan.plan_decode(work, chosen[1], chosen[0])
    if problem.fp8_q and not how.cut.in_fp8:
        return Prepared(problem, copy_q=problem.dtype)
    steps = functools.partial(launches.decode_launches, work, how)
    if backend is None and chosen[0] == "hopper" and not can_build(steps):
        return _prepare("triton", describer, *arguments)
    copy_q = None if problem.q_in_rows else problem.q[0].dtype
    return Prepared(problem, steps(), launches.scratch_size(work, how), copy_q, launches.items_size(work))


def _dense_rows(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.ndim == 0 or x.stride(-1) == 1 else x.contiguous()


def _dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else materialised(x).contiguous()


def _bytes(x: Tensor | None) -> Tensor | None:
    """Triton has no types for fp4 and E8M0, nor for e4m3 on every GPU."""
    return x.view(torch.uint8) if x is not None and x.itemsize == 1 and x.dtype != torch.uint8 else x


def _cache_buffers(cache: Sequence[Tensor], scale: Tensor | None) -> dict[str, Tensor | None]:
    return dict(zip(("cache_scale", "cache", "cache_rope"), map(_bytes, (scale, *cache)), strict=False))


def _allocate(q: Tensor, v_dim: int, out: Tensor | None = None, keys_only: bool = False) -> Results:
    """The LSE has q's heads before its last axis of tokens."""
    *outer, heads, _ = q.shape
    dtype, device = result_dtype(q.dtype), q.device
    if out is None:
        out = torch.empty((*outer, heads, v_dim), dtype=dtype, device=device)
    outer.insert(-1, heads)
    lse = (2, *outer) if keys_only else outer
    return out, torch.empty(lse, dtype=torch.float64 if dtype == torch.float64 else torch.float32, device=device)


def _filled(results: Results, values: Results) -> Results:
    return results[0].copy_(values[0].view_as(results[0])), results[1].copy_(values[1].view_as(results[1]))


def _launch(call: Prepared, q: Sequence[Tensor], results: Results, buffers: dict[str, Tensor | None]) -> Results:
    out, lse = results
    # The allocator keeps each stream's blocks apart, and a graph's in a pool of its own: no two calls share these.
    parts = torch.empty(call.scratch, dtype=out.dtype, device=out.device)
    buffers |= {"q": _bytes(q[0]), "q_rope": _bytes(q[-1]), "out": out, "lse": lse, "parts": parts}
    if call.items:
        buffers["items"] = torch.empty(call.items, dtype=torch.int32, device=out.device)
    for launch in call.launches:
        launch(buffers)
    return results


def _decode(
    q: Sequence[Tensor],
    cache: Sequence[Tensor],
    lengths: Tensor,
    table: Tensor | None,
    starts: Tensor | None,
    cache_scale: Tensor | None,
    scale: float,
    v_dim: int,
    causal: bool,
    batch_invariant: bool,
    backend: str | None,
    bounds: Tensor | None = None,
    max_queries: int | None = None,
    sinks: Tensor | None = None,
    q_descale: Tensor | None = None,
    output_only: bool = False,
    *,
    out: Tensor | None = None,
) -> Results:
    """Any `out` has been checked, and is contiguous and aligned."""
    q, cache = [materialised(part) for part in q], [materialised(part) for part in cache]
    lengths, table, starts = lengths.contiguous(), _dense_rows(table), _dense_rows(starts)
    options: tuple[Any, ...] = (scale, v_dim, causal, batch_invariant)
    if bounds is not None or max_queries is not None or sinks is not None or q[0].itemsize == 1:
        bounds, sinks, q_descale = _dense(bounds), _dense(sinks), _dense(q_descale)
        options += (view_of(bounds), max_queries, view_of(sinks), view_of(q_descale), output_only)
    views = tuple(map(view_of, cache)), view_of(lengths), view_of(table), view_of(starts), view_of(cache_scale)
    call = _prepare(backend, describe, tuple(map(view_of, q)), *views, *options)
    places = starts if table is None else table
    if lengths.is_cpu and call.problem.rows > 0:
        reference.check_keys(call.problem, lengths, places, bounds)
    results = _allocate(q[0], v_dim, out)
    if call.copy_q:
        q = [part.to(call.copy_q, memory_format=torch.contiguous_format, copy=True) for part in q]
        call = _prepare(backend, describe, tuple(map(view_of, q)), *views, *options)
    if not call.launches:
        q = [part.float() * (1 if q_descale is None else q_descale) for part in q] if call.problem.fp8_q else q
        return _filled(results, reference.decode(call.problem, q, cache, lengths, places, cache_scale, bounds, sinks))
    buffers = _cache_buffers(cache, cache_scale)
    buffers |= {"kv_lengths": lengths, "places": places, "cu_seqlens_q": bounds, "sinks": sinks, "q_descale": q_descale}
    return _launch(call, q, results, buffers)


def _by_token(prefix: str, source: Source, q: Tensor) -> Source:
    """With its lists checked, and on one axis of tokens."""
    (cache, indices, counts, cache_scale), tokens = source, q.shape[:-2]
    check_meta(f"{prefix}indices", meta("indices", indices), (*tokens, "top_k"), (torch.int32,), q.device, "q")
    if counts is not None:
        check_meta(f"{prefix}counts", meta("counts", counts), tokens, INTS, q.device, "q")
        counts = materialised(counts).contiguous().view(-1)
    indices = materialised(indices).reshape(tokens.numel(), indices.shape[-1])
    indices = indices if indices.stride(1) == 1 else indices.contiguous()
    return Source([materialised(part) for part in cache], indices, counts, cache_scale)


def _sparse(q: Sequence[Tensor], *arguments: Any, out: Tensor | None = None) -> Results:
    """`arguments` are the fields of two sources, the sinks, and then the options."""
    sinks, scale, v_dim, batch_invariant, keys_only, backend = arguments[8:]
    check_pair("q", tuple(view for part in q if (view := view_of(part))))
    if q[0].ndim < 2:
        raise ValueError(f"q must be [..., heads, width], got {tuple(q[0].shape)}")
    given = zip(PREFIXES, (Source(*arguments[:4]), Source(*arguments[4:8])), strict=True)
    sources, sinks = [_by_token(prefix, x, q[0]) for prefix, x in given if x.cache], _dense(sinks)
    tokens = q[0].shape[:-2]
    flat = [materialised(part).reshape(tokens.numel(), *part.shape[-2:]) for part in q]
    views = tuple((tuple(map(view_of, x.cache)), *map(view_of, x[1:])) for x in sources)
    options = (views, view_of(sinks), tokens[-1] if tokens else 1, scale, v_dim, batch_invariant, keys_only)
    call = _prepare(backend, describe_sparse, tuple(map(view_of, flat)), *options)
    if q[0].is_cpu:
        reference.check_slots(call.problem, sources)
    results = _allocate(q[0], v_dim, out, keys_only)
    if not call.launches:
        return _filled(results, reference.sparse(call.problem, flat, sources, sinks))
    if call.copy_q:
        flat = [part.clone(memory_format=torch.contiguous_format) for part in flat]
        call = _prepare(backend, describe_sparse, tuple(map(view_of, flat)), *options)
    buffers = {"sinks": sinks}
    for prefix, (cache, indices, counts, cache_scale) in zip(PREFIXES, sources, strict=False):
        own = _cache_buffers(cache, cache_scale) | {"indices": indices, "counts": counts}
        buffers |= {prefix + name: x for name, x in own.items()}
    return _launch(call, flat, results, buffers)


@functools.lru_cache(4096)
def _prepare_append(backend: str | None, *views: Any) -> tuple[Appending, Launch | None]:
    problem = describe_append(*views)
    chosen = choose("latents", backend, ["triton"], problem.device, lambda card, _: plan.append_refusal(problem, card))
    return problem, None if chosen is None else launches.append_launch(problem)


def _append(
    first: Tensor, rope: Tensor | None, new: list[Tensor], slots: Tensor, cache_scale: Tensor | None, backend: Any
) -> None:
    cache = [first] if rope is None else [first, rope]
    if cache[0].is_neg() or cache[-1].is_neg():
        raise ValueError("cache must hold its own values to be written in place, but it is a lazily negated view")
    new = [materialised(part if part.ndim == 0 or part.stride(-1) == 1 else part.contiguous()) for part in new]
    slots = slots.contiguous()
    views = tuple(map(view_of, cache)), tuple(map(view_of, new)), view_of(slots), view_of(cache_scale)
    problem, launch = _prepare_append(backend, *views)
    room = problem.storage.pages * problem.storage.page_size
    if problem.tokens == 0:
        return
    if slots.is_cpu and (last := int(slots.max())) >= room:
        raise IndexError(f"slots holds {last}, but cache has {room} slots")
    if room == 0:
        assert_on_device((slots < 0).all(), "append_latents: one of slots lies past the end of cache")
        return
    if launch is None:
        reference.append(problem.storage, cache, new, slots, cache_scale)
    else:
        launch(_cache_buffers(cache, cache_scale) | {"new": new[0], "new_rope": new[-1], "slots": slots})
    # Autograd must learn of the write, if it has saved the cache for a backward.
    written = (*cache, cache_scale) if cache_scale is not None and problem.storage.format == "mxfp4" else cache
    torch.autograd.graph.increment_version(written)


def _flops(q: Sequence[Tensor], cache: Sequence[Tensor], lengths: Tensor, table: Any, *rest: Any) -> int:
    """As in PyTorch's own count for attention, a mask saves nothing."""
    capacity = cache[0].shape[-2] * (1 if table is None else table.shape[1])
    each: int = 2 * q[0].shape[-2] * (sum(part.shape[-1] for part in q) + rest[3])
    if q[0].ndim == 4:
        return each * q[0].shape[1] * count_keys(lengths, capacity)
    if lengths.is_meta or is_fake(lengths):
        return each * q[0].shape[0] * capacity
    return each * int((rest[7].diff().long() * lengths.long().clamp(0, capacity)).sum())


def _sparse_flops(q: Sequence[Tensor], *rest: Any) -> int:
    """Gaps save nothing, but counts do."""
    tokens, keys = q[0].shape[:-2].numel(), 0
    for indices, counts in (rest[1:3], rest[5:7]):
        if indices is not None:
            keys += tokens * indices.shape[-1] if counts is None else count_keys(counts.flatten(), indices.shape[-1])
    each: int = 2 * q[0].shape[-2] * (sum(part.shape[-1] for part in q) + rest[10])
    return each * keys


decode = define_operator(
    "mla_decode(Tensor[] q, Tensor[] cache, Tensor lengths, Tensor? table, Tensor? starts, Tensor? cache_scale,"
    " float scale, int v_dim, bool causal, bool batch_invariant, str? backend, Tensor? cu_seqlens_q=None,"
    " SymInt? max_seqlen_q=None, Tensor? sinks=None, Tensor? q_descale=None, bool output_only=False)"
    " -> (Tensor, Tensor)",
    _decode,
    lambda q, *rest: _allocate(q[0], rest[6]),
    title="mla_decode",
    flops=_flops,
)
sparse = define_operator(
    "sparse_mla(Tensor[] q, Tensor[] cache, Tensor indices, Tensor? counts, Tensor? cache_scale, Tensor[] extra_cache,"
    " Tensor? extra_indices, Tensor? extra_counts, Tensor? extra_cache_scale, Tensor? sinks, float scale, int v_dim,"
    " bool batch_invariant, bool keys_only, str? backend) -> (Tensor, Tensor)",
    _sparse,
    lambda q, *rest: _allocate(q[0], rest[10], None, rest[12]),
    title="sparse_mla",
    flops=_sparse_flops,
)
# TorchScript does not see a write to the tensors in a list, and would drop the call as dead code.
append = define_operator(
    "append_latents(Tensor(a!) cache, Tensor(b!)? cache_rope, Tensor[] new, Tensor slots, Tensor(c!)? cache_scale,"
    " str? backend) -> ()",
    _append,
    lambda *_: None,
    title="append_latents",
)
