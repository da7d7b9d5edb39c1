"""The named tuples that the decoding kernels take. Strides and offsets count elements."""

from typing import Any, NamedTuple


class Rows(NamedTuple):
    """Rows of values on pages, `offset` into a buffer. For queries, a page is a sequence."""

    data: Any
    offset: Any
    page_stride: Any
    row_stride: Any


class Queries(NamedTuple):
    """A sequence has `count * heads` rows, query by query. `causal` is 0 or 1, and `scale` is in base 2.

    `descale` holds a pointer to a further factor of the scores, or is empty.
    """

    latent: Any
    rope: Any
    count: Any
    heads: Any
    causal: Any
    scale: Any
    descale: Any


class Cache(NamedTuple):
    """A packed cache counts as pages of one token. Quantised values are typed as bytes.

    `stand_in` has a page of scratch for each program, which reads NaN there for a key that the cache does not hold.
    """

    latent: Any
    rope: Any
    scales: Any
    pages: Any
    stand_in: Any


class Batch(NamedTuple):
    """`places` is the block table or the packed starts, and spans `entries`.

    A sequence has room for `capacity` keys. Any greater length counts as `overrun`, at which every query sees a key
    beyond that room.
    """

    lengths: Any
    places: Any
    table_stride: Any
    entries: Any
    size: Any
    capacity: Any
    overrun: Any


class Results(NamedTuple):
    """The outputs, and scratch for sequences' splits.

    `splits` holds outputs `[slots, rows, latent]`, and from `lses_at` float32 `[slots, rows, 2]`: a base-2 LSE, and
    what its rounding lost. A split goes to the slot with its run's number, but the first split of a sequence to one
    `spare_slots` further.
    """

    out: Any
    lse: Any
    splits: Any
    lses_at: Any
    spare_slots: Any


class Items(NamedTuple):
    """A packed call's batch: `size` records from `list_items`, each of up to so many `tokens` of one of `sequences`."""

    size: Any
    records: Any
    tokens: Any
    causal: Any
    sequences: Any


class List(NamedTuple):
    """Each token's `capacity` slots of a cache, `stride` apart. `counts` is read only if the list is `counted`."""

    indices: Any
    stride: Any
    capacity: Any
    counts: Any
    counted: Any


class Lists(NamedTuple):
    """A sparse call's batch: `size` tokens, with one list each or two. The second is of the `extra` cache."""

    size: Any
    lists: Any
    extra: Any


class TokenResults(NamedTuple):
    """`Results` that are stored by token. A split's statistics are a level near its largest score, and the log of
    its sum from that level. Where largest scores are returned, the level is that score.

    The LSE's last axis has `line` tokens, and any largest scores follow it, at `peaks_at`.
    """

    out: Any
    lse: Any
    splits: Any
    lses_at: Any
    spare_slots: Any
    sinks: Any
    line: Any
    peaks_at: Any
