"""The tables through which kernels read a mask. All three kinds divide it into square blocks, most of `BLOCK`.

**Ranges.** Row `i` sees key `j` if `ranges[i, 0] <= labels[j] < ranges[i, 1]`. For each block of rows, `by_rows` has
four numbers: the key blocks from the first to the fourth hold all that those rows see, and the rows see the whole of
those from the second to the third. A fifth is 0 if every label is its key's position. `by_keys` has the same for each
block of keys. Both end in a spare line of zeros, since tracing would otherwise tell one block from several.

**Tiles.** For each block of rows, `by_rows` has a line of three columns, with an entry for each key block and one more:

    RANK    how many of the blocks before this one are not hidden
    ORDER   the blocks that are not hidden, in order
    SLOT    this block's index in `bits`, or else FULL or HIDDEN

`by_keys` is its transpose. `bits` is `[slots, BLOCK, 4]`: bit `j % 32` of word `j // 32` of a row is its key `j`.

**Chosen blocks** are seen whole, and may be half as wide. `by_rows` has one line for each head. It begins with the
place in that line at which each block of rows has its list, and where the last list ends. A list has the key blocks
that are seen, in order. `by_keys` is its transpose. There are no `bits`.

Tables are contiguous int32. Only `compact_tiles` waits for the device.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from headway.blocks import masking
from headway.runtime.operator import define_operator
from headway.runtime.sizes import cdiv
from headway.runtime.vmap import Samples, define_vmap

BLOCK: int = masking.BLOCK.value
SLOT, FULL, HIDDEN = masking.SLOT.value, masking.FULL.value, masking.HIDDEN.value

_HULL: int = masking.HULL_COLUMNS.value
# Elements in one piece of the work, which bounds its temporaries.
_PIECE = 2**24
# Times eight bytes that are 0 or 1, this gathers them as the bits of the top byte.
_GATHER_BITS = 0x0102040810204080


class Tables(NamedTuple):
    """`by_rows` and `by_keys` begin with the axes `[B or 1, H or 1, blocks]`, `ranges` and `labels` with the first.

    A mask that is still plain `bools` has no others.
    """

    bools: Tensor | None = None
    by_rows: Tensor | None = None
    by_keys: Tensor | None = None
    ranges: Tensor | None = None
    labels: Tensor | None = None
    bits: Tensor | None = None


def blocks(length: int) -> int:
    return (length + BLOCK - 1) // BLOCK


def _extremes(x: Tensor) -> tuple[Tensor, Tensor]:
    """The least and greatest value in each block of `[B, L]`."""
    if spare := -x.shape[1] % BLOCK:
        x = torch.cat([x, x[:, -1:].expand(-1, spare)], 1)
    least, most = x.unflatten(1, (-1, BLOCK)).aminmax(dim=2)
    return least, most


def _hulls(some: Tensor, every: Tensor) -> Tensor:
    """Along the last axis: where `some` begins, the first run of `every`, and where `some` ends."""
    count = some.shape[-1]
    at = torch.arange(count, dtype=torch.int32, device=some.device)
    full_start = at.where(every, count).amin(-1)
    full_end = at.where(~every & (at > full_start[..., None]), count).amin(-1)
    return torch.stack([at.where(some, count).amin(-1), full_start, full_end, (at + 1).where(some, 0).amax(-1)], -1)


def _zero_spans(ranges: Tensor, labels: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    rows, keys = (ranges.new_zeros(ranges.shape[0], 1, blocks(x.shape[1]) + 1, _HULL) for x in (ranges, labels))
    return rows, keys


def _find_spans(ranges: Tensor, labels: Tensor, reach: Tensor) -> tuple[Tensor, Tensor]:
    (batch, q_len, _), kv_len = ranges.shape, labels.shape[1]
    if 0 in (batch, q_len, kv_len):
        return _zero_spans(ranges, labels)
    start, end = ranges.unbind(-1)
    live = start < end
    of_rows = (
        _extremes(start.where(live, BLOCK * blocks(kv_len)))[0] // BLOCK,
        _extremes(reach.where(live, 0))[1],
        _extremes(start)[1],
        _extremes(end)[0],
    )
    of_keys = (torch.arange(blocks(kv_len), dtype=torch.int32, device=ranges.device)[None], *_extremes(labels))
    labelled = (labels != torch.arange(kv_len, dtype=torch.int32, device=labels.device)).any(1).int()[:, None, None]

    def spans(own: tuple[Tensor, ...], other: tuple[Tensor, ...]) -> Tensor:
        step, pieces = max(1, _PIECE // 16 // (batch * other[0].shape[1])), []
        for first in range(0, own[0].shape[1], step):
            both = [x[:, first : first + step, None] for x in own], [x[:, None] for x in other]
            (low, high, last_start, first_end), (block, least, most) = both if own is of_rows else both[::-1]
            pieces.append(_hulls((low <= block) & (block * BLOCK < high), (last_start <= least) & (most < first_end)))
        hulls = torch.cat(pieces, 1)
        return pad(torch.cat([hulls, labelled.expand(*hulls.shape[:2], 1)], -1), (0, 0, 0, 1))[:, None]

    return spans(of_rows, of_keys), spans(of_keys, of_rows)


_spans = define_operator(
    "mask_spans(Tensor ranges, Tensor labels, Tensor reach) -> (Tensor, Tensor)", _find_spans, _zero_spans, title="Mask"
)


def _fold_spans(samples: Samples) -> list[Tensor]:
    """The labels may be shared by a batch, whose size is that of the ranges."""
    ranges, labels, reach = map(samples.stacked, range(3))
    spans = samples.call([x.flatten(0, 1) for x in (ranges, labels.expand(*ranges.shape[:2], -1), reach)])
    return [x.unflatten(0, ranges.shape[:2]) for x in spans]


define_vmap(_spans, _fold_spans)


def range_tables(ranges: Tensor, labels: Tensor, reach: Tensor) -> Tables:
    """A row's keys lie between two positions: the start of its range, and its `reach`, which is `[B, Lq]`."""
    ranges, labels = ranges.int().contiguous(), labels.int().contiguous()
    by_rows, by_keys = _spans(ranges, labels, reach.int())
    return Tables(None, by_rows, by_keys, ranges, labels)


def _pack(bools: Tensor) -> tuple[Tensor, Tensor]:
    """From `[..., rows, keys]`, each block's bits, and FULL, HIDDEN or 0. An axis of one fills a whole block."""
    *outer, rows, keys = bools.shape
    whole = bools.new_zeros(*outer, blocks(rows) * BLOCK, blocks(keys) * BLOCK, dtype=torch.uint8)
    whole[..., : BLOCK if rows == 1 else rows, : BLOCK if keys == 1 else keys] = bools
    packed = whole.view(torch.int64).mul_(_GATHER_BITS).bitwise_right_shift_(56).to(torch.uint8).view(torch.int32)
    bits = packed.view(*outer, blocks(rows), BLOCK, blocks(keys), 4).transpose(-3, -2).contiguous()
    least, most = bits.flatten(-2).aminmax(dim=-1)
    return bits, torch.where(least == most, FULL * (most == -1) + HIDDEN * (most == 0), 0).int()


def _lines(slots: Tensor) -> Tensor:
    shown = slots != HIDDEN
    order = shown.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    columns = pad(shown.cumsum(-1), (1, 0)), pad(order, (0, 1)), pad(slots, (0, 1))
    return torch.stack([x.int() for x in columns], -1).contiguous()


def tile_tables(bools: Tensor, q_len: int, kv_len: int, *, by_keys: bool) -> Tables:
    """Tables that keep the bits of every block of a mask with four axes. Those of size 1 are broadcast."""
    bits, states = _pack(bools[tuple(slice(None if stride else 1) for stride in bools.stride())])
    slots = torch.arange(states.numel(), dtype=torch.int32, device=bools.device).view_as(states)
    slots = slots.where(states == 0, states)[..., : blocks(q_len), : blocks(kv_len)]
    slots = slots.expand(*bools.shape[:2], blocks(q_len), blocks(kv_len))
    return Tables(None, _lines(slots), _lines(slots.mT) if by_keys else None, bits=bits.view(-1, BLOCK, 4))


def compact_tiles(piece: Callable[[slice, slice, slice], Tensor], shape: Sequence[int], device: torch.device) -> Tables:
    """Tables that keep the bits of partial blocks alone. `piece` cuts bools from `[B * H, Lq, Lk]`."""
    batch, heads, q_len, kv_len = shape
    slots = torch.empty(batch * heads, blocks(q_len), blocks(kv_len), dtype=torch.int32, device=device)
    room = _PIECE // BLOCK**2
    steps: list[int] = []
    for size in reversed(slots.shape):
        steps.insert(0, max(1, min(size, room)))
        room //= steps[0]
    kept, count = [slots.new_zeros(0, BLOCK, 4)], 0
    for corner in itertools.product(*(range(0, size, step) for size, step in zip(slots.shape, steps, strict=True))):
        batch_heads, rows, keys = (slice(at, at + n) for at, n in zip(corner, steps, strict=True))
        bits, states = _pack(piece(batch_heads, *(slice(x.start * BLOCK, x.stop * BLOCK) for x in (rows, keys))))
        partial = states == 0
        places = partial.flatten().cumsum(0).view_as(states) + count - 1
        slots[batch_heads, rows, keys] = places.where(partial, states)
        kept.append(bits[partial])
        count += len(kept[-1])
    slots = slots.unflatten(0, (batch, heads))
    kept.append(slots.new_zeros(1, BLOCK, 4))  # so that `look_up` always has one to read
    return Tables(None, _lines(slots), _lines(slots.mT), bits=torch.cat(kept))


class Grid(NamedTuple):
    """The lengths that a mask was made for, and the size of its blocks if they are chosen."""

    q_len: int
    kv_len: int
    block: int | None = None


def _as_lines(codes: Tensor, count: int, others: int) -> Tensor:
    """From sorted `own * others + other` for each pair of blocks. Gaps come last, and are `count * others`."""
    firsts = (torch.arange(count + 1, device=codes.device) * others).expand(*codes.shape[:2], -1).contiguous()
    return torch.cat([torch.searchsorted(codes, firsts) + (count + 1), codes % max(1, others)], -1).int()[:, :, None]


def chosen_tables(indices: Tensor, sides: tuple[int, int], q_len: int, kv_len: int) -> tuple[Tables, Grid]:
    """From lists `[B, H, row blocks, n]` of blocks whose `sides` are multiples of 64. What is no block is a gap."""
    block = BLOCK // 2 if sides[0] % BLOCK or sides[1] % BLOCK else BLOCK
    rows, keys, across = cdiv(q_len, block), cdiv(kv_len, block), sides[1] // block
    row = torch.arange(rows, device=indices.device)[:, None]
    lists = indices.index_select(2, row[:, 0] * block // sides[0]).sort().values.long()
    lists = lists.where(lists != pad(lists, (1, 0), value=-1)[..., :-1], -1).clamp(-1, keys)
    key = (lists[..., None] * across + torch.arange(across, device=row.device)).flatten(-2)
    seen = (key >= 0) & (key < keys)
    by_rows, by_keys = (
        x.where(seen, rows * keys).flatten(2).sort().values for x in (row * keys + key, key * rows + row)
    )
    return Tables(None, _as_lines(by_rows, rows, keys), _as_lines(by_keys, keys, rows)), Grid(q_len, kv_len, block)


def _chosen_bools(by_rows: Tensor, rows: int, keys: int) -> Tensor:
    """`[B, H, rows + 1, keys]`, in blocks. The last row takes the gaps."""
    firsts, key = by_rows[:, :, 0, : rows + 1].contiguous(), by_rows[:, :, 0, rows + 1 :]
    places = (torch.arange(key.shape[-1], device=key.device) + (rows + 1)).expand_as(key).int().contiguous()
    cells: Tensor = (torch.searchsorted(firsts, places, right=True) - 1) * keys + key
    hidden: Tensor = key.new_zeros(*key.shape[:2], (rows + 1) * keys, dtype=torch.bool)
    return hidden.scatter(-1, cells, True).view(*key.shape[:2], rows + 1, keys)


def pick(x: Tensor, *indices: Tensor) -> tuple[Tensor, ...]:
    """`indices` into the first axes of `x`, but with 0 for each axis of size 1."""
    return tuple(at if size != 1 else at.new_zeros((1,) * at.ndim) for at, size in zip(indices, x.shape, strict=False))


def look_up(tables: Tables, grid: Grid | None, sequences: Tensor, heads: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    """Whether each pair is seen. The indices broadcast against each other, and are all in range."""
    bools, by_rows, _, ranges, labels, bits = tables
    if by_rows is not None and grid is not None and (size := grid.block):
        bools = _chosen_bools(by_rows, cdiv(grid.q_len, size), max(1, cdiv(grid.kv_len, size)))
        rows, keys = rows // size, keys // size
    if bools is not None:
        return bools[pick(bools, sequences, heads, rows, keys)]
    if ranges is not None and labels is not None:
        label, (start, end) = labels[*pick(labels, sequences), keys], ranges[*pick(ranges, sequences), rows].unbind(-1)
        return (start <= label) & (label < end)
    assert by_rows is not None and bits is not None
    slot = by_rows[*pick(by_rows, sequences, heads), rows // BLOCK, keys // BLOCK, SLOT]
    word = bits[slot.clamp(min=0), rows % BLOCK, keys % BLOCK // 32]
    return torch.where(slot < 0, slot == FULL, (word >> (keys % 32).int() & 1).bool())
