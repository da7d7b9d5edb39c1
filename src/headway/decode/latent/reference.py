"""Latent decoding and appending, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headway.call.pages import check_lengths, check_pages
from headway.decode.latent import formats
from headway.decode.latent.problem import Problem, Storage

CHUNK = 4096
"""Keys are gathered so many at a time, so that memory does not grow with a sequence's length."""


def _paged(storage: Storage, x: Tensor) -> Tensor:
    return x[:, None] if storage.packed else x


def _block_scales(storage: Storage, cache_scale: Tensor) -> Tensor:
    leading = storage.views[0].shape[:-1]
    return _paged(storage, formats.unpadded(cache_scale, leading, sum(storage.widths) // formats.BLOCK))


def _gather(
    storage: Storage, cache: Sequence[Tensor], scale: Tensor | None, pages: Tensor, rows: Tensor, dtype: torch.dtype
) -> Tensor:
    """The values of the tokens at `[pages, rows]`."""
    stored = cache if scale is None else [part.view(torch.uint8) for part in cache]
    data = torch.cat([_paged(storage, part)[pages, rows] for part in stored], -1)
    if scale is None:
        return data.to(dtype)
    if storage.format == "fp8":
        return formats.from_fp8(data.view(torch.float8_e4m3fn), scale, dtype)
    return formats.from_mxfp4(data, _block_scales(storage, scale)[pages, rows], dtype)


def _locate(problem: Problem, places: Tensor | None, sequence: int, keys: Tensor) -> tuple[Tensor, Tensor]:
    if places is None:
        return torch.full_like(keys, sequence), keys
    if problem.addressing == "packed":
        return places[sequence] + keys, torch.zeros_like(keys)
    return places[sequence, keys // problem.storage.page_size], keys % problem.storage.page_size


def check_keys(problem: Problem, lengths: Tensor, places: Tensor | None) -> None:
    """Refuse a call whose cache lacks a key. This reads the lengths and places, so they should be on the host."""
    storage, paged = problem.storage, problem.addressing == "table"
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


def decode(
    problem: Problem,
    q: Sequence[Tensor],
    cache: Sequence[Tensor],
    lengths: Tensor,
    places: Tensor | None,
    cache_scale: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The output and the LSE. Sequences go one by one, so none affects another's result.

    A row's largest score and its sum of weights are kept apart: added to a huge score, the sum would be rounded away.
    """
    device, storage, dtype = problem.device, problem.storage, torch.promote_types(problem.dtype, torch.float32)
    overlong = lengths.long() > problem.capacity
    queries, lengths = torch.cat(list(q), -1).to(dtype), lengths.long().clamp(0, problem.capacity)
    if storage.pages == 0:  # there is no page to gather from
        overlong, lengths = overlong | (lengths > 0), lengths * 0
    out = queries.new_zeros(*queries.shape[:-1], problem.latent)
    row_max = queries.new_full((*queries.shape[:-1], 1), -torch.inf)
    row_sum = torch.zeros_like(row_max).masked_fill(overlong[:, None, None, None], torch.nan)
    # A graph must serve any later lengths, and may not read the present ones.
    capturing = storage.pages > 0 and device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    hidden = torch.arange(problem.queries - 1, -1, -1, device=device)[:, None, None] * problem.causal
    with torch.autocast(device.type, enabled=False):
        for b, longest in enumerate([problem.capacity] * problem.batch if capturing else lengths.tolist()):
            for first in range(0, longest, CHUNK):
                keys = torch.arange(first, min(first + CHUNK, longest), device=device)
                pages, rows = _locate(problem, places, b, keys)
                live = (keys < lengths[b]) & (pages >= 0) & (pages < storage.pages)
                k = _gather(storage, cache, cache_scale, pages * live, rows, dtype).masked_fill(~live[:, None], 0)
                s = (queries[b] @ k.T * problem.scale).where(live, torch.nan)
                s = s.masked_fill(keys >= lengths[b] - hidden, -torch.inf)
                new_max = torch.maximum(row_max[b], s.amax(-1, keepdim=True))
                finite = new_max.masked_fill(new_max == -torch.inf, 0)
                p, rescale = (s - finite).exp(), (row_max[b] - finite).exp()
                out[b] = out[b] * rescale + p @ k[:, : problem.latent]
                row_max[b], row_sum[b] = new_max, row_sum[b] * rescale + p.sum(-1, keepdim=True)
    return (out / row_sum).where(row_sum != 0, 0).to(problem.dtype), (row_max + row_sum.log())[..., 0].mT.contiguous()


def append(
    storage: Storage, cache: Sequence[Tensor], new: Sequence[Tensor], slots: Tensor, cache_scale: Tensor | None
) -> None:
    kept = slots >= 0
    values, slots = torch.cat(list(new), -1)[kept], slots[kept].long()
    at = (slots // storage.page_size, slots % storage.page_size)
    if cache_scale is None:
        data = values.to(cache[0].dtype)
    elif storage.format == "fp8":
        data = formats.to_fp8(values, cache_scale).view(torch.uint8)
    else:
        data, _block_scales(storage, cache_scale)[at] = formats.to_mxfp4(values)
    for part, piece in zip(cache, data.split([part.shape[-1] for part in cache], -1), strict=True):
        _paged(storage, part.view(data.dtype))[at] = piece
