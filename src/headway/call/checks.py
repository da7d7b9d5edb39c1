"""Checks of one argument, whose errors name it. Sizes may be symbolic."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from headway.runtime.symbolic import surely

# It begins with a tensor's shape, dtype and device.
Meta = tuple[Any, ...]


def check_flag(name: str, value: Any) -> bool:
    if value is not True and value is not False:
        kind = type(value)  # NumPy's is called bool too
        module = "" if kind.__module__ == "builtins" else f"{kind.__module__}."
        raise TypeError(f"{name} must be a bool, got {module}{kind.__name__}")
    return value


def check_types(**tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")


def is_causal_bias(x: Any) -> bool:
    """Importing its module takes a second, and there can be none until someone has."""
    module = sys.modules.get("torch.nn.attention.bias")
    return module is not None and isinstance(x, module.CausalBias)


def check_subclass(name: str, x: Any) -> None:
    """Refuse those that only look like an array of values. A `CausalBias` lies over memory that nothing has written."""
    if type(x) in (Tensor, torch.nn.Parameter) or not isinstance(x, Tensor):
        return
    if is_causal_bias(x):
        raise TypeError(
            f"{name} is a CausalBias, which holds no values: pass causal=True, with q_offset=0 for an upper-left one"
        )
    check_strided({name: x})


def check_strided(arguments: Mapping[str, Any]) -> None:
    for name, x in arguments.items():
        if isinstance(x, Tensor) and x.is_nested:
            raise TypeError(f"{name} is a nested tensor: pass its values and offsets to headway.attention_varlen")
        if isinstance(x, Tensor) and x.layout != torch.strided:
            hint = ", or a headway.Mask" if name == "mask" else ""
            raise TypeError(f"{name} has the layout {x.layout}: pass {name}.to_dense(){hint}")


def meta(name: str, x: Any) -> Meta:
    if not isinstance(x, Tensor):
        check_types(**{name: x})
    return x.shape, x.dtype, x.device


def check_kind(name: str, x: Meta, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    if x[1] not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dict.fromkeys(dtypes)))}, got {x[1]}")
    if x[2] != device:
        raise ValueError(f"{name} must be on device {device}, got {x[2]}")


def check_meta(
    name: str, x: Meta, shape: Sequence[int | str], dtypes: Sequence[torch.dtype], device: torch.device, like: str = ""
) -> None:
    """A string in `shape` names an axis of any size."""
    check_kind(name, x, dtypes, device)
    sizes = zip(x[0], shape, strict=False)
    if len(x[0]) != len(shape) or any(not isinstance(b, str) and surely(a != b) for a, b in sizes):
        reason = f" to match {like}" if like else ""
        raise ValueError(f"{name} must have shape {spelt(shape)}{reason}, got {tuple(x[0])}")


def check_tensor(name: str, x: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
    check_meta(name, meta(name, x), shape, (dtype,), device)


def check_unexpanded(name: str, shape: Sequence[int], strides: Sequence[int]) -> None:
    """For a tensor that will be written."""
    if 0 not in shape and any(n > 1 and stride == 0 for n, stride in zip(shape, strides, strict=False)):
        raise ValueError(f"{name} must not be an expanded tensor, since its elements would share memory")


def check_unfolded(name: str, shape: Sequence[int], strides: Sequence[int]) -> None:
    """For a tensor whose every element will be written. Each axis must step over all those with smaller strides."""
    check_unexpanded(name, shape, strides)
    if 0 in shape or torch.compiler.is_compiling():
        return
    reach = 1
    for stride, n in sorted(zip(strides, shape, strict=False)):
        if n > 1 and stride < reach:
            raise ValueError(f"{name} must not have axes that overlap in memory, got strides {tuple(strides)}")
        reach += (n - 1) * stride


def check_apart(name: str, x: Tensor, others: Mapping[str, Tensor | None]) -> None:
    """Refuse the overlaps that are certain. Slices of one buffer may interleave, so others cannot be told cheaply."""
    address = x.data_ptr()
    for other, y in others.items():
        if y is not None and y.data_ptr() == address and other != name and x.numel() and y.numel():
            raise ValueError(f"{name} must not share memory with {other}")


def fill(name: str, x: Any, result: Tensor) -> Tensor:
    """Copy a result to the tensor that a caller gave for it, where no kernel could write there."""
    check_tensor(name, x, result.shape, result.dtype, result.device)
    check_unfolded(name, x.shape, x.stride())
    return x.copy_(result)  # type: ignore[no-any-return]


def spelt(shape: Sequence[int | str]) -> str:
    return str(tuple(shape)).replace("'", "")


def broadcasts(size: int, wanted: int | str) -> bool:
    return isinstance(wanted, str) or not (surely(size != wanted) and surely(size != 1))
