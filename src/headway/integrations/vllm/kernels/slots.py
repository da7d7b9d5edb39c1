"""Turn each token's list of positions in its request into a list of the cache's slots."""

import triton
import triton.language as tl

_BLOCK = tl.constexpr(1024)


@triton.jit
def list_slots(
    positions,
    positions_stride,
    width,
    bounds,
    lengths,
    requests,
    table,
    table_stride,
    capacity,
    slots,
    counts,
    PAGE_SIZE: tl.constexpr,
):
    """A program owns one token. Its count reaches to the last entry of its list that is no gap."""
    token, lanes = tl.program_id(0), tl.arange(0, _BLOCK)
    # A token's request is the first that has not ended by its row. A graph's spare tokens come after them all.
    request = 0
    for first in range(0, requests, _BLOCK):
        ends = tl.load(bounds + 1 + first + lanes, first + lanes < requests, token + 1)
        request += tl.sum((ends <= token).to(tl.int32))
    length = tl.minimum(tl.load(lengths + request, request < requests, 0), capacity)
    count = 0
    for first in range(0, width, _BLOCK):
        entries = first + lanes
        position = tl.load(positions + token * positions_stride + entries, entries < width, -1)
        chosen = (position >= 0) & (position < length)
        page = tl.load(table + request * table_stride + position // PAGE_SIZE, chosen, 0)
        slot = tl.where(chosen, page * PAGE_SIZE + position % PAGE_SIZE, -1)
        tl.store(slots + token.to(tl.int64) * width + entries, slot, entries < width)
        count = tl.maximum(count, tl.max(tl.where(chosen, entries + 1, 0)))
    tl.store(counts + token, count)
