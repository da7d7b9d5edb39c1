"""A step over a cache in FlashAttention 3: check all of it, then rotate and append, then attend.

Unlike a step of version 2, its queries and new keys may be packed, its cache fp8, and its rotary positions its own.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.call.arguments import INTS
from headway.call.checks import check_unexpanded
from headway.call.pages import check_lengths, check_pages, missing_pages
from headway.call.problem import DTYPES, FP8
from headway.compat import _latent, _places, _routes
from headway.compat._places import Places, even_bounds, expect, slots_of, tokens_of
from headway.decode.append import ops
from headway.decode.append.kernels.rotary_append import NO_ROOM
from headway.decode.paged.append import append_kv
from headway.runtime.operator import intercepted, refuse_tangents

_NEEDS = {
    "k": "v",
    "v": "k",
    "rotary_cos": "rotary_sin",
    "rotary_sin": "rotary_cos",
    "rotary_seqlens": "rotary_cos",
    "cu_seqlens_k_new": "k",
}


class Step(NamedTuple):
    """A call's tensors, named as its arguments are."""

    q: Any
    k_cache: Any
    v_cache: Any
    k: Any
    v: Any
    qv: Any
    rotary_cos: Any
    rotary_sin: Any
    cache_seqlens: Any
    cache_batch_idx: Any
    cache_leftpad: Any
    page_table: Any
    cu_seqlens_q: Any
    cu_seqlens_k_new: Any
    rotary_seqlens: Any

    @property
    def capacity(self) -> int:
        return self.k_cache.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])  # type: ignore[no-any-return]

    @property
    def new_keys(self) -> Any:
        """Each sequence's count, or one int for them all."""
        if self.k is None:
            return 0
        return self.k.shape[1] if self.cu_seqlens_k_new is None else self.cu_seqlens_k_new.diff()

    @property
    def first_angles(self) -> Any:
        return self.cache_seqlens if self.rotary_seqlens is None else self.rotary_seqlens


def _check_new_keys(step: Step, batch: int) -> None:
    q, k_cache, v_cache, k, v = step[:5]
    if step.cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens, which says where they go")
    expect("cu_seqlens_k_new", step.cu_seqlens_k_new, q, INTS, batch + 1)
    axes = (batch, "new") if step.cu_seqlens_k_new is None else ("new",)
    expect("k", k, q, (k_cache.dtype,), *axes, *k_cache.shape[2:])
    expect("v", v, q, (k_cache.dtype,), *k.shape[:-1], v_cache.shape[3])
    for name, x in (("k_cache", k_cache), ("v_cache", v_cache)):
        check_unexpanded(name, x.shape, x.stride())
    if step.rotary_cos is not None:
        expect("rotary_cos", step.rotary_cos, q, (torch.float32, q.dtype), "positions", "rotary_dim / 2")
        angles, pairs = step.rotary_cos.shape
        expect("rotary_sin", step.rotary_sin, q, (torch.float32, q.dtype), angles, pairs)
        if angles == 0 or not 0 < 2 * pairs <= q.shape[-1]:
            raise ValueError(
                f"rotary_cos must have rows of 1 to {q.shape[-1] // 2} values, got shape {[angles, pairs]}"
            )


def _check(step: Step, options: dict[str, Any]) -> int:
    """All that needs no tensor's values. Returns the count of sequences."""
    for one, other in _NEEDS.items():
        if getattr(step, one) is not None and getattr(step, other) is None:
            raise ValueError(f"{one} needs {other}")
    if step.rotary_cos is not None and step.k is None:
        raise ValueError("rotary_cos and rotary_sin need k and v, the new keys that they rotate")
    q, batch = step.q, _places.check_queries(step.q, step.cu_seqlens_q)
    _places.check_keys(q, step.qv, options, batch, "pages", "page_size", k_cache=step.k_cache, v_cache=step.v_cache)
    for name in ("cache_batch_idx", "cache_leftpad", "rotary_seqlens"):
        expect(name, getattr(step, name), q, INTS, batch)
    if not isinstance(step.cache_seqlens, int):
        expect("cache_seqlens", step.cache_seqlens, q, INTS, batch)
    expect("page_table", step.page_table, q, INTS, batch if step.cache_batch_idx is None else "entries", "max_pages")
    if step.page_table is None and step.cache_batch_idx is None and step.k_cache.shape[0] < batch:
        raise ValueError(f"q has {batch} sequences, but k_cache has {step.k_cache.shape[0]}")
    if step.k is not None:
        _check_new_keys(step, batch)
    return batch


def _starts(step: Step, batch: int) -> Tensor:
    """`cache_seqlens` as a tensor."""
    given = step.capacity if step.cache_seqlens is None else step.cache_seqlens
    if isinstance(given, Tensor):
        return given
    new = step.new_keys if step.cu_seqlens_k_new is None else 0
    if not 0 <= given <= step.capacity - new:
        raise ValueError(f"cache_seqlens is {given} with {new} new keys, but the cache can take {step.capacity} in all")
    return torch.full((batch,), given, dtype=torch.int32, device=step.q.device)


def _table(step: Step, batch: int) -> Tensor:
    """Without a `page_table`, a sequence's entry in the cache is its only page."""
    table, entries = step.page_table, step.cache_batch_idx
    if table is None:
        return (torch.arange(batch, dtype=torch.int32, device=step.q.device) if entries is None else entries)[:, None]
    if entries is None:
        return table  # type: ignore[no-any-return]
    return torch.nn.functional.pad(table, (0, 0, 0, 1), value=-1)[entries.clamp(-1, table.shape[0])]


def _has_angles(step: Step, rows: Tensor, q_step: int) -> Any:
    """Whether the rotary tables reach each sequence's queries and new keys."""
    needed = ((rows - 1) * q_step + 1).clamp(min=step.new_keys)
    return (step.first_angles >= 0) & (step.first_angles <= step.rotary_cos.shape[0] - needed)


def check_values(step: Step, at: Places, left: int | None, chunk: int, q_step: int) -> None:
    """Refuse a step on the CPU that would write, or see, a key outside the cache. `left` is its window's."""
    for name, x in (("cu_seqlens_q", step.q), ("cu_seqlens_k_new", step.k)):
        bounds = getattr(step, name)
        if bounds is not None and (bounds[0] < 0 or bounds[-1] > len(x) or (bounds.diff() < 0).any()):
            raise ValueError(f"{name} must rise from 0 or more to at most {len(x)}, got {bounds.tolist()}")
    for name in ("cache_seqlens", "cache_leftpad", "rotary_seqlens"):
        if (x := getattr(step, name)) is not None and (x < 0).any():
            raise ValueError(f"{name} must not be negative, got {int(x.min())}")
    starts, rows = step.cache_seqlens.long(), at.rows(step.q)
    ends, padding = starts + step.new_keys, 0 if step.cache_leftpad is None else step.cache_leftpad
    check_lengths("cache_seqlens, with any new keys,", ends, step.capacity, "the cache")
    if step.rotary_cos is not None:
        for (b,) in (~_has_angles(step, rows, q_step)).nonzero()[:1].tolist():
            angle = int(step.first_angles[b])
            raise ValueError(f"rotary_cos has {len(step.rotary_cos)} rows, too few for sequence {b} from {angle} on")
    position = (ends - padding - rows).clamp(min=0)
    first = torch.zeros_like(ends) if left is None else (position - left).clamp(min=0)
    first = (first.maximum(position // chunk * chunk) if chunk else first) + padding
    name = "page_table" if step.page_table is not None else "cache_batch_idx"
    check_pages(name, at.page_table, first.where(rows > 0, ends).minimum(starts), ends, *step.k_cache.shape[:2])


def _rotated(step: Step, x: Tensor, b: Tensor, row: Tensor, interleaved: bool) -> Tensor:
    """x is packed, and each token stands `row` after the first angle of its sequence `b`."""
    angles = (step.first_angles[b] + row).clamp(0, step.rotary_cos.shape[0] - 1)[:, None]
    cos, sin = (table.float()[angles] if table.dtype in FP8 else table[angles] for table in step[6:8])
    if x.dtype not in FP8:
        return ops.rotate(x, cos, sin, interleaved)
    most = torch.finfo(x.dtype).max
    return ops.rotate(x.float(), cos, sin, interleaved).clamp(-most, most).to(x.dtype)


def _append(step: Step, at: Places, interleaved: bool, q_step: int) -> tuple[Tensor, Tensor]:
    """Returns the rotated q and the new lengths. A sequence that does not fit writes nothing, and gets `NO_ROOM`."""
    q, k_cache, v_cache, k, v = step[:5]
    table, starts = at.page_table, step.cache_seqlens
    even = step.cu_seqlens_q is None and step.cu_seqlens_k_new is None
    if even and step.rotary_seqlens is None and k.dtype in DTYPES and q.dtype in DTYPES:
        return ops.append(ops.Step(*step[:5], *step[6:9]), table, interleaved, q_step)
    if at.batch(q) == 0:
        return q, starts
    ends = starts.long() + step.new_keys
    fits = (starts >= 0) & (ends <= step.capacity) & ~missing_pages(table, starts, ends, *k_cache.shape[:2]).any(1)
    bounds = even_bounds(k) if step.cu_seqlens_k_new is None else step.cu_seqlens_k_new
    k, v = k.flatten(0, -3), v.flatten(0, -3)
    b, row = tokens_of(k, bounds)
    if step.rotary_cos is not None:
        fits &= _has_angles(step, at.rows(q), q_step)
        q_b, q_row = tokens_of(q.flatten(0, -3), even_bounds(q) if at.cu_seqlens_q is None else at.cu_seqlens_q)
        q = _rotated(step, q.flatten(0, -3), q_b, q_row * q_step, interleaved).view(q.shape)
        k = _rotated(step, k, b, row, interleaved)
    if k.dtype in FP8:  # They are stored as they are, and every fp8 value is a bfloat16 one.
        k, v = k.bfloat16(), v.bfloat16()
    append_kv(k_cache, v_cache, k, v, slots_of(k_cache, table, starts[b] + row, b).where(fits[b] & (row >= 0), -1))
    return q, ends.where(fits, NO_ROOM.value).int()


def _run(step: Step, at: Places, options: dict[str, Any], chunk: int, interleaved: bool, q_step: int) -> Any:
    q, k, v = step[:3]
    if step.k is not None:
        q, lengths = _append(step, at, interleaved, q_step)
        at = at._replace(seqused_k=lengths)
    if step.cache_leftpad is not None:
        k, v, at = _places.by_tokens(k, v, at, step.cache_leftpad)
    return _routes.run(q, k, v, step.qv, at, options, chunk)


_run_without_grad = torch.no_grad()(_run)


def attend(step: Step, options: dict[str, Any], max_seqlen_q: int | None, chunk: int, interleaved: bool) -> Any:
    """The output and the LSE. Nothing is written until every check has passed."""
    batch = _check(step, options)
    step = step._replace(cache_seqlens=_starts(step, batch))
    at = Places(
        step.cu_seqlens_q, seqused_k=step.cache_seqlens, page_table=_table(step, batch), max_seqlen_q=max_seqlen_q
    )
    if step.qv is not None:
        _latent.check(step.q, step.k_cache, step.qv, at, options, chunk)
    refuse_tangents(ops.TITLE, *step)
    window = options["window"]
    q_step = int(options["causal"] or window is not None or chunk > 0)
    if step.q.is_cpu and not intercepted(*step):
        check_values(step, at, window and window[0], chunk, q_step)
    run = _run_without_grad if torch.is_grad_enabled() else _run  # entering no_grad takes microseconds
    return run(step, at, options, chunk, interleaved, q_step)
