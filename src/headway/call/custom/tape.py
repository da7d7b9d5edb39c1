"""Record what a score function does, by running it on symbols.

A function may read globals, attributes and lists, so nothing short of running it tells whether it is the last call's.
PyTorch's tracer would take tens of milliseconds. A tape takes tens of microseconds a step, since it only notes each
call, and serves as the key under which the traced program is kept.
"""

import functools
import numbers
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from headway.runtime.private_torch import plain_tensors

INPUTS = (torch.float32, *[torch.int32] * 4)
_READ_VALUES = {"__bool__", "__int__", "__float__", "__index__", "__contains__", "item", "tolist", "numpy", "__array__"}
_READ_VALUES |= {"equal", "allclose", "is_nonzero"}
_GYMS_TANH = "approx.tanh"  # attn-gym's operator, inside an `autograd.Function` that gives it the usual derivative
_ON_EACH = {"add", "sub", "mul", "div", "truediv", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge", "and", "or"}
_ON_EACH |= {"rsub", "rdiv", "reciprocal", "pow", "rpow", "square", "xor", "invert"}
_ON_EACH |= {"floordiv", "rfloordiv", "remainder", "rmod"}
_FOLDS: dict[str, Any] = {"any": lambda a, b: (b != 0) | a, "all": lambda a, b: (b != 0) & a}
_FOLDS["sum"] = lambda a, b: b * 1 + a  # which counts bools
_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))


class Ref(NamedTuple):
    """The value of an earlier entry. The five inputs come first."""

    place: int


class Number(NamedTuple):
    """Its `spelling` tells 1 from 1.0 and from True, which are equal as keys."""

    value: Any
    spelling: str


class Call(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]


class Read(NamedTuple):
    """One element of the captured tensor in that `slot`."""

    slot: int
    dtype: torch.dtype
    indices: tuple[Ref | Number, ...]


class Vector(NamedTuple):
    """Symbols that were computed from short vectors."""

    members: tuple["Symbol", ...]

    @property
    def shape(self) -> tuple[int]:
        return (len(self.members),)


class Tape(NamedTuple):
    entries: tuple[Call | Read, ...]
    result: Ref | Number


def _users_line() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def name_of(function: Any) -> str:
    return resolve_name(function) or str(getattr(function, "__name__", function))


def _refuse(what: str, error: type[Exception] = ValueError) -> Exception:
    return error(f"score_mod {what}, at {_users_line()}")


def _untaped(what: str) -> Exception:
    return _refuse(
        f"{what} under no_grad or in an autograd.Function, whose derivative headway cannot follow. Use detach()",
        NotImplementedError,
    )


class Symbol(Tensor):
    """One value of a score function, held in a scalar on the CPU so that PyTorch works out the dtypes.

    A captured tensor that has had only some of its indices is `pending`, as that tensor and those indices. So is a
    `Vector`, with none. Symbols that may share their memory share a count of the `writes` to it, and each holds the
    value that was there at its own `version`.
    """

    recorder: "Recorder"
    ref: Ref
    stored_as: torch.dtype  # its `dtype`, without a call of `__torch_function__`
    pending: tuple[Any, tuple[Any, ...]] | None = None
    writes: list[int]
    version = 0

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _recorder_of((*args, *(kwargs or {}).values())).call(func, args, kwargs or {})


class SymbolsFirst(TorchFunctionMode):
    """Keeps symbols from the modes around it. That of `torch.export` would read the value of each scalar index."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder = _recorder_of((*args, *(kwargs or {}).values()))
        return recorder.call(func, args, kwargs or {}) if recorder else func(*args, **(kwargs or {}))


def _recorder_of(values: Any) -> Any:
    for x in values:
        if found := x.recorder if isinstance(x, Symbol) else isinstance(x, tuple | list) and _recorder_of(x):
            return found
    return None


class Recorder:
    """Give the function the `inputs`, and `finish` with its result. `lines` has the user's for each entry."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.taped = device, torch.is_grad_enabled()
        self.entries: list[Call | Read] = []
        self.lines: list[str] = []
        self.captured: list[Tensor] = []

    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(self._symbol(dtype, Ref(i)) for i, dtype in enumerate(INPUTS))

    def _symbol(self, dtype: torch.dtype, ref: Ref) -> Symbol:
        with plain_tensors():
            symbol = torch.ones((), dtype=dtype, device="cpu").as_subclass(Symbol)
        symbol.recorder, symbol.ref, symbol.stored_as, symbol.writes = self, ref, dtype, [0]
        return symbol

    def _note(self, entry: Call | Read) -> Ref:
        self.entries.append(entry)
        self.lines.append(_users_line())
        return Ref(len(INPUTS) + len(self.entries) - 1)

    def _read(self, tensor: Tensor, index: Any) -> Symbol:
        indices = index if isinstance(index, tuple) else (index,)
        if isinstance(tensor, Symbol):
            if (pending := tensor.pending) is None:
                raise _refuse("indexes a single value", IndexError)
            tensor, indices = pending[0], pending[1] + indices
            if isinstance(tensor, Vector):
                if len(indices) != 1 or type(indices[0]) is not int:
                    raise _refuse("indexes a vector that it has computed, by other than one Python int", TypeError)
                return tensor.members[indices[0]]
        if len(indices) > tensor.ndim:
            raise _refuse(f"gives {len(indices)} indices to a tensor of shape {tuple(tensor.shape)}", IndexError)
        operands = tuple(map(self._operand, indices))
        for x in operands:
            if type(x) is not int and not (isinstance(x, Symbol) and x.stored_as in (torch.int32, torch.int64)):
                kind = x.stored_as if isinstance(x, Symbol) else repr(x)
                raise _refuse(f"indexes a tensor by {kind}. It can read one element at a time, by ints", TypeError)
        if len(indices) < tensor.ndim:
            symbol = self._symbol(tensor.dtype, Ref(-1))
            symbol.pending = tensor, operands
            return symbol
        if self.taped and tensor.requires_grad and not torch.is_grad_enabled():
            raise _untaped("reads a tensor")
        slot = next((i for i, x in enumerate(self.captured) if x is tensor), len(self.captured))
        self.captured[slot : slot + 1] = [tensor]
        dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
        return self._symbol(dtype, self._note(Read(slot, dtype, _frozen(operands))))

    def _operand(self, x: Any) -> Any:
        """With a symbol for each tensor, and a plain number for each number."""
        if isinstance(x, Symbol):
            if x.recorder is not self:
                raise _refuse("uses a value that was kept from an earlier call")
            if x.version != x.writes[0]:
                raise _refuse("uses a value that it has changed in place through another tensor. Use clone()")
            if x.pending is not None:
                shape = _pending_shape(x)
                raise _refuse(f"computes with a slice of shape {shape}. It works on one score, and single elements")
            return x
        if isinstance(x, Tensor):
            if x.numel() != 1:
                raise _refuse(f"computes with a tensor of shape {tuple(x.shape)}. Index it down to a single element")
            on_host = x.is_cpu and self.device.type != "cpu" and x.ndim == 0 and not x.requires_grad
            return self._read(x, (0,) * x.ndim) if not on_host else self._constant(x)
        if isinstance(x, tuple | list):
            return tuple(map(self._operand, x))
        if isinstance(x, torch.device) or (isinstance(x, str) and x.startswith("cuda")):
            return torch.device("cpu")
        if isinstance(x, bool | torch.SymBool):
            return bool(x)
        if isinstance(x, numbers.Integral | torch.SymInt):
            return int(x)
        return float(x) if isinstance(x, numbers.Real | torch.SymFloat) else x

    def _constant(self, x: Tensor) -> Symbol:
        """A scalar on the CPU may meet a GPU's tensors, as in PyTorch's own arithmetic."""
        keywords = (("dtype", x.dtype),)
        return self._symbol(x.dtype, self._note(Call(torch.full, ((), _frozen(x.item())), keywords)))

    def _vector(self, members: Sequence[Any]) -> Symbol:
        symbol = self._symbol(members[0].stored_as, Ref(-1))
        symbol.pending = Vector(tuple(members)), ()
        return symbol

    def _on_vectors(self, function: Any, name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """A short vector is taken element by element. None if this is no such call."""
        shapes, axes = [_pending_shape(x) for x in args], (*args[1:], *keywords.values())
        along = axes in ((), (0,), (-1,)) if not any(isinstance(x, Tensor) for x in axes) else False
        if name == "unsqueeze" and along and not shapes[0]:
            return self._vector(args[:1])
        sizes = {size for shape in shapes for size in shape}
        if not sizes or max(map(len, shapes)) > 1 or 0 in sizes or len(sizes - {1}) > 1:
            return None
        each = ([x[i % n[0]] if n else x for x, n in zip(args, shapes, strict=True)] for i in range(max(sizes)))
        if name == "dot" and len(shapes) == 2 and shapes[0] == shapes[1] and not keywords:
            return sum(a * b for a, b in each)
        if name in _FOLDS and along and set(keywords) <= {"dim"}:
            return functools.reduce(_FOLDS[name], (members[0] for members in each), name == "all")
        if name.strip("_") in _ON_EACH and name.startswith("_") == name.endswith("_") and not keywords:
            return self._vector([function(*members) for members in each])
        return None

    def call(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cuda", "is_cpu"):
            return getattr(torch.empty(0, device=self.device), function.__self__.__name__)
        if name == "tanh" and name_of(function) == _GYMS_TANH:
            with torch.set_grad_enabled(self.taped):
                return self.call(torch.tanh, args, keywords)
        if name in _READ_VALUES:
            raise _refuse(f"branches on a value, or reads it ({name_of(function)}). Use torch.where", TypeError)
        if name == "__getitem__":
            return self._read(*args)
        if function is torch.nn.functional.embedding:
            if keywords["scale_grad_by_freq"] or not keywords["padding_idx"] is keywords["max_norm"] is None:
                what = "uses an Embedding with padding_idx, max_norm or scale_grad_by_freq. Index its weight"
                raise _refuse(what, NotImplementedError)
            return self._read(args[1], args[0])
        if (found := self._on_vectors(function, name, args, keywords)) is not None:
            return found
        target, in_place = (
            args[0] if args else None,
            name.endswith("_") and name.startswith("__i") == name.endswith("__"),
        )
        in_place = (in_place and name != "__invert__") or keywords.get("inplace") or name == "__setitem__"
        if (in_place and not isinstance(target, Symbol)) or name == "__setitem__" or keywords.get("out") is not None:
            raise _refuse(f"writes to a tensor ({name_of(function)})")
        args, keywords = self._operand(args), {key: self._operand(x) for key, x in keywords.items()}
        with plain_tensors():
            result = function(*(given := _stand_ins(args)), **{key: _stand_ins(x) for key, x in keywords.items()})
            shared = isinstance(result, Tensor) and isinstance(target, Tensor) and result.is_set_to(given[0])
        if not isinstance(result, Tensor | tuple | list) or isinstance(result, torch.Size):  # such as a dtype
            return result
        if not isinstance(result, Tensor) or result.ndim:
            raise _refuse(f"gets more than one value from {name_of(function)}. It works on one score")
        if self.taped and not torch.is_grad_enabled():
            raise _untaped(f"calls {name_of(function)}")
        ref = self._note(Call(function, _frozen(args), tuple((key, _frozen(x)) for key, x in keywords.items())))
        if in_place:
            args[0].writes[0] += 1
            args[0].ref, args[0].version = ref, args[0].writes[0]
            return args[0]
        symbol = self._symbol(result.dtype, ref)
        if shared:
            symbol.writes, symbol.version = args[0].writes, args[0].version
        return symbol

    def finish(self, result: Any, where: str) -> Tape:
        """`where` names the function."""
        pending = isinstance(result, Symbol) and result.pending
        if pending or not isinstance(result, Tensor | int | float) or (type(result) is not Symbol and _many(result)):
            shape = _pending_shape(result) if pending else getattr(result, "shape", None)
            got = type(result).__name__ if shape is None else f"shape {tuple(shape)}"
            raise ValueError(f"score_mod must return one score, as a tensor of shape (), got {got}, from {where}")
        result = _frozen(self._operand(result))
        return Tape(tuple(self.entries), result)


def _many(x: Any) -> bool:
    return isinstance(x, Tensor) and x.numel() != 1


def _pending_shape(x: Any) -> tuple[int, ...]:
    """A dynamic size is fixed, since each element has steps of its own."""
    return tuple(map(int, x.pending[0].shape[len(x.pending[1]) :])) if isinstance(x, Symbol) and x.pending else ()


def _stand_ins(x: Any) -> Any:
    """New ones each time, so that no value that a call has changed in place can become a divisor of 0."""
    if isinstance(x, Symbol):
        return torch.ones((), dtype=x.stored_as, device="cpu")
    return tuple(map(_stand_ins, x)) if isinstance(x, tuple) else x


def _frozen(x: Any) -> Any:
    if isinstance(x, Symbol):
        return x.ref
    if isinstance(x, int | float):
        return Number(x, repr(x))
    return tuple(map(_frozen, x)) if isinstance(x, tuple) else x
