"""Latent decoding and appending, in plain PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headway.call.pages import check_lengths, check_pages
from headway.decode.latent import formats, token_formats
from headway.decode.latent.problem import Problem
from headway.decode.latent.storage import Storage
from headway.decode.paged.tokens import check_bounds, find_sequences

CHUNK = 4096
"""Keys are gathered so many at a time, so that memory does not grow with a sequence's length."""


class Source(NamedTuple):
    """A cache, and each token's list of its slots."""

    cache: Sequence[Tensor]
    indices: Tensor
    counts: Tensor | None
    cache_scale: Tensor | None

    def slots(self, tokens: slice) -> Tensor:
        """With -1 past the counts."""
        slots = self.indices[tokens].long()
        if self.counts is None:
            return slots
        return slots.where(torch.arange(slots.shape[1], device=slots.device) < self.counts[tokens, None], -1)


def _paged(storage: Storage, x: Tensor) -> Tensor:
    return x[:, None] if storage.packed else x


def _block_scales(storage: Storage, cache_scale: Tensor) -> Tensor:
    leading = storage.views[0].shape[:-1]
    return _paged(storage, formats.unpadded(cache_scale, leading, sum(storage.widths) // formats.BLOCK))


def _gather(
    storage: Storage, cache: Sequence[Tensor], scale: Tensor | None, pages: Tensor, rows: Tensor, dtype: torch.dtype
) -> Tensor:
    """The values of the tokens at `[pages, rows]`."""
    if token := storage.token:
        codes, scales, tail = (x[pages, rows] for x in token_formats.fields(_paged(storage, cache[0]), token))
        return token_formats.decode(codes, scales, tail, token, dtype)
    stored = cache if scale is None else [part.view(torch.uint8) for part in cache]
    data = torch.cat([_paged(storage, part)[pages, rows] for part in stored], -1)
    if scale is None:
        return data.to(dtype)
    if storage.format == "fp8":
        return formats.from_fp8(data.view(torch.float8_e4m3fn), scale, dtype)
    return formats.from_mxfp4(data, _block_scales(storage, scale)[pages, rows], dtype)


def _locate(problem: Problem, places: Tensor | None, sequence: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    if places is None:
        return sequence.expand_as(keys), keys
    if problem.addressing == "packed":
        return places[sequence] + keys, torch.zeros_like(keys)
    return places[sequence, keys // problem.storage.page_size], keys % problem.storage.page_size


def check_keys(problem: Problem, lengths: Tensor, places: Tensor | None, bounds: Tensor | None = None) -> None:
    """Refuse a call whose cache lacks a key. This reads the lengths and places, so they should be on the host."""
    storage, paged = problem.storage, problem.addressing == "table"
    if bounds is not None:
        check_bounds(bounds.tolist(), problem.tokens)
        lengths = lengths * (bounds.diff() > 0)
    check_lengths("kv_lengths", lengths, problem.capacity, "block_table" if paged else "cache")
    if places is None:
        return
    if paged:
        check_pages("block_table", places, torch.zeros_like(lengths), lengths, storage.pages, storage.page_size)
        return
    for b, (start, length) in enumerate(zip(places.tolist(), lengths.tolist(), strict=True)):
        if length > 0 and not 0 <= start <= storage.pages - length:
            raise ValueError(
                f"kv_starts and kv_lengths give sequence {b} the tokens {start} to {start + length}, "
                f"but cache has {storage.pages}"
            )


def check_slots(problem: Problem, sources: Sequence[Source]) -> None:
    """Refuse an index beyond its cache. This reads the lists, so they should be on the host."""
    for (prefix, storage, *_), source in zip(problem.lists, sources, strict=True):
        slots, room = source.slots(slice(None)), storage.pages * storage.page_size
        for token, entry in (slots >= room).nonzero()[:1].tolist():
            raise ValueError(
                f"{prefix}indices gives token {token} the slot {int(slots[token, entry])}, "
                f"but {storage.name} has {room} slots"
            )


def _by_token(problem: Problem, lengths: Tensor, bounds: Tensor) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and the keys that it sees: more than there is room for, if it is to be NaN."""
    owners, rows, counts, sound = find_sequences(bounds, problem.tokens)
    given = torch.nn.functional.pad(lengths.long().clamp(min=0), (1, 1))[owners + 1]
    seen = given.where(given > problem.capacity, given - (counts - 1 - rows) * problem.causal)
    return owners.clamp(0, len(lengths) - 1), seen.where(sound, problem.capacity + 1)


def _finish(
    problem: Problem, out: Tensor, row_max: Tensor, row_sum: Tensor, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE, from sums by row. The LSE's rows are then in lines."""
    out, lse = (out / row_sum).where(row_sum != 0, 0), row_max + row_sum.log()
    statistics = [lse, row_max] if problem.keys_only else [lse]
    if sinks is not None:
        logits = sinks.to(out.dtype).clamp(max=1e38)[:, None]
        level = torch.maximum(row_max, logits).nan_to_num(torch.nan, torch.inf, 0)
        keys = row_sum * (row_max - level).exp()
        total = keys + (logits - level).exp()
        out = out * (keys / total).where(total != 0, 0)
        statistics[0] = lse if problem.keys_only else level + total.log()
    lines = len(statistics) * problem.tokens // max(1, problem.line)
    return out.to(problem.dtype), torch.stack(statistics).view(lines, problem.line, problem.heads).mT


def sparse(
    problem: Problem, q: Sequence[Tensor], sources: Sequence[Source], sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The output and the LSE, for a few tokens at a time. Nothing is read on the host."""
    queries = torch.cat(list(q), -1).to(torch.promote_types(problem.dtype, torch.float32))
    out = queries.new_zeros(*queries.shape[:-1], problem.latent)
    row_max = queries.new_full((*queries.shape[:-1], 1), -torch.inf)
    row_sum = torch.zeros_like(row_max)
    step = 1 if problem.batch_invariant else max(1, 4 * CHUNK // max(1, problem.capacity))
    with torch.autocast(problem.device.type, enabled=False):
        for first in range(0, problem.tokens if problem.capacity else 0, step):
            at, keys, scores = slice(first, first + step), [], []
            for storage, source in zip(problem.storages, sources, strict=True):
                slots, room, size = source.slots(at), storage.pages * storage.page_size, max(1, storage.page_size)
                held = (slots >= 0) & (slots < room)
                k = queries.new_zeros(*slots.shape, queries.shape[-1])
                if room:
                    k = _gather(storage, source.cache, source.cache_scale, slots * held // size, slots % size, k.dtype)
                keys.append(k.where(held[..., None], 0))
                s = (queries[at] @ keys[-1].mT * problem.scale).where(held[:, None], torch.nan)
                scores.append(s.masked_fill(slots[:, None] < 0, -torch.inf))
            s = torch.cat(scores, -1)
            row_max[at] = s.amax(-1, keepdim=True)
            p = (s - row_max[at].masked_fill(row_max[at] == -torch.inf, 0)).exp()
            out[at], row_sum[at] = p @ torch.cat(keys, 1)[..., : problem.latent], p.sum(-1, keepdim=True)
    return _finish(problem, out, row_max, row_sum, sinks)


def decode(
    problem: Problem,
    q: Sequence[Tensor],
    cache: Sequence[Tensor],
    lengths: Tensor,
    places: Tensor | None,
    cache_scale: Tensor | None,
    bounds: Tensor | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. Sequences go one by one, so none affects another's result.

    A row's largest score and its sum of weights are kept apart: added to a huge score, the sum would be rounded away.
    """
    device, storage, dtype = problem.device, problem.storage, torch.promote_types(problem.dtype, torch.float32)
    owners, queries = torch.arange(problem.batch, device=device), torch.cat(list(q), -1).to(dtype)
    barren = storage.pages == 0 or len(lengths) == 0  # there is no page to gather from
    if bounds is not None:
        (owners, lengths), queries = _by_token(problem, lengths, bounds), queries[:, None]
    overlong, lengths = lengths.long() > problem.capacity, lengths.long().clamp(0, problem.capacity)
    if barren:
        overlong, lengths = overlong | (lengths > 0), lengths * 0
    out = queries.new_zeros(*queries.shape[:-1], problem.latent)
    row_max = queries.new_full((*queries.shape[:-1], 1), -torch.inf)
    row_sum = torch.zeros_like(row_max).masked_fill(overlong[:, None, None, None], torch.nan)
    # A graph must serve any later lengths, and may not read the present ones.
    capturing = not barren and device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    hidden = torch.arange(problem.queries - 1, -1, -1, device=device)[:, None, None] * problem.causal
    with torch.autocast(device.type, enabled=False):
        for b, longest in enumerate([problem.capacity] * problem.batch if capturing else lengths.tolist()):
            for first in range(0, longest, CHUNK):
                keys = torch.arange(first, min(first + CHUNK, longest), device=device)
                pages, rows = _locate(problem, places, owners[b : b + 1], keys)
                live = (keys < lengths[b]) & (pages >= 0) & (pages < storage.pages)
                k = _gather(storage, cache, cache_scale, pages * live, rows, dtype).masked_fill(~live[:, None], 0)
                s = (queries[b] @ k.T * problem.scale).where(live, torch.nan)
                s = s.masked_fill(keys >= lengths[b] - hidden, -torch.inf)
                new_max = torch.maximum(row_max[b], s.amax(-1, keepdim=True))
                finite = new_max.masked_fill(new_max == -torch.inf, 0)
                p, rescale = (s - finite).exp(), (row_max[b] - finite).exp()
                out[b] = out[b] * rescale + p @ k[:, : problem.latent]
                row_max[b], row_sum[b] = new_max, row_sum[b] * rescale + p.sum(-1, keepdim=True)
    return _finish(problem, out, row_max, row_sum, sinks)


def append(
    storage: Storage, cache: Sequence[Tensor], new: Sequence[Tensor], slots: Tensor, cache_scale: Tensor | None
) -> None:
    kept = slots >= 0
    values, slots = torch.cat(list(new), -1)[kept], slots[kept].long()
    at = (slots // storage.page_size, slots % storage.page_size)
    if token := storage.token:
        fields = token_formats.fields(_paged(storage, cache[0]), token)
        for field, piece in zip(fields, token_formats.encode(values, token), strict=True):
            field[at] = piece
        return
    if cache_scale is None:
        data = values.to(cache[0].dtype)
    elif storage.format == "fp8":
        data = formats.to_fp8(values, cache_scale).view(torch.uint8)
    else:
        data, _block_scales(storage, cache_scale)[at] = formats.to_mxfp4(values)
    for part, piece in zip(cache, data.split([part.shape[-1] for part in cache], -1), strict=True):
        _paged(storage, part.view(data.dtype))[at] = piece
