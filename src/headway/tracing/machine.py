"""Run the kernels' own source on the CPU.

A `@triton.jit` function is Python. Its code is given new globals here, in which `tl` is a `Machine`, and nothing of
Triton's is touched. Triton's interpreter would not do: it must be chosen before the kernels are imported, it then
replaces them for the whole process, and it runs one program at a time. Here a scalar may hold a value for every program
at once, so long as the code does not branch on it.
"""

import dataclasses
import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from headway.blocks.score_mod import ScoreMods
from headway.runtime.arguments import Long, Pointer
from headway.runtime.build import rebuild
from headway.runtime.launch import Launch
from headway.runtime.private_triton import globals_of
from headway.tracing.blocks import FLOATS, Block, data_of
from headway.tracing.language import Language

# An address is a buffer's number above these bits, and an element's offset in them. Buffer 0 is the null pointer.
_OFFSET_BITS = 52


class Access(NamedTuple):
    """A load or a store: how many lanes it has, and by buffer the offsets of those that its mask lets through."""

    stores: bool
    lanes: int
    itemsize: int
    offsets: dict[str, Tensor]


class Call(NamedTuple):
    """A call of a watched function, with its caller's variables at that moment."""

    name: str
    args: tuple[Any, ...]
    result: Any
    scope: dict[str, Any]


def kernel_name(launch: Launch) -> str:
    return str(launch.kernel.fn.__name__)


def arguments(launch: Launch) -> dict[str, Any]:
    """By the names that its kernel gives them."""
    return dict(zip(launch.kernel.arg_names, launch.args, strict=True))


class Machine(Language):
    """`buffers` are contiguous CPU tensors by name. Any other buffer reads as zeros, and forgets what is stored."""

    def __init__(self, buffers: Mapping[str, Tensor], watched: Collection[str] = ()) -> None:
        self.buffers = {name: x.view(-1) for name, x in buffers.items()}
        self.watched = watched
        self.grid: tuple[int, ...] = ()
        self.position: tuple[Any, ...] = ()
        self.accesses: list[Access] | None = None
        self.calls: list[Call] = []
        self._names: list[str | None] = [None]
        self._functions: dict[Any, Callable[..., Any]] = {}

    def value(self, argument: Any) -> Any:
        """A launch's argument, as its kernel sees it at run time."""
        if isinstance(argument, tuple):
            return rebuild(argument, [self.value(item) for item in argument])
        if isinstance(argument, Pointer):
            if argument.name not in self._names:
                self._names.append(argument.name)
            address = self._names.index(argument.name) << _OFFSET_BITS
            return Block(address, tl.pointer_type(FLOATS.get(argument.dtype, tl.int64)))
        return None if argument is None else Block(argument.value if isinstance(argument, Long) else argument)

    def call(self, jitted: Any, *args: Any) -> Any:
        return self._function(jitted.fn)(*args)

    def run(self, launch: Launch, *position: int) -> list[Access]:
        """Run one whole program."""
        parameters = inspect.signature(launch.kernel.fn).parameters.values()
        pairs = zip(parameters, launch.args, strict=True)
        args = [self._global(x) if p.annotation is tl.constexpr else self.value(x) for p, x in pairs]
        self.grid, self.position, self.accesses = launch.grid, position, []
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # tiles are small, and threads that wait for a busy core make them far slower
        try:
            self.call(launch.kernel, *args)
        finally:
            torch.set_num_threads(threads)
        accesses, self.accesses = self.accesses, None
        return accesses

    def program_id(self, axis: int) -> Block:
        return Block(self.position[axis])

    def num_programs(self, axis: int) -> Block:
        return Block(self.grid[axis])

    def load(self, pointers: Block, mask: Any = True, other: Any = 0) -> Block:
        dtype = pointers.dtype.element_ty
        addresses, live, values = torch.broadcast_tensors(pointers.data, data_of(mask), Block(other).to(dtype).data)
        values = values.clone()
        for buffer, lanes, offsets in self._reach(addresses, live, dtype, stores=False):
            values[lanes] = 0 if buffer is None else data_of(buffer[offsets])
        return Block(values, dtype)

    def store(self, pointers: Block, value: Any, mask: Any = True) -> None:
        dtype = pointers.dtype.element_ty
        addresses, live, values = torch.broadcast_tensors(pointers.data, data_of(mask), Block(value).to(dtype).data)
        for buffer, lanes, offsets in self._reach(addresses, live, dtype, stores=True):
            if buffer is not None:
                buffer[offsets] = values[lanes].to(buffer.dtype)

    def _reach(
        self, addresses: Tensor, live: Tensor, dtype: Any, stores: bool
    ) -> Iterator[tuple[Tensor | None, Tensor, Tensor]]:
        """Each buffer that an access reaches, the lanes that do, and their offsets."""
        numbers, reached = addresses >> _OFFSET_BITS, {}
        for number in torch.bincount(numbers[live]).nonzero().flatten().tolist():
            name, lanes = self._names[number], live & (numbers == number)
            assert name is not None, "a kernel went through a null pointer"
            reached[name] = addresses[lanes] - (number << _OFFSET_BITS)
            yield self.buffers.get(name), lanes, reached[name]
        if self.accesses is not None:
            self.accesses.append(Access(stores, addresses.numel(), dtype.primitive_bitwidth // 8, reached))

    def _function(self, source: Any) -> Callable[..., Any]:
        if source not in self._functions:
            scope: dict[str, Any] = {"range": self.range}
            function = types.FunctionType(source.__code__, scope, argdefs=source.__defaults__)
            self._functions[source] = self._watch(function) if source.__name__ in self.watched else function
            # Only now, since a function may call itself.
            scope |= {name: self._global(value) for name, value in globals_of(source).items()}
        return self._functions[source]

    def _global(self, value: Any) -> Any:
        if value is tl:
            return self
        if value is gdc_wait or value is gdc_launch_dependents:
            return lambda: None
        if isinstance(value, ScoreMods):
            return dataclasses.replace(value, functions=tuple(map(self._global, value.functions)))
        if isinstance(value, tl.constexpr):
            return value.value
        return self._function(value.fn) if inspect.isfunction(getattr(value, "fn", None)) else value

    def _watch(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any) -> Any:
            result = function(*args)
            self.calls.append(Call(function.__name__, args, result, dict(sys._getframe(1).f_locals)))
            return result

        return watched
