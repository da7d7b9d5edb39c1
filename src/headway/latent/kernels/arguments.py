"""The named tuples that the decoding kernels take. Strides and offsets count elements."""

from typing import Any, NamedTuple


class QueryPart(NamedTuple):
    """The latent or the rotary values of the queries, which begin `offset` into the buffer."""

    data: Any
    offset: Any
    sequence_stride: Any
    query_stride: Any
    head_stride: Any


class Queries(NamedTuple):
    """A sequence has `count * heads` rows, query by query. `causal` is 0 or 1, and `scale` is in base 2."""

    latent: Any
    rope: Any
    count: Any
    heads: Any
    causal: Any
    scale: Any


class CachePart(NamedTuple):
    """The latent values, the rotary values or the scales of a cache. Quantised values are typed as bytes."""

    data: Any
    offset: Any
    page_stride: Any
    row_stride: Any


class Cache(NamedTuple):
    """A packed cache counts as pages of one token."""

    latent: Any
    rope: Any
    scales: Any
    pages: Any


class Batch(NamedTuple):
    """`places` is the block table or the packed starts. No length counts for more than `capacity`."""

    lengths: Any
    places: Any
    table_stride: Any
    table_width: Any
    size: Any
    capacity: Any


class Results(NamedTuple):
    """The outputs, and scratch for the parts of split sequences.

    `parts` holds normalised float32 outputs `[slots, rows, latent]`, and from `lses_at` their base-2 LSEs. A part goes
    to the slot with its run's number, but the first part of a sequence to one `spare_slots` further.
    """

    out: Any
    lse: Any
    parts: Any
    lses_at: Any
    spare_slots: Any
