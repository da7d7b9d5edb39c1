"""The named tuples that the paged kernels take. Strides count elements, and have 64 bits."""

from typing import Any, NamedTuple


class Values(NamedTuple):
    """A tensor `[entries, rows, heads, columns]`. A cache's entries are its pages. fp8 is typed as bytes."""

    data: Any
    entry_stride: Any
    row_stride: Any
    head_stride: Any
    column_stride: Any


class Table(NamedTuple):
    """A small tensor `[sequences, items]`. The stride of an axis that it lacks, or is broadcast along, is 0."""

    data: Any
    sequence_stride: Any
    item_stride: Any


class Drafts(NamedTuple):
    """A draft mask `[sequences, count, count]`, typed as bytes."""

    data: Any
    sequence_stride: Any
    row_stride: Any
    column_stride: Any
    count: Any


class Batch(NamedTuple):
    """The sequences, and which keys their queries see. A window's side with no limit is merely very wide.

    A strip has `size` items, and an entry of q has `queries`. `items` holds the pointer to a packed call's list of
    them, its bounds and its count of sequences. It and `drafts` are empty where a call has none.
    """

    size: Any
    queries: Any
    kv_heads: Any
    group: Any
    pages: Any
    capacity: Any
    left: Any
    right: Any
    offset: Any
    offsets: Any
    kv_lengths: Any
    q_lengths: Any
    block_table: Any
    items: Any
    drafts: Any


class Scoring(NamedTuple):
    """What turns products into scores, and sums into outputs."""

    mods: Any  # a `ModArgs`, for the score function
    q_descale: Any
    k_descale: Any
    v_descale: Any


class Results(NamedTuple):
    """The outputs, and the float32 scratch that holds sequences' splits. `results.py` has its layout."""

    out: Any
    lse: Any
    sinks: Any
    scratch: Any
    split_rows: Any
    slots: Any
