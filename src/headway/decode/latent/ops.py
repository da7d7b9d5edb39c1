"""Allocate and launch, as operators that `torch.compile` can see.

Whatever follows from shapes, strides and options alone is worked out on the first such call, and kept.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.call.pages import count_keys
from headway.decode.latent import launches, plan, reference
from headway.decode.latent.problem import Appending, Problem, describe, describe_append, view_of
from headway.runtime.backends import choose
from headway.runtime.launch import Launch, can_build
from headway.runtime.operator import define_operator
from headway.runtime.private_torch import assert_on_device
from headway.runtime.tensors import materialised


class Prepared(NamedTuple):
    """With no launches, the reference serves the call."""

    problem: Problem
    launches: tuple[Launch, ...] = ()
    scratch: int = 0
    copy_q: bool = False


@functools.lru_cache(4096)
def _prepare(backend: str | None, *arguments: Any) -> Prepared:
    problem = describe(*arguments)
    chosen = choose("latents", backend, plan.KERNELS, problem.device, functools.partial(plan.refusal, problem))
    if chosen is None or problem.batch * problem.rows == 0:
        return Prepared(problem)
    how = plan.plan_decode(problem, chosen[1], chosen[0])
    steps = functools.partial(launches.decode_launches, problem, how)
    if backend is None and chosen[0] == "hopper" and not can_build(steps):
        return _prepare("triton", *arguments)
    return Prepared(problem, steps(), launches.scratch_size(problem, how), not problem.q_in_rows)


def _dense_rows(x: Tensor | None) -> Tensor | None:
    return x if x is None or x.ndim == 0 or x.stride(-1) == 1 else x.contiguous()


def _bytes(x: Tensor | None) -> Tensor | None:
    """Triton has no types for fp4 and E8M0, nor for e4m3 on every GPU."""
    return x.view(torch.uint8) if x is not None and x.itemsize == 1 and x.dtype != torch.uint8 else x


def _cache_buffers(cache: Sequence[Tensor], scale: Tensor | None) -> dict[str, Tensor | None]:
    return dict(zip(("cache_scale", "cache", "cache_rope"), map(_bytes, (scale, *cache)), strict=False))


def _allocate(q: Tensor, v_dim: int) -> tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    lse_dtype = torch.float64 if q.dtype == torch.float64 else torch.float32
    out = torch.empty((batch, queries, heads, v_dim), dtype=q.dtype, device=q.device)
    return out, torch.empty((batch, heads, queries), dtype=lse_dtype, device=q.device)


def _decode(
    q: Sequence[Tensor],
    cache: Sequence[Tensor],
    lengths: Tensor,
    table: Tensor | None,
    starts: Tensor | None,
    cache_scale: Tensor | None,
    *options: Any,
) -> tuple[Tensor, Tensor]:
    """`options` are the scale, `v_dim`, `causal`, `batch_invariant` and the back end."""
    q, cache = [materialised(part) for part in q], [materialised(part) for part in cache]
    lengths, table, starts = lengths.contiguous(), _dense_rows(table), _dense_rows(starts)
    views = map(view_of, (lengths, table, starts, cache_scale))
    call = _prepare(options[-1], tuple(map(view_of, q)), tuple(map(view_of, cache)), *views, *options[:-1])
    places = starts if table is None else table
    if lengths.is_cpu and call.problem.rows > 0:
        reference.check_keys(call.problem, lengths, places)
    if not call.launches:
        return reference.decode(call.problem, q, cache, lengths, places, cache_scale)
    if call.copy_q:
        q = [part.clone(memory_format=torch.contiguous_format) for part in q]
        return _decode(q, cache, lengths, table, starts, cache_scale, *options)
    out, lse = _allocate(q[0], call.problem.latent)
    # The allocator keeps each stream's blocks apart, and a graph's in a pool of its own: no two calls share these.
    parts = torch.empty(call.scratch, dtype=out.dtype, device=out.device)
    buffers = _cache_buffers(cache, cache_scale)
    buffers.update(q=q[0], q_rope=q[-1], kv_lengths=lengths, places=places, out=out, lse=lse, parts=parts)
    for launch in call.launches:
        launch(buffers)
    return out, lse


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
    width, v_dim = sum(part.shape[-1] for part in q), rest[3]
    each: int = 2 * q[0].shape[1] * q[0].shape[2] * (width + v_dim)
    return each * count_keys(lengths, capacity)


decode = define_operator(
    "mla_decode(Tensor[] q, Tensor[] cache, Tensor lengths, Tensor? table, Tensor? starts, Tensor? cache_scale,"
    " float scale, int v_dim, bool causal, bool batch_invariant, str? backend) -> (Tensor, Tensor)",
    _decode,
    lambda q, *rest: _allocate(q[0], rest[6]),
    title="mla_decode",
    flops=_flops,
)
# TorchScript does not see a write to the tensors in a list, and would drop the call as dead code.
append = define_operator(
    "append_latents(Tensor(a!) cache, Tensor(b!)? cache_rope, Tensor[] new, Tensor slots, Tensor(c!)? cache_scale,"
    " str? backend) -> ()",
    _append,
    lambda *_: None,
    title="append_latents",
)
