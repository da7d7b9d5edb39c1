"""Find the tokens that a sequence's rows belong to, and store their results there, with any sinks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from headway.blocks.softmax import LN2, join_sink
from headway.decode.latent.kernels.schedule import keys_hidden, locate_output, locate_queries, split_lses
from headway.decode.paged.kernels.items import read_items


class Tokens(NamedTuple):
    """`count` of q's tokens, from `first` on. Their keys are those of `owner`, which is negative if they have none."""

    owner: Any
    first: Any
    count: Any


@triton.jit
def tokens_of(queries, batch, sequence, CUT: tl.constexpr):
    if CUT.unit == "item":
        owner, token, count, first = read_items(batch.records, sequence)
        return Tokens(owner, token + first, tl.minimum(count - first, batch.tokens))
    else:
        return Tokens(sequence, sequence * queries.count, queries.count)


@triton.jit
def locate_tokens(queries, part, tokens, rows, CUT: tl.constexpr):
    """Pointers to the tokens' rows in one part of q, and which of them there are."""
    if CUT.unit == "item":
        lines = locate_queries(part, tokens.first + rows // queries.heads, rows % queries.heads)
    else:
        lines = locate_queries(part, tokens.owner, rows)
    return lines, rows < tokens.count * queries.heads


@triton.jit
def keys_hidden_from(queries, tokens, rows, CUT: tl.constexpr):
    """As `keys_hidden`. An item may have fewer tokens than there is room for."""
    hidden = keys_hidden(queries, rows)
    return tl.maximum(hidden - (queries.count - tokens.count), 0) if CUT.unit == "item" else hidden


@triton.jit
def store_statistics(queries, results, tokens, slot, rows, row_max, row_sum, ENDING: tl.constexpr):
    """Store a split's statistics, or with no slot the LSEs. Returns the share of each row that its sink leaves."""
    live, heads = rows < tokens.count * queries.heads, rows % queries.heads
    share, lse = 1.0, (row_max + tl.log2(row_sum)) * LN2
    if ENDING.sinks:
        sinks = tl.load(results.sinks + heads).to(tl.float32)
        share, joined = join_sink(row_max * LN2, row_sum, tl.where(sinks > 1e38, 1e38, sinks))
        share = tl.where(slot < 0, share, 1.0)
        if not ENDING.keys_only:
            lse = joined
    if slot < 0:
        token = tokens.first + rows // queries.heads
        lines = (token // results.line).to(tl.int64) * queries.heads + heads
        cells = results.lse + lines * results.line + token % results.line
        tl.store(cells, lse, live)
        if ENDING.keys_only:
            tl.store(cells + results.peaks_at, tl.where(row_sum == row_sum, row_max * LN2, row_sum), live)
    else:
        pairs = locate_output(queries, split_lses(results), slot, rows, 2)
        tl.store(pairs, row_max, live)
        tl.store(pairs + 1, tl.log2(row_sum), live)
    return share


@triton.jit
def store_rows(queries, results, tokens, slot, rows, columns, out, WIDTH: tl.constexpr):
    """Store normalised rows as a split, or with no slot as the output. `rows` and `columns` broadcast to `out`."""
    first = tl.where(slot < 0, tokens.first, slot * queries.count).to(tl.int64) * queries.heads
    cells = tl.where(slot < 0, results.out, results.splits) + (first + rows) * WIDTH + columns
    tl.store(cells, out.to(results.out.dtype.element_ty), rows < tokens.count * queries.heads)
