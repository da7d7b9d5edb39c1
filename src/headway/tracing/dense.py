"""The trace of a dense kernel that walks the score matrix: the forward, dK/dV or dQ.

`kernels/tiles.py` runs for many programs at once, with the arguments of the kernel's own launch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headway.dense.kernels import tiles, views
from headway.dense.strides import outer_strides
from headway.tracing.blocks import Block
from headway.tracing.cards import balance, describe_card
from headway.tracing.dense_call import DenseCall
from headway.tracing.machine import Machine, arguments
from headway.tracing.model import Patch, Program, Sheet, Tile, Totals, Trace, cdiv
from headway.tracing.values import Values, as_portable, run_program

_CHUNK = 2**17
_MOST_DISTINCT = 2**24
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
}


def view(call: DenseCall, name: str) -> views.View:
    """With its base at 0, so that pointers into it are element offsets."""
    return views.View(0, *outer_strides(call.problem, name, call.strides(name)))


def _take(blocks: Any, index: Tensor) -> Any:
    """Some programs' values, from a block or from named tuples of blocks."""
    if isinstance(blocks, tuple):
        return type(blocks)(*(_take(block, index) for block in blocks))
    return blocks[index] if blocks.shape else blocks


def _seen_pairs(work: tiles.Work) -> Tensor:
    """In each program's whole head."""
    rows, keys = work.q.length.data, work.kv.length.data

    def ramp(end: Tensor) -> Tensor:
        """The sum of `clamp(i, 0, keys)` for every `i` below `end`."""
        rising = end.clamp(min=0).minimum(keys)
        return torch.add(rising * (rising - 1) // 2, (end - keys).clamp(min=0) * keys)

    low, high = work.low.data, work.high.data + 1
    return ramp(rows + high) - ramp(high) - ramp(rows + low) + ramp(low)


class DenseTrace(Trace):
    def __init__(self, call: DenseCall) -> None:
        launch, tiling = call.launch(), call.tiling
        args = arguments(launch)
        self._call, self._machine, self._traffic = call, Machine(call.indices), _TRAFFIC[call.pass_name]
        self._batch, self._order = self._machine.value((args["batch"], args["order"]))
        self._features, self._hopper = args["F"], call.plan.backend == "hopper"
        self._by_keys = call.pass_name == "dkdv"
        self._own, self._step = (tiling.keys, tiling.rows) if self._by_keys else (tiling.rows, tiling.keys)
        self._heads = call.problem.heads // call.problem.kv_heads if self._by_keys else 1
        # Each warpgroup of the Hopper forward has its own strip of the rows, and its own span.
        self._strip = args["Q"].block[2] if self._hopper and not self._by_keys else self._own
        # A Hopper backward whose groups divide the columns finds P and dS in each.
        self._repeats = call.plan.width // args["K"].block[3] if self._hopper and self._by_keys else 1

        self.problem, self.card, self.grid = str(call), describe_card(call.card), launch.grid[:1]
        self.kernel = f"{tiling.kernel}, tiles of {tiling.rows} rows x {tiling.keys} keys"
        self.notes = list(call.notes)
        self._persistent = tiling.programs < tiling.lanes * tiling.tiles
        if self._persistent:
            how = "as they come free" if tiling.contested else "in turn"
            self.notes.append(f"The grid is persistent: it takes the programs listed here as items, {how}.")
        if self._strip != self._own:
            self.notes.append(f"Each warpgroup visits its own tiles, of {self._strip} rows.")
        self.totals = self._totals()

    def runnable(self) -> Trace:
        return DenseTrace(as_portable(self._call)) if self._hopper else self

    def values(self, id: int) -> Values:
        return self.runnable().values(id) if self._hopper else run_program(self._call, self.program(id))

    def _locate(self, ids: Tensor, one_head: bool = False) -> tiles.Work:
        """With `one_head`, `ids` count in a grid that has only the first head of each batch entry."""
        batch, order = self._batch, self._order
        if one_head:
            batch, order = batch._replace(heads=1, group=1), order._replace(lanes=batch.count, tail=1)
        work: tiles.Work = self._machine.call(
            tiles.locate, Block(ids), order, batch, self._own, self._by_keys, self._features
        )
        return work

    def _span(self, work: tiles.Work, start: int, size: int) -> tiles.Span:
        """For `size` of a program's own rows or keys, from the one at `start`."""
        find, shape = (tiles.row_span, (self._step, size)) if self._by_keys else (tiles.key_span, (size, self._step))
        span: tiles.Span = self._machine.call(find, work, work.first + start, *shape)
        return span

    def _strips(self, work: tiles.Work) -> dict[int, tiles.Span]:
        return {start: self._span(work, start, self._strip) for start in range(0, self._own, self._strip)}

    def _count(self, work: tiles.Work) -> tuple[Tensor, Tensor]:
        """Each program's full and masked tiles."""
        spans = self._strips(work).values()
        full, masked = (
            torch.stack([self._machine.call(tiles.tile_count, span, masked).data for span in spans]).sum(0)
            for masked in (False, True)
        )
        return full * self._heads, masked * self._heads

    def _count_tiles(self, ids: Sequence[int]) -> list[int]:
        return torch.add(*self._count(self._locate(torch.tensor(ids, dtype=torch.int64)))).tolist()

    def _row_bytes(self, names: Sequence[str]) -> int:
        problem = self._call.problem
        return sum(4 if name in _BY_ROW else problem.shape_of(name)[-1] * problem.dtype.itemsize for name in names)

    def _bytes(self, work: tiles.Work) -> int:
        own, other = (work.kv, work.q) if self._by_keys else (work.q, work.kv)
        span, traffic = self._span(work, 0, self._own), self._traffic
        read, written = (int((end - work.first).data.clamp(0, self._own).sum()) for end in (own.length, own.size))
        rows = (span.end * self._step).data.minimum(other.length.data) - span.start.data * self._step
        sums = 4 * self._call.plan.width * (self._hopper and self._by_keys)
        streamed = int(rows.clamp(min=0).sum()) * self._heads * (self._row_bytes(traffic.streams) + sums)
        return read * self._row_bytes(traffic.reads) + written * self._row_bytes(traffic.writes) + streamed

    def _totals(self) -> Totals:
        """Heads are alike, and so are batch entries with no lengths or offsets of their own. One of each is run."""
        problem, plan, tiling = self._call.problem, self._call.plan, self._call.tiling
        entries = problem.entries if problem.ragged else 1
        distinct, alike = entries * tiling.tiles, tiling.lanes // entries
        if distinct > _MOST_DISTINCT:
            raise ValueError(
                f"{distinct:,} programs all differ, and {_MOST_DISTINCT:,} can be added up: widen the tile"
            )
        full = masked = moved = longest = 0
        for first in range(0, distinct, _CHUNK):
            work = self._locate(torch.arange(first, min(first + _CHUNK, distinct)), one_head=True)
            counts = self._count(work)
            full, masked = full + alike * int(counts[0].sum()), masked + alike * int(counts[1].sum())
            moved, longest = moved + alike * self._bytes(work), max(longest, int(torch.add(*counts).max()))

        heads = problem.entries * problem.heads
        seen = sum(_seen_pairs(self._locate(torch.arange(entries) * tiling.tiles, one_head=True)).tolist())
        over_q, over_v = self._traffic.products
        over_q += self._hopper and self._by_keys  # dQ
        useful = 2 * seen * (heads // entries) * (over_q * problem.dim + over_v * problem.v_dim)
        again = self._repeats - 1
        width = (over_q + again) * plan.width + (over_v + again) * plan.v_width
        flops = 2 * (full + masked) * self._strip * self._step * width

        rows, keys = self._cell
        skipped = heads * cdiv(problem.q_size, rows) * cdiv(problem.kv_size, keys) - full - masked
        count, sms, in_turn = (
            tiling.lanes * tiling.tiles,
            self._call.card.sms,
            self._persistent and not tiling.contested,
        )
        even = balance(count, full + masked, longest, self._count_tiles, sms, in_turn)
        return Totals(count, full, masked, skipped, flops, flops - useful, moved, count / sms, even)

    @property
    def _cell(self) -> tuple[int, int]:
        return (self._step, self._strip) if self._by_keys else (self._strip, self._step)

    def _visits(self, work: tiles.Work) -> list[Tensor]:
        """Every visit's program, strip, head within a group, tile and whether it is masked, in the kernel's order.

        A Hopper kernel takes its span from end to end: backwards for dK/dV, with a group's heads at each tile. A
        portable one has a loop for the full tiles and another for the masked ones, which dK/dV takes first.
        """
        call, loops = self._machine.call, []
        for start, span in self._strips(work).items():
            for masked in (None,) if self._hopper else (self._by_keys, not self._by_keys):
                count = (span.end - span.start if masked is None else call(tiles.tile_count, span, masked)).data
                program = torch.repeat_interleave(count * self._heads)
                step = torch.arange(len(program)) - (count.cumsum(0) - count)[program] * self._heads
                head, n, own = step // count[program], Block(step % count[program]), _take(span, program)
                if self._hopper and self._by_keys:
                    head, n = step % self._heads, Block(count[program] - 1 - step // self._heads)
                tile = own.start + n if masked is None else call(tiles.nth_tile, own, n, masked)
                needs_mask = call(tiles.needs_mask, own, tile).data
                loops.append(torch.stack([program, torch.full_like(head, start), head, tile.data, needs_mask]))
        visits = torch.cat(loops, 1)
        if self._strip != self._own:  # the groups go through the keys together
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
        streamed_head = work.head * self._batch.group if self._by_keys else work.head // self._batch.group
        own = self._offsets((*traffic.reads, *traffic.writes), work, work.head, work.first)
        streamed = self._offsets(traffic.streams, work, streamed_head, 0)
        own_size, other_size = (problem.kv_size, problem.q_size)[:: 1 if self._by_keys else -1]
        programs, firsts = [], work.first.data.tolist()
        for i, (entry, head) in enumerate(zip(work.entry.data.tolist(), work.head.data.tolist(), strict=True)):
            details: dict[str, Any] = {self.axes[self._by_keys]: [firsts[i], min(firsts[i] + self._own, own_size)]}
            if self._persistent and (ids[i] < self.grid[0] or not self._call.tiling.contested):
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
            programs[i].tiles.append(Tile(q, k, bool(needs_mask), at, {"head": head} if self._heads > 1 else {}))
        return programs

    def sheet_number(self, program: Program) -> int:
        return (program.batch or 0) if self._call.problem.ragged else 0

    def sheet(self, number: int) -> Sheet:
        problem, count = self._call.problem, self._call.tiling.tiles
        every = cdiv(count, _MOST_DRAWN)
        ids = torch.arange(0, count, every)
        work = self._locate(number * count + (ids if self._by_keys else count - 1 - ids), one_head=True)
        sizes = (problem.kv_size, problem.q_size)[:: 1 if self._by_keys else -1]
        patches = []
        for start, span in self._strips(work).items():
            edges = ((edge.data * self._step).clamp(max=sizes[1]).tolist() for edge in span)
            for first, *bounds in zip((work.first.data + start * every).tolist(), *edges, strict=True):
                mine = (first, min(first + self._strip * every, sizes[0]))
                for i, masked in enumerate((True, False, True)):
                    if bounds[i] < bounds[i + 1] and mine[0] < mine[1]:
                        other = (bounds[i], bounds[i + 1])
                        y, x = (other, mine) if self._by_keys else (mine, other)
                        patches.append(Patch(y, x, masked))
        caption = f"Scores of each head of batch entry {number}" if problem.ragged else "Scores of each head"
        caption += f", from one program in {every}" if every > 1 else ""
        band = tuple(int(x.data.flatten()[0]) for x in (work.low, work.high, work.q.length, work.kv.length))
        return Sheet(caption, *self.axes, (0, problem.q_size), problem.kv_size, self._cell, patches, band=band)
