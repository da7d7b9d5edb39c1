"""The named tuples that the decoding kernels take. Strides and offsets count elements."""

from typing import Any, NamedTuple


class Rows(NamedTuple):
    """Rows of values on pages, `offset` into a buffer. For queries, a page is a sequence."""

    data: Any
    offset: Any
    page_stride: Any
    row_stride: Any


class Queries(NamedTuple):
    """A sequence has `count * heads` rows, query by query. `causal` is 0 or 1, and `scale` is in base 2."""

    latent: Any
    rope: Any
    count: Any
    heads: Any
    causal: Any
    scale: Any


class Cache(NamedTuple):
    """A packed cache counts as pages of one token. Quantised values are typed as bytes."""

    latent: Any
    rope: Any
    scales: Any
    pages: Any


class Batch(NamedTuple):
    """`places` is the block table or the packed starts, and spans `entries`. No length counts for over `capacity`."""

    lengths: Any
    places: Any
    table_stride: Any
    entries: Any
    size: Any
    capacity: Any


class Results(NamedTuple):
    """The outputs, and scratch for the parts of split sequences.

    `parts` holds outputs `[slots, rows, latent]`, and from `lses_at` their base-2 LSEs as float32. A part goes to the
    slot with its run's number, but the first part of a sequence to one `spare_slots` further.
    """

    out: Any
    lse: Any
    parts: Any
    lses_at: Any
    spare_slots: Any
