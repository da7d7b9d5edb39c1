"""Load and launch compiled kernels through CUDA's driver.

Triton's launcher parses every argument on each call, and has a C compiler build it, a second or more for each kernel.
Here all but the addresses are encoded once.
"""

import array
import ctypes
import functools
import struct
from collections.abc import Mapping, Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch

from headway.runtime.arguments import Long, Pointer, Tiles
from headway.runtime.assembler import sound_binary
from headway.runtime.relocation import with_own_address

# From cuda.h.
_MAX_DYNAMIC_SHARED_BYTES, _PROGRAMMATIC_STREAM_SERIALIZATION, _L2_PROMOTION_128_BYTES = 8, 6, 2
_ELEMENT_TYPES = dict.fromkeys((torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2), 0)
_ELEMENT_TYPES |= {torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_MAP_BYTES = 128
_OVERLAP = (c_uint64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)  # a `CUlaunchAttribute`


@functools.cache
def _cuda() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(index: int, name: str, *args: Any) -> None:
    if code := getattr(_cuda(), name)(*args):
        _retry(index, code, name, *args)


def _retry(index: int, code: int, name: str, *args: Any) -> None:
    """A thread has no context until it first uses the runtime. Give it the device's, or else raise the error."""
    cuda, context, text = _cuda(), c_void_p(), ctypes.c_char_p()
    if not cuda.cuCtxGetCurrent(byref(context)) and not context:
        code = cuda.cuDevicePrimaryCtxRetain(byref(context), index) or cuda.cuCtxSetCurrent(context)
        code = code or getattr(cuda, name)(*args)
    if code:
        cuda.cuGetErrorString(code, byref(text))
        raise RuntimeError(f"CUDA error {code} in {name}: {(text.value or b'unknown').decode()}")


@functools.cache
def _load(compiled: Any, index: int) -> c_void_p:
    """The kernel's handle on the device of that index, which must be the current one."""
    module, function = c_void_p(), c_void_p()
    _call(index, "cuModuleLoadData", byref(module), with_own_address(sound_binary(compiled)))
    _call(index, "cuModuleGetFunction", byref(function), module, compiled.name.encode())
    _call(index, "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, compiled.metadata.shared)
    return function


@functools.lru_cache(4096)
def _tensor_map(tiles: Tiles, block: tuple[int, ...], swizzle: int, index: int, address: int) -> tuple[int, Any]:
    """The address of an encoded descriptor, and the memory that holds it."""
    rank, memory = len(tiles.shape), ctypes.create_string_buffer(2 * _MAP_BYTES)
    at = ctypes.addressof(memory) + _MAP_BYTES & -_MAP_BYTES
    # The driver lists axes from the fastest, and leaves out that one's stride.
    shape, box = (c_uint64 * rank)(*tiles.shape[::-1]), (c_uint32 * rank)(*block[::-1])
    strides = (c_uint64 * rank)(*(stride * tiles.dtype.itemsize for stride in tiles.strides[-2::-1]))
    layout = (shape, strides, box, (c_uint32 * rank)(*[1] * rank), 0, swizzle, _L2_PROMOTION_128_BYTES, 0)
    _call(index, "cuTensorMapEncodeTiled", c_void_p(at), _ELEMENT_TYPES[tiles.dtype], rank, c_void_p(address), *layout)
    return at, memory


def parameters(values: Sequence[Any]) -> list[tuple[str, Any]]:
    """What a kernel receives for its run-time arguments, each with its `struct` format.

    Triton puts a descriptor's shape and strides after it, and two pointers to scratch, which we never use, at the end.
    """
    flat: list[tuple[str, Any]] = []
    for value in (*values, *[Pointer(None, torch.uint8)] * 2):
        if isinstance(value, Tiles):
            flat += [(f"{_MAP_BYTES}s", value), *(("i", n) for n in value.shape), *(("q", n) for n in value.strides)]
        elif isinstance(value, Pointer):
            flat.append(("Q", 0 if value.name is None else value))
        elif isinstance(value, Long):
            flat.append(("q", value.value))
        else:
            flat.append(("f" if isinstance(value, float) else "i", value))
    return flat


class _Config(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared_bytes", c_uint32),
        ("stream", c_void_p),
        ("attributes", ctypes.POINTER(c_uint64)),
        ("attribute_count", c_uint32),
    )


class Start(NamedTuple):
    """The arguments of `cuLaunchKernelEx`, and the memory that they point into. Neither ever changes."""

    args: tuple[Any, ...]
    memory: list[Any]


class Kernel:
    """A compiled kernel on one device, with its grid and the run-time `values` of its arguments."""

    def __init__(self, compiled: Any, index: int, grid: tuple[int, ...], values: Sequence[Any]) -> None:
        metadata, flat = compiled.metadata, parameters(values)
        self._index, self._function = index, _load(compiled, index)
        # The driver takes a table with the address of each parameter.
        self._constants = (c_uint64 * len(flat))()
        origin = ctypes.addressof(self._constants)
        self._table = (c_uint64 * len(flat))(*range(origin, origin + 8 * len(flat), 8))
        self._pointers: list[tuple[int, str]] = []
        self._maps: list[tuple[int, Tiles, tuple[int, ...], int]] = []
        for at, (format, value) in enumerate(flat):
            if isinstance(value, Tiles):
                layout = metadata.tensordesc_meta[len(self._maps)]
                self._maps.append((at, value, tuple(layout["block_size"]), layout["swizzle"]))
            elif isinstance(value, Pointer):
                self._pointers.append((at, str(value.name)))
            else:
                struct.pack_into(format, self._constants, 8 * at, value)
        self._config = _Config(
            grid, (32 * metadata.num_warps, 1, 1), metadata.shared, None, _OVERLAP, metadata.launch_pdl
        )

    def encode(self, stream: int, addresses: Mapping[str, int]) -> Start:
        config, table = _Config.from_buffer_copy(self._config), type(self._table).from_buffer_copy(self._table)
        config.stream = stream
        pointers = array.array("Q", [addresses[name] for _, name in self._pointers])
        origin, memory = pointers.buffer_info()[0], [self._constants, pointers]
        for i, (at, _) in enumerate(self._pointers):
            table[at] = origin + 8 * i
        for at, tiles, block, swizzle in self._maps:
            table[at], encoded = _tensor_map(tiles, block, swizzle, self._index, addresses[tiles.name])
            memory.append(encoded)
        return Start((byref(config), self._function, table, None), memory)


def launch(index: int, starts: Sequence[Start]) -> None:
    start = _cuda().cuLaunchKernelEx
    for args, _ in starts:
        if code := start(*args):
            _retry(index, code, "cuLaunchKernelEx", *args)
