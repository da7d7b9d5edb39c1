"""All that headway takes from beyond Triton's public interface. A new release of Triton may break any of it.

Each name is imported where it is used, so that a release which lacks one fails only in the work that needs it.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import triton
import triton.language as tl


def source_of(kernel: Any, types: tuple[Any, ...], constants: dict[Any, Any], multiples: dict[Any, int]) -> Any:
    """What `triton.compile` takes. `constants` and `multiples` are by each value's path among the arguments."""
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as Source
    else:
        from triton.compiler import ASTSource as Source

    attributes = {path: [["tt.divisibility", n]] for path, n in multiples.items()}
    return Source(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, attributes)


def type_name(argument: Any) -> str:
    from triton.runtime.jit import mangle_type

    return str(mangle_type(argument))


def tensor_descriptor(base: Any, swizzle: int, *axes: tuple[int, ...]) -> Any:
    """Gluon's, from a shape, strides and a block. `swizzle` is in bytes."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    layout = NVMMASharedLayout(swizzle, 8 * base.dtype.itemsize, rank=len(axes[0]))
    return TensorDescriptor(base, *map(list, axes), layout)


def globals_of(source: Any) -> dict[str, Any]:
    """The globals that a Python function names."""
    code, theirs = source.__code__, source.__globals__
    parts = code, *filter(inspect.iscode, code.co_consts)  # before Python 3.12 a comprehension is apart
    return {name: theirs[name] for part in parts for name in part.co_names if name in theirs}


def settle_key(function: Any) -> None:
    """Have Triton hash a function's source, which names its binaries on disk, after that of all its callees.

    The hash takes in the constants of just those that were hashed before. Left to itself it would depend on what else
    the process has compiled, and the next process might compile the same kernel again.
    """
    if getattr(function, "hash", "") is None:
        for callee in globals_of(function.fn).values():
            if callee is not function:
                settle_key(callee)
        hash(function)


@functools.cache
def copy_for(compiled: Any, index: int) -> Any:
    """A copy of `compiled` for the device of that index, since a loaded kernel belongs to one context."""
    return type(compiled)(compiled.src, compiled.metadata_group, compiled.hash)


def ptxas_for(arch: int) -> Any:
    """Triton's assembler for that compute capability, with its `path` and `version`."""
    from triton.backends.nvidia.compiler import get_ptxas

    return get_ptxas(arch)


def tool_path(name: str) -> str:
    """Of another of the CUDA tools that Triton ships."""
    return str(getattr(triton.knobs.nvidia, name).path)


def cached_beside(compiled: Any, name: str, make: Callable[[], bytes]) -> bytes:
    """A file that is made once, and kept with a kernel's own in Triton's cache."""
    from triton.runtime.cache import get_cache_manager

    cache = get_cache_manager(compiled.hash)
    return Path(cache.get_file(name) or cache.put(make(), name)).read_bytes()


@functools.cache
def keep_comparisons_bool() -> None:
    """The interpreter gives a comparison of scalars their own type, and then refuses a mask that is made from it.

    Without this repair, Triton 3.9 cannot run the portable kernels on a CPU.
    """
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    splat = interpreter_builder.create_splat

    def splat_as_it_is(result_type: Any, scalar: Any) -> Any:
        return splat(result_type, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    interpreter_builder.create_splat = splat_as_it_is


@contextlib.contextmanager
def ordered_products() -> Iterator[None]:
    """Have Triton's interpreter sum products in an order that does not depend on the operands' shapes.

    BLAS sums `q @ k.T` and `k @ q.T` in different orders, and the backward would then not find the forward's scores.
    As on a GPU, "ieee" float32 takes one FMA after another. Others are summed in float64, where no order shows.
    """
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    by_blas = interpreter_builder.create_dot

    def dot(a: Any, b: Any, start: Any, *options: Any) -> Any:
        if not (a.dtype.is_fp32() or a.dtype.is_fp16()):
            return by_blas(a, b, start, *options)
        left, right, sums = a.data.astype("float64"), b.data.astype("float64"), start.data
        if a.dtype.is_fp16() or options[0].name != "IEEE":
            return TensorHandle((sums + left @ right).astype(sums.dtype), start.dtype.scalar)
        for i in range(left.shape[-1]):
            sums = (sums + left[..., i, None] * right[..., None, i, :]).astype("float32")
        return TensorHandle(sums, start.dtype.scalar)

    with mock.patch.object(interpreter_builder, "create_dot", dot):
        yield


@contextlib.contextmanager
def quick_interpreter() -> Iterator[None]:
    """Triton's interpreter patches all of `tl` again for each call of a helper, and computes overflow checks that it
    then drops. Together those are most of its time."""
    from triton.runtime import interpreter

    patch, run, builder = interpreter._patch_lang, interpreter.GridExecutor.__call__, interpreter.interpreter_builder
    patched: set[str] = set()

    def patch_once(fn: Any) -> Any:
        if fn.__module__ not in patched:
            patched.add(fn.__module__)
            return patch(fn)
        return None

    def run_afresh(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return run(*args, **kwargs)

    with (
        mock.patch.object(interpreter, "_patch_lang", patch_once),
        mock.patch.object(interpreter.GridExecutor, "__call__", run_afresh),
        mock.patch.object(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False)),
    ):
        yield
