"""Load and launch compiled kernels through CUDA's driver.

Triton's launcher parses every argument on each call, and has a C compiler build it, a second or more for each kernel.
Here the arguments stay encoded between calls, and only the addresses are written.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

from headway.device.arguments import Long, Pointer, Tiles

# From cuda.h.
_MAX_DYNAMIC_SHARED_BYTES, _PROGRAMMATIC_STREAM_SERIALIZATION, _L2_PROMOTION_128_BYTES = 8, 6, 2
_ELEMENT_TYPES = {torch.uint8: 0, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_MAP_BYTES = 128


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
    _call(index, "cuModuleLoadData", byref(module), compiled.asm["cubin"])
    _call(index, "cuModuleGetFunction", byref(function), module, compiled.name.encode())
    _call(index, "cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, compiled.metadata.shared)
    return function


def _encoder(tiles: Tiles, layout: Mapping[str, Any], index: int) -> Callable[[int], tuple[int, Any]]:
    """From a buffer's address to that of its tensor map, and the memory that holds the map."""
    rank = len(tiles.shape)
    # The driver lists axes from the fastest, and leaves out that one's stride.
    shape, block = (c_uint64 * rank)(*tiles.shape[::-1]), (c_uint32 * rank)(*layout["block_size"][::-1])
    strides = (c_uint64 * rank)(*(stride * tiles.dtype.itemsize for stride in tiles.strides[-2::-1]))
    rest = (shape, strides, block, (c_uint32 * rank)(*[1] * rank), 0, layout["swizzle"], _L2_PROMOTION_128_BYTES, 0)

    @functools.lru_cache(128)  # the caching allocator brings the same addresses back again and again
    def encode(address: int) -> tuple[int, Any]:
        memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
        at = ctypes.addressof(memory) + _MAP_BYTES & -_MAP_BYTES
        _call(index, "cuTensorMapEncodeTiled", c_void_p(at), _ELEMENT_TYPES[tiles.dtype], rank, c_void_p(address), *rest)
        return at, memory

    return encode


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


def bind(compiled: Any, index: int, grid: tuple[int, ...], values: Sequence[Any]) -> Callable[[Mapping[str, Any]], None]:
    """A function that launches the kernel on the current stream, given its buffers by name."""
    metadata, flat = compiled.metadata, parameters(values)
    # The driver takes a table with each parameter's address. All but the tensor maps lie in `words`.
    words = memoryview((c_uint64 * len(flat))()).cast("B").cast("Q")
    start = ctypes.addressof(words.obj)  # type: ignore[arg-type]
    table = (c_uint64 * len(flat))(*range(start, start + 8 * len(flat), 8))
    pointers, maps, layouts = [], [], iter(metadata.tensordesc_meta or ())
    for at, (format, value) in enumerate(flat):
        if isinstance(value, Tiles):
            maps.append((at, value.name, _encoder(value, next(layouts), index)))
        elif isinstance(value, Pointer):
            pointers.append((at, str(value.name)))
        else:
            struct.pack_into(format, words, 8 * at, value)

    overlap = (c_uint64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)  # a `CUlaunchAttribute`
    config = _Config(grid, (32 * metadata.num_warps, 1, 1), metadata.shared, None, overlap, metadata.launch_pdl)
    args, launch = (byref(config), _load(compiled, index), table, None), _cuda().cuLaunchKernelEx
    current_stream, lock = torch._C._cuda_getCurrentRawStream, threading.Lock()

    def run(buffers: Mapping[str, Any]) -> None:
        with lock:  # the driver has copied everything by the time it returns
            for at, name in pointers:
                words[at] = buffers[name].data_ptr()
            for at, name, encode in maps:
                table[at] = encode(buffers[name].data_ptr())[0]
            config.stream = current_stream(index)
            if code := launch(*args):
                _retry(index, code, "cuLaunchKernelEx", *args)

    return run if all(grid) else lambda _: None
