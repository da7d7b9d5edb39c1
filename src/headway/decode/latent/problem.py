"""Check a call's arguments, and describe them without their memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from headway.call.arguments import INTS
from headway.call.checks import check_kind, check_meta, check_unexpanded
from headway.call.problem import count_sequences
from headway.decode.latent.formats import BLOCK, FLOATS
from headway.decode.latent.storage import Part, Storage, View, check_pair, describe_storage, split_parts

PREFIXES, E4M3 = ("", "extra_"), torch.float8_e4m3fn


class Listed(NamedTuple):
    """A cache, and each token's list of its slots. The names of the call's tensors begin with `prefix`."""

    prefix: str
    storage: Storage
    indices: View
    counts: View | None


@dataclass(frozen=True)
class Problem:
    """`addressing` is "table", "packed", "contiguous" or "list". No sequence can hold more than `capacity` keys.

    With `bounds` or `lists`, q is so many `tokens`, and each counts as a sequence with one query. The LSE's last axis
    has `line` tokens. With `keys_only` it leaves out the sinks, and is followed by each row's largest score.

    An fp8 q may be `descaled`, and its `dtype` is that of the results. With `output_only` no one will see the LSE.
    """

    device: torch.device
    dtype: torch.dtype
    batch: int
    queries: int
    heads: int
    latent: int
    rope: int
    q: tuple[Part, Part]
    storage: Storage
    addressing: str
    capacity: int
    lengths: View | None
    places: View | None
    scale: float
    causal: bool
    batch_invariant: bool
    tokens: int
    line: int
    sinks: View | None = None
    bounds: View | None = None
    max_queries: int | None = None
    lists: tuple[Listed, ...] = ()
    keys_only: bool = False
    descaled: bool = False
    output_only: bool = False

    @property
    def fp8_q(self) -> bool:
        return self.q[0].dtype == E4M3

    @property
    def rows(self) -> int:
        return self.queries * self.heads

    @property
    def storages(self) -> list[Storage]:
        return [each.storage for each in self.lists] or [self.storage]

    @property
    def q_in_rows(self) -> bool:
        """Whether a sequence's queries and heads form one axis of aligned rows, as the kernels read them."""
        one_axis = min(self.queries, self.heads) == 1
        return all(part.aligned and (one_axis or part.strides[1] == self.heads * part.strides[2]) for part in self.q)


def check_devices(**arguments: tuple[View | None, ...]) -> None:
    (first, device), *others = [(name, view.device) for name, views in arguments.items() for view in views if view]
    for name, other in others:
        if other != device:
            raise ValueError(f"{name} is on {other}, but {first} is on {device}")


def check_indices(name: str, view: View, count: int, of: str) -> None:
    if view.dtype not in INTS:
        raise TypeError(f"{name} must be int32 or int64, got {view.dtype}")
    if view.shape != (count,):
        raise ValueError(f"{name} must have shape ({count},), one entry for each {of}, got {tuple(view.shape)}")


def _addressing(storage: Storage, batch: int, table: View | None, starts: View | None) -> tuple[str, int]:
    if storage.packed:
        if table is not None or starts is None:
            raise ValueError(
                "a packed cache [tokens, width] takes kv_starts and no block_table; for pages of one token, "
                "pass it as [tokens, 1, width]"
            )
        check_indices("kv_starts", starts, batch, "sequence of q")
        return "packed", storage.pages
    if starts is not None:
        raise ValueError(f"kv_starts is for a packed cache [tokens, width], got {tuple(storage.views[0].shape)}")
    if table is None:
        if storage.pages < batch:
            raise ValueError(f"without a block_table, q's {batch} sequences need as many pages, got {storage.pages}")
        return "contiguous", storage.page_size
    if table.dtype != torch.int32:
        raise TypeError(f"block_table must be int32, got {table.dtype}")
    if len(table.shape) != 2:
        raise ValueError(f"block_table must be [batch, max_pages], got {tuple(table.shape)}")
    if table.shape[0] != batch:
        raise ValueError(f"q has {batch} sequences, but block_table has {table.shape[0]} rows")
    return "table", table.shape[1] * storage.page_size


def _one_query_each(q: View) -> View:
    return q._replace(shape=(q.shape[0], 1, *q.shape[1:]), strides=(q.strides[0], 0, *q.strides[1:]))


def _storage_for(
    q: tuple[View, ...], cache: tuple[View, ...], scale: View | None, v_dim: int, name: str, takes_fp8: bool = False
) -> Storage:
    if q[0].dtype not in FLOATS and not (takes_fp8 and q[0].dtype == E4M3):
        raise TypeError(f"q must be bfloat16, float16, float32 or float64, got {q[0].dtype}")
    width = sum(view.shape[-1] for view in q)
    storage = describe_storage(cache, scale, "q", width, name)
    if storage.format == "plain" and cache[0].dtype != q[0].dtype:
        raise TypeError(f"q is {q[0].dtype}, but {name} is {cache[0].dtype}")
    if not 0 < v_dim <= width:
        raise ValueError(f"v_dim must be between 1 and q's width, {width}, got {v_dim}")
    for whole, widths in (("q", [view.shape[-1] for view in q]), (name, storage.widths)):
        if len(widths) == 2 and widths[0] != v_dim:
            raise ValueError(f"the latent part of {whole} has width {widths[0]}, but v_dim is {v_dim}")
    return storage


def result_dtype(of_q: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if of_q == E4M3 else of_q


def _of_queries(q: tuple[View, ...], sinks: View | None, scale: float, v_dim: int) -> dict[str, Any]:
    """The fields of a `Problem` that follow from q, `[batch, queries, heads, width]`."""
    (batch, queries, heads, _), _, dtype, device, _ = q[0]
    dtype = result_dtype(dtype)
    if not -1e38 < scale < 1e38:
        raise ValueError(f"scale must be finite in float32, got {scale}")
    if sinks is not None:
        check_meta("sinks", sinks.meta, (heads,), (torch.float32, dtype), device, "the heads of q")
    return {
        "device": device,
        "dtype": dtype,
        "batch": batch,
        "queries": queries,
        "heads": heads,
        "tokens": batch * queries,
        "latent": v_dim,
        "rope": sum(view.shape[-1] for view in q) - v_dim,
        "q": split_parts("q", q, v_dim),
        "scale": scale,
        "sinks": sinks,
    }


def describe(
    q: tuple[View, ...],
    cache: tuple[View, ...],
    lengths: View,
    table: View | None,
    starts: View | None,
    cache_scale: View | None,
    scale: float,
    v_dim: int,
    causal: bool,
    batch_invariant: bool,
    bounds: View | None = None,
    max_queries: int | None = None,
    sinks: View | None = None,
    q_descale: View | None = None,
    output_only: bool = False,
) -> Problem:
    check_devices(
        q=q, cache=cache, kv_lengths=(lengths,), block_table=(table,), kv_starts=(starts,), cache_scale=(cache_scale,)
    )
    check_pair("q", q)
    if bounds is None:
        if len(q[0].shape) != 4:
            raise ValueError(f"q must be [batch, queries, heads, width], got {tuple(q[0].shape)}")
        if max_queries is not None:
            raise ValueError("max_seqlen_q needs cu_seqlens_q")
        sequences, line = q[0].shape[:2]
    else:
        if len(q[0].shape) != 3:
            raise ValueError(f"q must be [tokens, heads, width] with cu_seqlens_q, got {tuple(q[0].shape)}")
        check_kind("cu_seqlens_q", bounds.meta, INTS, q[0].device)
        q, sequences, line = tuple(map(_one_query_each, q)), count_sequences(bounds.meta), q[0].shape[0]
    storage = _storage_for(q, cache, cache_scale, v_dim, "cache", takes_fp8=True)
    if storage.format != "fp8" and q[0].dtype == E4M3:
        raise TypeError(f"a {E4M3} q needs a cache in the fp8 format, got {storage.format}")
    if q_descale is not None:
        check_meta("q_descale", q_descale.meta, (1,), (torch.float32,), q[0].device)
    addressing, capacity = _addressing(storage, sequences, table, starts)
    check_indices("kv_lengths", lengths, sequences, "sequence of q")
    return Problem(
        **_of_queries(q, sinks, scale, v_dim),
        storage=storage,
        addressing=addressing,
        capacity=capacity,
        lengths=lengths,
        places=table or starts,
        causal=causal,
        batch_invariant=batch_invariant,
        line=line,
        bounds=bounds,
        descaled=q_descale is not None,
        output_only=output_only,
        max_queries=max_queries,
    )


def describe_sparse(
    q: tuple[View, ...],
    sources: tuple[tuple[tuple[View, ...], View, View | None, View | None], ...],
    sinks: View | None,
    line: int,
    scale: float,
    v_dim: int,
    batch_invariant: bool = False,
    keys_only: bool = False,
) -> Problem:
    """A source is a cache, its indices, their counts and its scale. Those two and q have one axis of tokens."""
    lists = []
    for prefix, (cache, indices, counts, cache_scale) in zip(PREFIXES, sources, strict=False):
        check_devices(q=q, **{f"{prefix}cache": cache, f"{prefix}cache_scale": (cache_scale,)})
        lists.append(Listed(prefix, _storage_for(q, cache, cache_scale, v_dim, f"{prefix}cache"), indices, counts))
    return Problem(
        **_of_queries(tuple(map(_one_query_each, q)), sinks, scale, v_dim),
        storage=lists[0].storage,
        addressing="list",
        capacity=sum(each.indices.shape[1] for each in lists),
        lengths=None,
        places=None,
        causal=False,
        batch_invariant=batch_invariant,
        line=line,
        lists=tuple(lists),
        keys_only=keys_only,
    )


@dataclass(frozen=True)
class Appending:
    """Each token's first `latent` values go to one part of the cache, and its other `rope` values to the other."""

    device: torch.device
    dtype: torch.dtype
    tokens: int
    latent: int
    rope: int
    new: tuple[Part, Part]
    storage: Storage
    slots: View


def describe_append(cache: tuple[View, ...], new: tuple[View, ...], slots: View, cache_scale: View | None) -> Appending:
    check_devices(cache=cache, new=new, slots=(slots,), cache_scale=(cache_scale,))
    check_pair("new", new)
    if len(new[0].shape) != 2:
        raise ValueError(f"new must be [tokens, width], got {tuple(new[0].shape)}")
    if new[0].dtype not in FLOATS:
        raise TypeError(f"new must be bfloat16, float16, float32 or float64, got {new[0].dtype}")
    (tokens, first), width = new[0].shape, sum(view.shape[1] for view in new)
    storage = describe_storage(cache, cache_scale, "new", width)
    for view in cache:
        check_unexpanded("cache", view.shape, view.strides)
    if cache_scale is not None and storage.format == "mxfp4":
        check_unexpanded("cache_scale", cache_scale.shape, cache_scale.strides)
    check_indices("slots", slots, tokens, "token of new")
    if storage.token and len(new) == 2 and first != storage.token.coded:
        raise ValueError(f"the latent part of new has width {first}, but {storage.format} needs {storage.token.coded}")
    latent = storage.token.coded if storage.token else min(first, storage.widths[0])
    if (len(new) == len(cache) == 2 and first != storage.widths[0]) or (storage.format == "mxfp4" and latent % BLOCK):
        raise ValueError(f"the latent part of new has width {first}, which does not suit a cache of {storage.widths}")
    return Appending(
        new[0].device, new[0].dtype, tokens, latent, width - latent, split_parts("new", new, latent), storage, slots
    )
