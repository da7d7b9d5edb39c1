"""The calls in which one rank's rows meet another's keys."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from headway.call.masks import Mask
from headway.integrations.distributed.seeds import seed_for
from headway.integrations.distributed.sequence import chunks_of, dealt

_HALVES = ((0,), (1,))
_BOTH = (0, 1)


class Block(NamedTuple):
    """`rows` and `keys` index the two shares. `options` are for `headway.functional`."""

    rows: slice
    keys: slice
    options: dict[str, Any]


def _pairs(rank: int, source: int, ranks: int, chunk: int, options: Mapping[str, Any]) -> Iterator[tuple[Any, ...]]:
    """Which halves of the rows and of the keys meet, and how the mask lies between them."""
    causal, window = options["causal"], options["window"]
    if window is None and options["alibi_slopes"] is None:
        # Only the order of positions counts, and a share keeps that.
        if not causal or source == rank:
            yield _BOTH, _BOTH, {}
        else:
            yield *((_BOTH, (0,)) if source < rank else ((1,), _BOTH)), {"causal": False}
        return
    left, right = window or (None, None)
    right = 0 if causal else right
    for rows, q_chunk in zip(_HALVES, chunks_of(rank, ranks), strict=True):
        for keys, k_chunk in zip(_HALVES, chunks_of(source, ranks), strict=True):
            offset = (q_chunk - k_chunk) * chunk
            if offset == 0 or ((left is None or offset - left < chunk) and (right is None or -offset - right < chunk)):
                yield rows, keys, {"q_offset": offset}


def _length_within(lengths: Tensor | None, chunks: list[int], size: int) -> Tensor | None:
    """How many positions of these chunks lie below each length. They are the first ones, since chunks are in order."""
    if lengths is None:
        return None
    first, *rest = ((lengths.clamp(chunk * size, (chunk + 1) * size) - chunk * size) for chunk in chunks)
    return sum(rest, first)


def blocks(rank: int, source: int, ranks: int, sizes: tuple[int, int], options: Mapping[str, Any]) -> list[Block]:
    """`sizes` are the lengths of a chunk of rows and of keys, and `options` are the whole sequence's."""
    found: list[Block] = []
    for *halves, diagonal in _pairs(rank, source, ranks, sizes[0], options):
        own = dict(options) | diagonal
        rows, keys = (slice(at[0] * size, (at[-1] + 1) * size) for at, size in zip(halves, sizes, strict=True))
        for name, holder, at, size in zip(("q_lengths", "kv_lengths"), (rank, source), halves, sizes, strict=True):
            own[name] = _length_within(options[name], [chunks_of(holder, ranks)[half] for half in at], size)
        if (ids := own.pop("segment_ids")) is not None:
            own["mask"] = Mask.from_segments(dealt(ids, 1, rank, ranks)[:, rows], dealt(ids, 1, source, ranks)[:, keys])
        if options["dropout_seed"] is not None:
            own["dropout_seed"] = seed_for(options["dropout_seed"], 4 * (rank * ranks + source) + len(found))
        if source != rank or halves[0] != halves[1]:  # a sink counts once, where rows meet themselves
            own["sinks"] = None
        found.append(Block(rows, keys, own))
    return found
