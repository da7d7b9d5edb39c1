"""Watch the loads and stores of the real kernels, as Triton's interpreter runs them."""

import collections
import math
from typing import NamedTuple

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder

from headway.runtime.launch import Launch


class Event(NamedTuple):
    """A load or store that reached a buffer: its first and last element, how many bytes, and whether all lanes did."""

    name: str
    first: int = 0
    last: int = 0
    bytes: int = 0
    whole: bool = True


class Spy:
    """`events[kernel][program]` are in order, and `grids[kernel]` is the grid."""

    def __init__(self, monkeypatch):
        self.events, self.grids = collections.defaultdict(lambda: collections.defaultdict(list)), {}
        self.monkeypatch, launch = monkeypatch, Launch.__call__

        def launching(this, buffers):
            self.kernel, self.buffers = this.kernel.fn.__name__, {n: x for n, x in buffers.items() if x is not None}
            self.grids[self.kernel] = this.grid
            launch(this, buffers)

        monkeypatch.setattr(Launch, "__call__", launching)
        self._wrap(InterpreterBuilder, "create_masked_load", lambda _, at, mask, *rest: self._access(at, mask))
        self._wrap(InterpreterBuilder, "create_masked_store", lambda _, at, x, mask, *rest: self._access(at, mask))

    def note_calls(self, module, name):
        self._wrap(module, name, lambda *args: self._note(Event(name)))

    def programs(self, kernel):
        return [self.events[kernel][id] for id in range(math.prod(self.grids[kernel]))]

    def _wrap(self, owner, name, before):
        real = getattr(owner, name)
        self.monkeypatch.setattr(owner, name, lambda *args: (before(*args), real(*args))[1])

    def _note(self, event):
        x, y, _ = interpreter_builder.grid_idx
        self.events[self.kernel][x + y * self.grids[self.kernel][0]].append(event)

    def _access(self, pointers, mask):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)].astype(np.int64)
        for name, x in self.buffers.items():
            offsets = (addresses - x.data_ptr()) // x.itemsize
            size = x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()
            if (inside := offsets[(offsets >= 0) & (offsets < size)]).size:
                whole = addresses.size == pointers.data.size
                inside = np.unique(inside) if name in ("lse", "delta") else inside  # dK/dV reads copies of these
                self._note(Event(name, int(inside.min()), int(inside.max()), inside.size * x.itemsize, whole))
