"""The trace of a dense kernel that visits the score matrix: the forward, dK/dV or dQ.

`blocks/tiles.py` runs for many programs at once, with the arguments of the kernel's own launch.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.blocks import masking, tiles, views
from headway.call.strides import outer_strides
from headway.dense import reference
from headway.dense.common import splits
from headway.dense.hopper.backward import order
from headway.dense.kernels import KERNELS
from headway.dense.tilings import GRADIENTS
from headway.runtime.sizes import cdiv
from headway.tracing.base import Trace
from headway.tracing.blocks import Block, spread
from headway.tracing.cards import balance, describe_card
from headway.tracing.dense_call import DenseCall
from headway.tracing.machine import Machine, arguments
from headway.tracing.model import Patch, Program, Sheet, Tile, Totals
from headway.tracing.numbers import Values
from headway.tracing.values import as_portable, run_program

_CHUNK = 2**17
_MOST_DISTINCT = 2**24
_MOST_MASKED_SCORES = 2**31
_MOST_DRAWN = 128
_BY_ROW = ("lse", "delta")


class Traffic(NamedTuple):
    """The tensors whose tiles a program reads once, writes once, and streams. `products` are over q's and v's width."""

    reads: tuple[str, ...]
    writes: tuple[str, ...]
    streams: tuple[str, ...]
    products: tuple[int, int]


_TRAFFIC = {
    "forward": Traffic(("q",), ("out", "lse"), ("k", "v"), (1, 1)),
    "dkdv": Traffic(("k", "v"), ("dk", "dv"), ("q", "dout", *_BY_ROW), (2, 2)),
    "dq": Traffic(("q", "dout", *_BY_ROW), ("dq",), ("k", "v"), (2, 1)),
    "few keys": Traffic(("k", "v"), ("dk", "dv"), ("q", "dout", *_BY_ROW, "dq"), (3, 2)),
    "few rows": Traffic(("q", "dout", *_BY_ROW), ("dq",), ("k", "v", "dk", "dv"), (3, 2)),
}


def view(call: DenseCall, name: str) -> views.View:
    """With its base at 0, so that pointers into it are element offsets."""
    return views.View(0, *outer_strides(call.problem, name, call.strides(name)))


def _take(blocks: Any, index: Tensor) -> Any:
    """Some programs' values, from a block or from named tuples of blocks."""
    if isinstance(blocks, tuple):
        return type(blocks)(*(_take(block, index) for block in blocks))
    return blocks[index] if blocks.shape else blocks


def _seen_pairs(work: tiles.Work, stacked: int) -> Tensor:
    """In each program's whole head, whose rows are those of so many `stacked` heads."""
    rows, keys = work.q.length.data // stacked, work.kv.length.data

    def ramp(end: Tensor) -> Tensor:
        """The sum of `clamp(i, 0, keys)` for every `i` below `end`."""
        rising = end.clamp(min=0).minimum(keys)
        return torch.add(rising * (rising - 1) // 2, (end - keys).clamp(min=0) * keys)

    low, high = work.low.data, work.high.data + 1
    return stacked * (ramp(rows + high) - ramp(high) - ramp(rows + low) + ramp(low))


class _AllAtOnce(Machine):
    """A search branches, and so cannot run for every program at once. This counts a list's entries in its place."""

    def _global(self, value: Any) -> Any:
        return self._rank_in_list if value is masking.rank_in_list else super()._global(value)

    def _rank_in_list(self, line: Block, count: Block, tile: Block, per_block: int) -> Block:
        places, block = torch.arange(int(count.data.max())), (tile // per_block).data[..., None]
        listed = self.load(line[..., None] + places, places < count.data[..., None], 2**31 - 1).data
        return (tile % per_block) * (listed == block).any(-1) + (listed < block).sum(-1) * per_block  # type: ignore[no-any-return]


class DenseTrace(Trace):
    def __init__(self, call: DenseCall, part: int = 0) -> None:
        launch, tiling, kernel = call.launch(part), call.tiling.parts[part], KERNELS[call.tiling.kernel]
        args, self._tiling = arguments(launch), tiling
        self._call, self._machine, self._traffic = call, _AllAtOnce(call.extras), _TRAFFIC[call.pass_name]
        self._batch, self._order = self._machine.value((args["batch"], args["order"]))
        self._features, self._hopper = args["F"], tiling.on_hopper
        self._by_keys, self._one_loop = tiling.by_keys, kernel.rank > 0
        self._pairs = self._machine.value(args["pairs"]) if "pairs" in args else None
        self._own, self._step = (tiling.keys, tiling.rows) if self._by_keys else (tiling.rows, tiling.keys)
        self._group = call.problem.heads // call.problem.kv_heads if self._by_keys else 1
        self._heads = self._group // tiling.teams
        # Query heads of a group that share one block range. A listed mask may give each its own.
        self._alike = 1 if self._features.listed else self._heads
        # Each warpgroup of a Hopper kernel that owns rows has its own strip of them, and its own span.
        in_strips = self._hopper and not (self._by_keys or kernel.float32)
        self._strip = args["Q"].block[2] if in_strips else self._own
        # At head size 512 the Hopper forward's groups divide the columns, and each finds all the scores.
        self._repeats = cdiv(tiling.warps * 16, tiling.rows) if in_strips else 1
        self._widths = (tiling.width, tiling.v_width) if kernel.rank else (call.plan.width, call.plan.v_width)
        self._sums_dq = kernel.sums_dq
        if kernel.short and kernel.gives == GRADIENTS:  # all that stays on chip visits every tile
            self._traffic, self._strip = _TRAFFIC["few keys" if self._by_keys else "few rows"], self._own

        self.problem, self.card, self.grid = str(call), describe_card(call.card), launch.grid[:1]
        self.kernel = f"{tiling.kernel}, tiles of {tiling.rows} rows x {tiling.keys} keys"
        self.notes = list(call.notes)
        self._persistent = tiling.programs < tiling.work_tiles
        if self._persistent:
            how = "as they come free" if tiling.dynamic_schedule else "in turn"
            self.notes.append(f"The grid is persistent: it takes the programs listed here as items, {how}.")
        if self._strip != self._own:
            self.notes.append(f"Each strip of {self._strip} rows visits its own tiles.")
        if tiling.splits > 1:
            self.notes.append(f"Each tile is split in {tiling.splits} parts, in float32, which another kernel joins.")
        self._as_it_is = kernel.rank == 0 and tiling.splits == 1
        self.totals = self._totals()

    def runnable(self) -> Trace:
        return self if self._as_it_is else DenseTrace(as_portable(self._call))

    def values(self, id: int) -> Values:
        return run_program(self._call, self.program(id)) if self._as_it_is else self.runnable().values(id)

    def _locate(self, ids: Tensor, one_head: bool = False) -> tiles.Work:
        """With `one_head`, `ids` count in a grid that has only the first head of each batch entry."""
        batch, grid = self._batch, self._order
        if one_head:
            batch, grid = batch._replace(heads=1, group=1), grid._replace(batch_heads=batch.count, tail=1)
        work: tiles.Work = self._machine.call(
            tiles.locate, Block(ids), grid, batch, self._own, self._by_keys, self._features
        )
        return work

    def _first_head(self, work: tiles.Work) -> Any:
        """Of the query heads that a program visits."""
        if not self._by_keys:
            return work.head
        return self._machine.call(splits.heads_of, work, self._batch, self._order, self._features)[0]

    def _ranges(self, work: tiles.Work, size: int, whole: bool = False) -> dict[tuple[int, int], masking.BlockRange]:
        """For each strip of `size` of a program's own rows or keys, by its start and the head within a group.

        A program of a split tile has only its share of the block range, unless the `whole` is asked for.
        """
        find, shape = tiles.key_band, (self._batch.score_args, size, self._step, self._features)
        if self._by_keys:
            find, shape = tiles.row_span, (self._step, size)  # type: ignore[assignment]
        call, first_head, ranges = self._machine.call, self._first_head(work), {}
        for start in range(0, self._own, size):
            band = call(find, work, work.first + start, *shape)
            for member in range(0, self._heads, self._alike):
                rest = (work.first + start, self._batch.score_args, self._step, self._features)
                ranges[start, member] = call(masking.plan_range, band, work, first_head + member, *rest)
        if whole or not self._features.split:
            return ranges
        if size == self._own:
            return {at: call(splits.share, each, work, self._order, self._features) for at, each in ranges.items()}
        start, _, _, end = self._ranges(work, self._own)[0, 0].steps
        return {at: call(splits.between, block_range, start, end) for at, block_range in ranges.items()}

    def _tiles_at(self, block_range: masking.BlockRange, steps: Block) -> tuple[Tensor, Tensor]:
        """The tile of each step of a block range, and whether any mask is applied to it."""
        call, features = self._machine.call, self._features
        tile = call(masking.tile_at, block_range, steps, self._step, features)
        partial = call(masking.slot_of, block_range, tile, self._step, features) >= 0
        return tile.data, (call(masking.crosses_band, block_range, tile, features) | partial).data

    def _every_tile(self, block_range: masking.BlockRange) -> tuple[Tensor, Tensor, Tensor]:
        """Each visit's program and tile, and whether it is masked."""
        program, n = spread((block_range.steps.end - block_range.steps.start).data)
        own = _take(block_range, program)
        return program, *self._tiles_at(own, own.steps.start + n)

    def _count(self, work: tiles.Work) -> tuple[Tensor, Tensor]:
        """Each program's full and masked tiles."""
        full, masked = torch.zeros(2, *work.first.shape, dtype=torch.int64)
        for block_range in self._ranges(work, self._strip).values():
            if self._features.listed:
                program, _, needs_mask = self._every_tile(block_range)
                full.index_add_(0, program, (~needs_mask).long())
                masked.index_add_(0, program, needs_mask.long())
            else:
                full += self._machine.call(tiles.tile_count, block_range.steps, False).data
                masked += self._machine.call(tiles.tile_count, block_range.steps, True).data
        return full * self._alike, masked * self._alike

    def _count_tiles(self, ids: Sequence[int]) -> list[int]:
        return torch.add(*self._count(self._locate(torch.tensor(ids, dtype=torch.int64)))).tolist()

    def _row_bytes(self, names: Sequence[str]) -> int:
        problem = self._call.problem
        return sum(
            4 if name in _BY_ROW else problem.shape_of(name)[-1] * problem.dtype_of(name).itemsize for name in names
        )

    def _bytes(self, work: tiles.Work) -> int:
        own, other = (work.kv, work.q) if self._by_keys else (work.q, work.kv)
        traffic, plan, count = self._traffic, self._call.plan, 0
        read, written = (int((end - work.first).data.clamp(0, self._own).sum()) for end in (own.length, own.size))
        for block_range in self._ranges(work, self._own).values():
            start, end, length = block_range.steps.start.data, block_range.steps.end.data, other.length.data
            if self._features.listed:
                program, start, _ = self._every_tile(block_range)
                end, length = start + 1, _take(other.length, program).data
            count += int(((end * self._step).minimum(length) - start * self._step).clamp(min=0).sum())
        sums = 4 * self._widths[0] * self._sums_dq
        streamed = count * self._alike * (self._row_bytes(traffic.streams) + sums)
        out = self._row_bytes(traffic.writes)
        if self._features.split:
            out = sum(4 * {"lse": 2, "dq": plan.width, "dk": plan.width}.get(x, plan.v_width) for x in traffic.writes)
        return read * self._row_bytes(traffic.reads) + written * out + streamed

    def _seen(self, entries: int) -> int:
        """The pairs of a row and a key that are seen, in all heads. So many batch `entries` differ."""
        problem = self._call.problem
        if not problem.masked:
            work = self._locate(torch.arange(entries) * self._tiling.tiles, one_head=True)
            pairs = _seen_pairs(work, problem.q_size // (problem.period or problem.q_size))
            return sum(pairs.tolist()) * (problem.entries * problem.heads // entries)
        heads = problem.axes("mask")[1] if problem.has("mask") else problem.axes("mask_by_rows", 0)[1]
        if problem.entries * heads * problem.q_size * problem.kv_size > _MOST_MASKED_SCORES:
            raise ValueError(f"a trace counts a mask's scores one by one, and takes at most {_MOST_MASKED_SCORES:,}")
        fewer = problem._replace(heads=heads, device=torch.device("cpu"))
        return reference.count_seen(fewer, self._call.extras) * (problem.heads // heads)

    def _totals(self) -> Totals:
        """Heads are alike but for a listed mask, and so are batch entries with no lengths, offsets or mask."""
        problem, tiling = self._call.problem, self._tiling
        entries = problem.entries if problem.ragged else 1
        batch_heads = tiling.batch_heads if self._features.listed else entries
        distinct, alike = batch_heads * tiling.tiles, tiling.batch_heads // batch_heads
        if distinct > _MOST_DISTINCT:
            raise ValueError(
                f"{distinct:,} programs all differ, and {_MOST_DISTINCT:,} can be added up: widen the tile"
            )
        full = masked = moved = longest = 0
        for split, first in itertools.product(range(tiling.splits), range(0, distinct, _CHUNK)):
            work = self._locate(torch.arange(first, min(first + _CHUNK, distinct)), one_head=not self._features.listed)
            work = work._replace(split_index=work.split_index * 0 + split)
            counts = self._count(work)
            full, masked = full + alike * int(counts[0].sum()), masked + alike * int(counts[1].sum())
            moved, longest = moved + alike * self._bytes(work), max(longest, int(torch.add(*counts).max()))

        heads = problem.entries * problem.heads
        over_q, over_v = self._traffic.products
        over_q += self._sums_dq
        useful = 2 * self._seen(entries) * (over_q * problem.dim + over_v * problem.v_dim)
        width = (over_q + self._repeats - 1) * self._widths[0] + over_v * self._widths[1]
        flops = 2 * (full + masked) * self._strip * self._step * width

        rows, keys = self._cell
        skipped = heads * cdiv(problem.q_size, rows) * cdiv(problem.kv_size, keys) - full - masked
        count, sms, self.longest = tiling.work_tiles, self._call.card.sms, longest
        in_turn = self._persistent and not tiling.dynamic_schedule
        even = balance(count, full + masked, longest, self._count_tiles, sms, in_turn)
        return Totals(count, full, masked, skipped, flops, flops - useful, moved, count / sms, even)

    @property
    def _cell(self) -> tuple[int, int]:
        return (self._step, self._strip) if self._by_keys else (self._strip, self._step)

    def _visits(self, work: tiles.Work) -> list[Tensor]:
        """Every visit's program, strip, head within a group, tile and whether it is masked, in the kernel's order.

        A Gluon kernel takes its span in one loop: for dK/dV as a rule backwards, with a group's heads at each tile. A
        portable one has a loop for the full tiles and another for the masked ones, which dK/dV takes first.
        """
        call, loops = self._machine.call, []
        for (start, member), block_range in self._ranges(work, self._strip).items():
            for masked in (None,) if self._one_loop else (self._by_keys, not self._by_keys):
                span = block_range.steps
                count = (span.end - span.start if masked is None else call(tiles.tile_count, span, masked)).data
                program, step = spread(count * self._alike)
                head, n, own = step // count[program], Block(step % count[program]), _take(block_range, program)
                if self._one_loop and self._by_keys:
                    head, n = step % self._alike, Block(count[program] - 1 - step // self._alike)
                at = own.steps.start + n if masked is None else call(tiles.nth_tile, own.steps, n, masked)
                if self._pairs is not None:
                    place = _take(work.first, program) // self._own
                    walk = call(order.walk_of, own.steps, place, self._order, self._pairs, self._features)
                    at = call(order.step_of, walk, own.steps, Block(step // self._alike), self._features)
                loops.append(
                    torch.stack([program, torch.full_like(head, start), member + head, *self._tiles_at(own, at)])
                )
        visits = torch.cat(loops, 1)
        if self._strip != self._own and self._tiling.warps > 4:  # the groups go through the keys together
            visits = visits[:, visits[3].argsort(stable=True)]
        return list(visits)

    def _offsets(self, names: Sequence[str], work: tiles.Work, head: Block, row: Any) -> list[dict[str, int]]:
        def offset(name: str) -> Any:
            if name in _BY_ROW:
                return self._machine.call(tiles.flat_row, self._batch, work, head, row)
            return self._machine.call(views.row_pointers, view(self._call, name), work.entry, head, row)

        columns = (offset(name).data.tolist() for name in names)
        return [dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True)]

    def _list(self, ids: Sequence[int]) -> list[Program]:
        problem, traffic, work = self._call.problem, self._traffic, self._locate(torch.tensor(ids))
        streamed_head = self._first_head(work) if self._by_keys else work.head // self._batch.group
        own = self._offsets((*traffic.reads, *traffic.writes), work, work.head, work.first)
        streamed = self._offsets(traffic.streams, work, streamed_head, 0)
        own_size, other_size = (problem.kv_size, problem.q_size)[:: 1 if self._by_keys else -1]
        programs, firsts = [], work.first.data.tolist()
        for i, (entry, head) in enumerate(zip(work.entry.data.tolist(), work.head.data.tolist(), strict=True)):
            details: dict[str, Any] = {self.axes[self._by_keys]: [firsts[i], min(firsts[i] + self._own, own_size)]}
            if self._features.split:
                details["part"] = int(work.split_index[i])
            if self._persistent and (ids[i] < self.grid[0] or not self._tiling.dynamic_schedule):
                details["taken_by"] = ids[i] % self.grid[0]
            programs.append(Program(ids[i], entry, head, details, own[i] | streamed[i], []))

        program, strip, member, tile, masked = self._visits(work)
        heads = streamed_head[program] + member
        offsets = self._offsets(traffic.streams, _take(work, program), heads, Block(tile * self._step))
        columns = (x.tolist() for x in (program, strip, heads.data, tile * self._step, masked))
        for i, start, head, first, needs_mask, at in zip(*columns, offsets, strict=True):
            mine = (firsts[i] + start, min(firsts[i] + start + self._strip, own_size))
            other = (first, min(first + self._step, other_size))
            q, k = (other, mine) if self._by_keys else (mine, other)
            programs[i].tiles.append(Tile(q, k, bool(needs_mask), at, {"head": head} if self._group > 1 else {}))
        return programs

    def sheet_number(self, program: Program) -> int:
        if self._features.listed:
            heads = self._tiling.batch_heads // self._call.problem.entries
            return (program.batch or 0) * heads + (program.head or 0)
        return (program.batch or 0) if self._call.problem.ragged else 0

    def _runs(self, block_range: masking.BlockRange) -> Iterator[tuple[int, int, int, bool]]:
        """Runs of tiles that are alike: the program, from which tile to which, and whether they are masked."""
        if self._features.listed:
            visits = zip(*(x.tolist() for x in self._every_tile(block_range)), strict=True)
            yield from ((program, tile, tile + 1, masked) for program, tile, masked in visits)
            return
        for program, bounds in enumerate(zip(*(edge.data.tolist() for edge in block_range.steps), strict=True)):
            yield from ((program, bounds[i], bounds[i + 1], i != 1) for i in range(3))

    def sheet(self, number: int) -> Sheet:
        problem, count, listed = self._call.problem, self._tiling.tiles, self._features.listed
        every = cdiv(count, _MOST_DRAWN)
        ids = torch.arange(0, count, every)
        entry, head = divmod(number, self._tiling.batch_heads // problem.entries) if listed else (number, 0)
        work = self._locate(entry * count + (ids if self._by_keys else count - 1 - ids), one_head=True)
        work = work._replace(head=work.head + head, split_index=work.split_index * 0)
        sizes = (problem.kv_size, problem.q_size)[:: 1 if self._by_keys else -1]
        patches = []
        for (start, member), block_range in self._ranges(work, self._strip, whole=True).items():
            firsts = (work.first.data + start * every).tolist()
            for program, low, high, masked in self._runs(block_range) if member == 0 else ():
                mine = (firsts[program], min(firsts[program] + self._strip * every, sizes[0]))
                other = (low * self._step, min(high * self._step, sizes[1]))
                if other[0] < other[1] and mine[0] < mine[1]:
                    y, x = (other, mine) if self._by_keys else (mine, other)
                    patches.append(Patch(y, x, masked))
        caption = f"Scores of head {head * self._group}" if listed else "Scores of each head"
        caption += f" of batch entry {entry}" if problem.ragged else ""
        caption += f", from one program in {every}" if every > 1 else ""
        edges = tuple(int(x.data.flatten()[0]) for x in (work.low, work.high, work.q.length, work.kv.length))
        band = None if problem.masked or self._features.periodic else edges
        return Sheet(caption, *self.axes, (0, problem.q_size), problem.kv_size, self._cell, patches, band=band)
