"""What `flash_attn_with_kvcache` does before it attends: check its tensors, rotate, and append to the cache."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.call.arguments import INTS
from headway.call.checks import check_meta, check_unexpanded
from headway.call.pages import check_pages, missing_pages
from headway.call.problem import DTYPES, check_heads
from headway.decode.append.kernels.rotary_append import NO_ROOM, Heads, Matrix, Sizes, rotate_and_append
from headway.runtime.arguments import Long, Pointer
from headway.runtime.card import card_of
from headway.runtime.launch import Launch
from headway.runtime.operator import define_operator
from headway.runtime.tensors import materialised

TITLE = "flash_attn_with_kvcache"
_HEADS_PER_PROGRAM = 8


class Step(NamedTuple):
    """A call's tensors, or a `View` of each, named as its arguments are."""

    q: Any
    k_cache: Any
    v_cache: Any
    k: Any = None
    v: Any = None
    rotary_cos: Any = None
    rotary_sin: Any = None
    cache_seqlens: Any = None
    cache_batch_idx: Any = None
    cache_leftpad: Any = None
    block_table: Any = None
    alibi_slopes: Any = None


class View(NamedTuple):
    shape: Any
    dtype: torch.dtype
    device: torch.device
    strides: Any


def _views(tensors: Sequence[Any]) -> tuple[Any, ...]:
    """The fields of each tensor's `View`, as plain tuples, which are quicker to make."""
    return tuple([(x.shape, x.dtype, x.device, x.stride()) if isinstance(x, Tensor) else x for x in tensors])


def _named(views: tuple[Any, ...]) -> Step:
    return Step(*[None if x is None else View(*x) for x in views])


def limit_of(step: Step) -> int:
    """How many keys a sequence may have: what its pages hold, and the rotary tables reach."""
    limit: int = step.k_cache.shape[1] * (1 if step.block_table is None else step.block_table.shape[1])
    return limit if step.rotary_cos is None else min(limit, step.rotary_cos.shape[0])


def _check(views: tuple[Any, ...]) -> None:
    step = _named(views)

    def expect(name: str, dtypes: Sequence[torch.dtype], *shape: int | str) -> Any:
        if (x := getattr(step, name)) is None:
            return None
        check_meta(name, x, shape, dtypes, step.q.device)
        return x.shape

    for one, other in (("k", "v"), ("v", "k"), ("rotary_cos", "rotary_sin"), ("rotary_sin", "rotary_cos")):
        if getattr(step, one) is not None and getattr(step, other) is None:
            raise ValueError(f"{one} needs {other}")
    if step.rotary_cos is not None and step.k is None:
        raise ValueError("rotary_cos and rotary_sin need k and v, the new keys that they rotate")
    if step.block_table is not None and (step.cache_batch_idx is not None or step.cache_leftpad is not None):
        raise ValueError("block_table cannot be combined with cache_batch_idx or cache_leftpad")

    batch, _, heads, dim = expect("q", DTYPES, "B", "Lq", "H", "D")
    same, logits = (step.q.dtype,), (torch.float32, step.q.dtype)
    pages, page_size, kv_heads, _ = expect("k_cache", same, "pages", "page_size", "Hkv", dim)
    v_dim = expect("v_cache", same, pages, page_size, kv_heads, "Dv")[3]
    check_heads(heads, kv_heads, dim, v_dim, "k_cache", "v_cache")
    if step.block_table is None and step.cache_batch_idx is None and pages < batch:
        raise ValueError(f"q has {batch} sequences, but k_cache has {pages}")
    if step.k is not None:
        expect("v", same, batch, expect("k", same, batch, "new", kv_heads, dim)[1], kv_heads, v_dim)
        for name, x in (("k_cache", step.k_cache), ("v_cache", step.v_cache)):
            check_unexpanded(name, x.shape, x.strides)
    if step.rotary_cos is not None:
        angles, pairs = expect("rotary_cos", logits, "positions", "rotary_dim / 2")
        expect("rotary_sin", logits, angles, pairs)
        if angles == 0 or not 0 < 2 * pairs <= dim:
            raise ValueError(f"rotary_cos must have rows of 1 to {dim // 2} values, got shape {[angles, pairs]}")
    for name in ("cache_seqlens", "cache_batch_idx", "cache_leftpad"):
        expect(name, INTS, batch)
    expect("block_table", INTS, batch, "max_pages")
    if step.alibi_slopes is not None:
        expect("alibi_slopes", logits, *((batch, heads) if len(step.alibi_slopes.shape) > 1 else (heads,)))


_check_cached = functools.lru_cache(1024)(_check)


def check(step: Step) -> None:
    """Refuse now all that attention would refuse after the cache was written."""
    for i, x in enumerate(step):
        if (x is not None or i < 3) and not isinstance(x, Tensor):
            raise TypeError(f"{Step._fields[i]} must be a tensor, got {type(x).__name__}")
    (_check if torch.compiler.is_compiling() else _check_cached)(_views(step))


def table_of(step: Step) -> Tensor | None:
    """An entry that `cache_batch_idx` picks is its sequence's only page."""
    return step.block_table if step.cache_batch_idx is None else step.cache_batch_idx[:, None]  # type: ignore[no-any-return]


def check_room(step: Step, starts: Sequence[int], q_step: int) -> None:
    """Refuse lengths, known on the host, at which the keys would not fit."""
    limit, queries, tokens = limit_of(step), step.q.shape[1], 0 if step.k is None else step.k.shape[1]
    for start in starts:
        if not 0 <= start <= limit - tokens:
            room = "the cache" if step.rotary_cos is None else "the cache and rotary_cos"
            raise ValueError(f"cache_seqlens is {start} with {tokens} new keys, but {room} can take {limit} in all")
        if step.rotary_cos is not None and start + (queries - 1) * q_step >= len(step.rotary_cos):
            raise ValueError(f"rotary_cos has {len(step.rotary_cos)} rows, too few for {queries} queries from {start}")


def check_places(step: Step, left: int | None) -> None:
    """Refuse a step on the CPU that would write, or see, a key outside the cache. `left` is its window's."""
    table, starts = table_of(step), step.cache_seqlens.long()
    if table is not None:
        ends = starts + (0 if step.k is None else step.k.shape[1])
        first = torch.zeros_like(starts) if left is None else (ends - step.q.shape[1] - left).clamp(min=0)
        name = "block_table" if step.cache_batch_idx is None else "cache_batch_idx"
        check_pages(name, table, first.minimum(starts), ends, *step.k_cache.shape[:2])
    if step.cache_leftpad is not None and (step.cache_leftpad < 0).any():
        raise ValueError(f"cache_leftpad must not be negative, got {int(step.cache_leftpad.min())}")


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """`cos` and `sin` are `[B, L, 1, pairs]`."""
    pairs, out = cos.shape[-1], x.to(torch.promote_types(x.dtype, torch.float32), copy=True)
    rotated = out[..., : 2 * pairs]
    a, b = (rotated[..., ::2], rotated[..., 1::2]) if interleaved else rotated.chunk(2, -1)
    a[:], b[:] = a * cos - b * sin, a * sin + b * cos
    return out.to(x.dtype)


def reference(step: Step, interleaved: bool, q_step: int) -> tuple[Tensor, Tensor]:
    """What the kernel does, in plain PyTorch."""
    q, k_cache, v_cache, k, v, cos, sin, starts = step[:8]
    limit, (batch, queries), tokens, page_size = limit_of(step), q.shape[:2], k.shape[1], k_cache.shape[1]
    fits = (starts >= 0) & (starts <= limit - tokens)
    positions = starts[:, None] + torch.arange(tokens, device=q.device)
    if cos is not None:
        fits &= starts + (queries - 1) * q_step < len(cos)
        q_positions = starts[:, None] + torch.arange(queries, device=q.device) * q_step
        q_rows, k_rows = (at.clamp(0, len(cos) - 1)[..., None] for at in (q_positions, positions))
        q, k = rotate(q, cos[q_rows], sin[q_rows], interleaved), rotate(k, cos[k_rows], sin[k_rows], interleaved)
    if step.block_table is not None:
        fits &= ~missing_pages(step.block_table, starts, starts + tokens, len(k_cache), page_size).any(1)
    b, row = fits[:, None].expand(batch, tokens).nonzero(as_tuple=True)
    pages = b if step.block_table is None else step.block_table[b, positions[b, row] // page_size]
    slots = positions[b, row] % page_size
    k_cache[pages, slots], v_cache[pages, slots] = k[b, row], v[b, row]
    return q.clone(memory_format=torch.contiguous_format), (starts + tokens).where(fits, NO_ROOM.value).int()


@functools.lru_cache(1024)
def launch_for(views: tuple[Any, ...], interleaved: bool, q_step: int) -> Launch:
    step = _named(views)
    (batch, queries, heads, dim), tokens = step.q.shape, step.k.shape[1]
    pages, page_size, kv_heads, v_dim = step.v_cache.shape
    angles, pairs = (0, 0) if step.rotary_cos is None else step.rotary_cos.shape

    def strided(name: str, x: View | None) -> tuple[Any, ...]:
        if x is None:
            return Pointer(None, torch.int32), Long(0), Long(0)
        return Pointer(name, x.dtype, x.dtype.itemsize), *map(Long, x.strides)

    q_out = step.q._replace(strides=(queries * heads * dim, heads * dim, dim, 1))
    args = (
        *(Heads(*strided(name, getattr(step, name))) for name in ("q", "k", "v", "k_cache", "v_cache")),
        Heads(*strided("q_out", q_out)),
        strided("cache_seqlens", step.cache_seqlens)[0],
        Pointer("lengths", torch.int32),
        *(Matrix(*strided(name, getattr(step, name))) for name in ("block_table", "rotary_cos", "rotary_sin")),
        Sizes(queries, tokens, heads, kv_heads, pages, max(1, page_size), limit_of(step), angles, q_step),
    )
    form = dim, v_dim, pairs, interleaved, step.block_table is not None, _HEADS_PER_PROGRAM
    grid = batch * max(queries, tokens, 1), -(-heads // _HEADS_PER_PROGRAM)
    return Launch(rotate_and_append, step.q.device, grid, (*args, *form), num_warps=4)


def _append(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, k_cache, v_cache, k, v, cos, sin, starts, table, interleaved, q_step = arguments
    step = Step(q, k_cache, v_cache, k, v, cos, sin, starts.contiguous(), block_table=table)
    device = q.device
    if card_of(device) is None or q.dtype == torch.float64 or k_cache.is_neg() or v_cache.is_neg():
        return reference(step, interleaved, q_step)
    step = Step(*[None if x is None else materialised(x) for x in step])
    q_out, lengths = _allocate(q)
    buffers = dict(zip(Step._fields, step, strict=True), q_out=q_out, lengths=lengths)
    launch_for(_views(step), interleaved, q_step)(buffers)
    torch.autograd.graph.increment_version((k_cache, v_cache))
    return q_out, lengths


def _allocate(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:1], dtype=torch.int32)


_rotate_and_append = define_operator(
    "rotate_and_append(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor? cos, Tensor? sin,"
    " Tensor starts, Tensor? table, bool interleaved, int q_step) -> (Tensor, Tensor)",
    _append,
    _allocate,
    title=TITLE,
)


def append(step: Step, table: Tensor | None, interleaved: bool, q_step: int) -> tuple[Tensor, Tensor]:
    """Write a checked step's keys and values at `cache_seqlens`. Returns the rotated q and the new lengths.

    Query `i` is rotated to position `cache_seqlens + i * q_step`. A sequence whose keys do not fit, or lack a page,
    writes nothing, and gets a length that attention refuses.
    """
    return _rotate_and_append(*step[:8], table, interleaved, q_step)  # type: ignore[no-any-return]
