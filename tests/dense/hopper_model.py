"""Run the Hopper kernels' own source on the CPU, against a model of the instructions that they use.

It checks their logic: which tiles and messages go where, the arithmetic, and that every wait ends. Each partition of a
program is a coroutine that runs until it must wait, or is held up at random. A load spoils its tile at once, and lands
later. Products finish at once, a partition's warps are one, and layouts mean nothing here, so only a GPU can show a
missing fence, a wrong layout or a race between warps.
"""

import functools
import itertools
import math
import random
import re
import types

import torch
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere

from headway.blocks import code, hopper, pipeline
from headway.decode.paged import ops as paged
from headway.dense import api, passes
from headway.dense.hopper.backward import dq_adds
from headway.dense.plan.planner import plan
from headway.runtime import backends
from headway.runtime.arguments import Tiles
from headway.runtime.card import H100
from headway.runtime.launch import Launch
from headway.tracing.blocks import FLOATS, Block, data_of
from headway.tracing.machine import Machine

CARD = H100._replace(sms=2)
FROM_TRITON = {ours.name: theirs for theirs, ours in FLOATS.items()} | {
    x: getattr(torch, x) for x in ("uint8", "int32", "int64")
}


class Memory:
    """A view of shared memory. A barrier is three words: its phase, and the arrivals and bytes that it awaits."""

    def __init__(self, data, dtype):
        self.data, self.dtype, self.shape = data, dtype, tuple(data.shape)

    def index(self, i):
        assert int(i) >= 0
        return type(self)(self.data[int(i)], self.dtype)

    def slice(self, start, length, dim=0):
        return type(self)(self.data.narrow(dim, start, length), self.dtype)

    def permute(self, order):
        return type(self)(self.data.permute(order), self.dtype)

    def load(self, layout):
        return Block(self.data.clone(), self.dtype)

    def store(self, value):
        assert value.shape == self.shape
        self.data.copy_(value.data)


class Descriptor:
    def __init__(self, tiles, buffer):
        self.tiles, self.dtype, self.block_shape = tiles, FLOATS.get(tiles.dtype, tl.uint8), tiles.block
        self.buffer = buffer.view(tiles.dtype)
        self.block_type = types.SimpleNamespace(nbytes=math.prod(tiles.block) * tiles.dtype.itemsize)

    def window(self, at):
        """The part of the tile at these coordinates that is in bounds. Addresses wrap at 64 bits."""
        at, tiles = [int(x) for x in at], self.tiles
        above, at[2] = max(0, -at[2]), max(0, at[2])  # only a load's rows may begin below 0
        assert all(0 <= x < 2**31 for x in at)
        shape = [max(0, min(size, whole - x)) for size, whole, x in zip(tiles.block, tiles.shape, at, strict=True)]
        shape[2] = max(0, shape[2] - above)
        if not all(shape):
            return self.buffer.new_empty(0, 0)
        offset = sum(x * stride for x, stride in zip(at, tiles.strides, strict=True)) % (2**64 // tiles.dtype.itemsize)
        return self.buffer.as_strided(shape[2:], tiles.strides[2:], self.buffer.storage_offset() + offset)


class Hopper(Machine):
    idle, memory = 0, Memory

    def __init__(self, buffers, delays):
        def flat(x):
            return x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize - x.storage_offset(),), (1,))

        super().__init__(
            {
                name: flat(x.view(torch.uint8) if name == "v_transposed" else x)
                for name, x in buffers.items()
                if x is not None
            }
        )
        self.counts, self.changes, self.delays, self.loads, self.copies = {}, 0, delays, [], []
        self.groups = []
        self.scheduler = types.SimpleNamespace(switch=self._land_one)  # for a kernel of one partition

    def __getattr__(self, name):
        return (lambda *args, **kwargs: None) if name.endswith("Layout") else super().__getattr__(name)

    def value(self, x):
        return Descriptor(x, self.buffers[x.name]) if isinstance(x, Tiles) else super().value(x)

    def _global(self, value):
        if value is gl or value is hopper.mbarrier:
            return self
        for name in hopper.__all__:
            if value is getattr(hopper, name):
                return getattr(self, name)
        if value is ampere.mma_v2:
            return self.warpgroup_mma
        if value is pipeline.any_reaches:
            return lambda words, limit: Block((words.data & 0xFFFFFFFF).max() >= limit)
        if value is pipeline.keep_barriers or value is code.prefetch_code:
            return self.barrier
        return self.add_to_sums if value is dq_adds.add_to_sums else super()._global(value)

    # Gluon's language, without layouts.
    constexpr = convert_layout = staticmethod(lambda x, *args, **kwargs: x)
    barrier = debug_barrier = fence_async_shared = tma_store_wait = staticmethod(lambda *args: None)

    def num_warps(self):
        return self.warps

    to_tensor, tensor, tuple, pointer_type = Block, Block, tuple, tl.pointer_type

    def static_assert(self, condition):
        assert condition

    def arange(self, start, end, layout=None):
        return super().arange(start, end)

    def full(self, shape, value, dtype, layout=None):
        return super().full(shape, value, dtype)

    def zeros(self, shape, dtype, layout=None):
        return self.full(shape, 0, dtype)

    def zeros_like(self, x):
        return Block(torch.zeros_like(x.data), x.dtype)

    def broadcast_to(self, x, *shape):
        return Block(x.data.expand(shape), x.dtype)

    def atomic_add(self, pointers, value, mask=True, *, sem):
        before, dtype = self.load(pointers, mask), pointers.dtype.element_ty
        addresses, live, values = torch.broadcast_tensors(pointers.data, data_of(mask), data_of(value))
        for buffer, lanes, offsets in self._reach(addresses, live, dtype, stores=True):
            buffer.index_add_(0, offsets, values[lanes].to(buffer.dtype))
        return before

    def associative_scan(self, x, axis, larger):
        return Block(x.data.cummax(axis).values)

    def sort(self, x):
        return Block(x.data.sort().values)

    def atomic_max(self, pointer, value, sem):
        self.store(pointer, self.maximum(self.load(pointer), value))

    def inline_asm_elementwise(self, text, constraints, args, dtype, is_pure, pack):
        if (kind := re.search("e4m3|e5m2", text)) is not None:
            return args[0].to(tl.float8e4nv if kind[0] == "e4m3" else tl.float8e5, bitcast=True).to(dtype)
        if text.startswith("cvt.rn."):
            return args[0].to(tl.bfloat16 if "bf16" in text else tl.float16)
        if text.startswith("add.rm"):
            exact = args[0].data.double() + args[1].data.double()
            near = exact.float()
            return Block(near.where(near <= exact, near.nextafter(torch.tensor(-math.inf))))
        if text.startswith("cvt.rz.satfinite.bf16"):
            head = Block((args[0].data.nan_to_num(math.nan).view(torch.int32) & -0x10000).view(torch.float32))
            return head.to(tl.bfloat16), head
        if "mul.f32" in text:
            return args[0] * args[1]
        if "max.s32" in text:
            return self.maximum(args[0], self.maximum(*args[1:]))
        if function := {"tanh": torch.tanh, "rcp": torch.reciprocal, "lg2": torch.log2}.get(text.split(".")[0]):
            return Block(function(args[0].data))
        assert text.startswith(("mov.b32", "cp.async.bulk.wait_group")), text
        return args[0] if args else None

    def add_to_sums(self, sums, dq, first_row, live_rows, column, width):
        rows, columns = Block(torch.arange(64)[:, None]), Block(column + torch.arange(dq.shape[1]))
        at = first_row + rows
        cells = sums + at // 8 * 8 * width + columns // 16 * 128 + at % 8 * 16
        cells += columns % 8 // 2 * 4 + columns % 16 // 8 * 2 + columns % 2
        self.store(cells, self.load(cells) + self.where(rows < live_rows, dq, 0.0))

    # Shared memory, and what fills and reads it.
    def allocate_shared_memory(self, dtype, shape, layout):
        shape = [shape[0], 3] if dtype == tl.int64 else shape
        return self.memory(
            torch.full(shape, math.nan if dtype.is_floating() else -99).to(FROM_TRITON[dtype.name]), dtype
        )

    def reinterpret(self, tile, dtype, shape, layout):
        return Memory(tile.data.view(FROM_TRITON[dtype.name]).view(shape), dtype)

    def tma_load(self, descriptor, at, arrived, tile):
        tile.data.fill_(math.nan if tile.dtype.is_floating() else 255)
        window, above = descriptor.window(at), max(0, -int(at[2]))

        def land():
            tile.data.zero_()[above : above + window.shape[0], : window.shape[1]] = window
            self._settle(arrived, 0, -tile.data.numel() * window.itemsize)

        self.loads.append(land)

    def start_copy(self, tile, pointers, mask):
        tile.data.fill_(math.nan if tile.dtype.is_floating() else 255)
        if tile.dtype.is_fp8():  # kernels are given such a buffer as bytes
            values = self.load(Block(pointers.data, tl.pointer_type(tl.uint8)), mask).to(tile.dtype, bitcast=True)
        else:
            values = self.load(pointers, mask)
        self.copies.append((tile, values))

    def commit_copies(self):
        self.groups.append(self.copies)
        self.copies = []

    def wait_for_copies(self, left):
        while len(self.groups) > left:
            for tile, value in self.groups.pop(0):
                tile.store(value)

    def arrive_after_copies(self, arrived):
        copies, self.copies, threads = self.copies, [], 32 * self.warps

        def land():
            for tile, value in copies:
                tile.store(value)
            self._settle(arrived, threads, 0)

        self.loads.append(land)

    def _land_one(self):
        self.idle = 0 if self.loads else self.idle + 1
        assert self.idle < 10_000, "a wait for what no one has sent: a GPU would hang"
        if self.loads and self.delays.random() < 0.05:
            self.loads.pop(self.delays.randrange(len(self.loads)))()

    def tma_store(self, descriptor, at, tile):
        window = descriptor.window(at)
        window.copy_(tile.data[: window.shape[0], : window.shape[1]])

    def warpgroup_mma(self, a, b, acc, use_acc=True, is_async=False):
        return Block(data_of(a.data) @ data_of(b.data) + (acc.data if use_acc else 0))

    def warpgroup_mma_wait(self, pending, deps):
        return deps[0] if len(deps) == 1 else tuple(deps)

    # Barriers.
    def init(self, barrier, count):
        self.counts[barrier.data.data_ptr()] = count
        barrier.data[:] = torch.tensor([0, count, 0])

    def _settle(self, barrier, arrivals, more_bytes):
        phase, pending, bytes = barrier.data.tolist()
        pending, bytes, self.changes = pending - arrivals, bytes + more_bytes, self.changes + 1
        assert pending >= 0, "more arrivals than a barrier was made for"
        flipped = [phase + 1, self.counts[barrier.data.data_ptr()], 0]
        barrier.data[:] = torch.tensor([phase, pending, bytes] if pending or bytes else flipped)

    def _dawdle(self):
        """Now and then for so long that the other partitions get as far as they can."""
        for _ in range(self.delays.choice((0, 0, 0, 0, 1, 3, 40))):
            self.changes += 1
            self.scheduler.switch()

    def arrive(self, barrier, pred=True):
        if pred:
            self._settle(barrier, 1, 0)
        self._dawdle()

    def expect(self, barrier, bytes):
        self._settle(barrier, 1, bytes)

    def wait(self, barrier, parity):
        self.idle = 0
        self._dawdle()
        while int(barrier.data[0]) % 2 == int(parity):
            self.scheduler.switch()
        self._dawdle()

    def warp_specialize(self, partitions, warps, registers):
        import greenlet

        alone, self.scheduler = self.scheduler, greenlet.getcurrent()
        running = [greenlet.greenlet(lambda f=f, args=args: f(*args)) for f, args in partitions]
        own = self.warps, self.copies, self.groups
        states = dict(zip(running, (own, *((count, [], []) for count in warps)), strict=True))
        while running:
            before = (self.changes, len(running))
            for partition in running:
                self.warps, self.copies, self.groups = states[partition]
                partition.switch()
                states[partition] = self.warps, self.copies, self.groups
            running = [partition for partition in running if not partition.dead]
            if self.loads and (self.changes == before[0] or self.delays.random() < 0.2):
                self.loads.pop(self.delays.randrange(len(self.loads)))()
            assert (self.changes, len(running)) != before, "every partition waits for another: a GPU would hang"
        self.scheduler, self.warps = alone, own[0]


def install(monkeypatch, seed=0, card=CARD, model=Hopper):
    """Let the `card`'s own back end serve CPU tensors. Until `monkeypatch` is undone, the model runs every kernel."""
    plan_for, delays = passes.plan_for, random.Random(seed)
    own = "hopper" if card.arch == 90 else "triton"

    @torch.autocast("cpu", enabled=False)  # which would round the model's own products
    def run(launch, buffers):
        machine = model(buffers, delays)
        machine.warps = launch.options.get("num_warps", 4)
        for program in itertools.product(*map(range, launch.grid)):
            machine.run(launch, *program)
            assert not machine.loads, "a program ended with a load in flight"

    monkeypatch.setattr(Block, "type", types.SimpleNamespace(layout=None), raising=False)
    monkeypatch.setattr(api, "card_of", lambda device: card)
    monkeypatch.setattr(Launch, "__call__", run)
    monkeypatch.setattr(backends, "card_of", lambda device: card)
    monkeypatch.setattr(paged, "_prepare", functools.lru_cache(paged._prepare.__wrapped__))
    monkeypatch.setattr(passes, "plan_for", lambda p: plan(p, card) if p.options.backend == own else plan_for(p))
