"""Join the results of attention over disjoint sets of keys."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from headway.call.checks import check_meta, check_types, check_unfolded, fill
from headway.call.problem import DTYPES, MAX_DIM, MAX_ROWS, as_bshd
from headway.dense.common.merge_parts import merge_parts
from headway.runtime.arguments import Long, Pointer
from headway.runtime.card import card_of, card_refusal
from headway.runtime.launch import Chain, Launch
from headway.runtime.operator import intercepted
from headway.runtime.private_torch import dual_level
from headway.runtime.sizes import cdiv, width_of
from headway.runtime.tensors import Blank, Meta, is_lazy, located

# Each part is an argument of the kernel, and each number of parts compiles its own.
_MOST_PARTS = 32


def _named(outs: Any, lses: Any, out: Any, layout: str) -> dict[str, Tensor]:
    if layout not in ("bshd", "bhsd", "thd"):
        raise ValueError(f"layout must be 'bshd', 'bhsd' or 'thd', got {layout!r}")
    tensors: dict[str, Any] = {}
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, list | tuple | Tensor):
            raise TypeError(f"{name} must be a list or tuple of tensors, got {type(parts).__name__}")
        tensors |= {f"{name}[{i}]": parts[i] for i in range(len(parts))}
    if len(outs) == 0 or len(outs) != len(lses):
        raise ValueError(
            f"outs and lses must hold the same number of parts, 1 or more, got {len(outs)} and {len(lses)}"
        )
    if out is not None:
        tensors["out"] = out
    check_types(**tensors)
    return tensors


def _check(tensors: dict[str, Meta], layout: str) -> None:
    shape, dtype, device = tensors["outs[0]"][:3]
    if len(shape) != len(layout):
        raise ValueError(f"outs[0] must have {len(layout)} axes in layout {layout!r}, got shape {tuple(shape)}")
    if dtype not in DTYPES:
        raise TypeError(f"outs[0] must have dtype float16, bfloat16, float32 or float64, got {dtype}")
    rows = tuple(shape[:-1]) if layout == "bhsd" else (*shape[:-3], shape[-2], shape[-3])
    for name, x in tensors.items():
        if name.startswith("lses"):
            check_meta(name, x, rows, (torch.promote_types(dtype, torch.float32),), device)
        else:
            check_meta(name, x, shape, (dtype,), device)
    if "out" in tensors:
        check_unfolded("out", shape, tensors["out"].strides)


def launch_for(tensors: dict[str, Meta], layout: str) -> Launch:
    """`tensors` are the outputs' parts, the LSEs' parts, and the two results."""
    first = tensors["outs[0]"]
    entries, rows, heads, dim = as_bshd(first.shape, layout)
    operands: dict[str, tuple[Any, ...]] = {}
    for name, x in tensors.items():
        if name.startswith("lse"):
            entry, head, row = (0, *x.steps)[-3:]
            operands[name] = Pointer(name, x.dtype, 4), Long(entry), Long(row), Long(head)
        else:
            strides = (Long(step, x.alignment // x.dtype.itemsize) for step in as_bshd(x.steps, layout, 0)[:3])
            operands[name] = Pointer(name, x.dtype, x.alignment), *strides
    parts = (tuple(x for name, x in operands.items() if name.startswith(kind)) for kind in ("outs", "lses"))
    count, tile = entries * rows * heads, 1024 // width_of(dim)
    args = (*parts, operands["out"], operands["lse"], count, rows, heads, dim, tile, width_of(dim))
    return Launch(merge_parts, first.device, (cdiv(count, tile),), args)


@functools.lru_cache(1024)
def _prepare(layout: str, names: tuple[str, ...], *metas: Any) -> tuple[Chain, list[Blank]] | None:
    """The launch, and the results that it needs allocated. None where the kernel cannot serve the call."""
    tensors = {name: Meta(*x) for name, x in zip(names, metas, strict=True)}
    _check(tensors, layout)
    shape, dtype, device = tensors["outs[0]"][:3]
    if card_refusal(card_of(device), device, [dtype]):
        return None
    lse_shape, rows = tensors["lses[0]"].shape, [x for name, x in tensors.items() if name.startswith("out")]
    fits = len(tensors) // 2 <= _MOST_PARTS and 0 < shape[-1] <= MAX_DIM and 0 < math.prod(lse_shape) <= MAX_ROWS
    if not fits or any(x.strides[-1] != 1 for x in rows):
        return None
    blanks = {"out": Blank.of(shape, dtype, device), "lse": Blank.of(lse_shape, torch.float32, device)}
    blanks = {name: blank for name, blank in blanks.items() if name not in tensors}
    tensors |= {name: blank.meta for name, blank in blanks.items()}
    return Chain([launch_for(tensors, layout)], tuple(tensors)), list(blanks.values())


def _composed(outs: Sequence[Tensor], lses: Sequence[Tensor], layout: str) -> tuple[Tensor, Tensor]:
    """In PyTorch's operators, which have every derivative, and which its compiler fuses."""
    stacked = torch.stack(list(lses))
    empty = stacked == -torch.inf
    # A score that overflowed gives +inf too. Such a part's output is not cleared, so that its NaN still shows.
    none = stacked.isinf().all(0)
    # Rows that are empty in every part go through the softmax as zeros, which keeps NaN out of the gradient.
    stacked = stacked.masked_fill(stacked == torch.inf, -torch.inf).masked_fill(none, 0)
    shares = stacked.softmax(0).masked_fill(none, 0)
    if layout != "bhsd":
        shares, empty = shares.mT, empty.mT
    out = outs[0].masked_fill(empty[0, ..., None], 0) * shares[0, ..., None]
    for i in range(1, len(outs)):
        out = out + outs[i].masked_fill(empty[i, ..., None], 0) * shares[i, ..., None]
    return out.to(outs[0].dtype), stacked.logsumexp(0).masked_fill(none, -torch.inf)


def _overlaps(out: Tensor, parts: Sequence[Tensor]) -> bool:
    """Whether `out` shares memory with a part that is not just `out` itself, as far as can be told cheaply."""
    return any(x.data_ptr() == out.data_ptr() and x.stride() != out.stride() for x in parts)


def merge_attention(
    outs: Sequence[Tensor], lses: Sequence[Tensor], *, layout: str = "bshd", out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and LSE over the union of the keys, from each part's. It is differentiable in both.

    `layout` is that of `outs`: "bshd", "bhsd", or "thd" for packed calls. A part whose LSE is -inf adds nothing,
    and nor does one whose LSE is +inf, as flash-attn marks a row that saw no key. The output goes to `out`, if that is
    given, which may be one of `outs`.
    """
    tensors = _named(outs, lses, out, layout)
    given = list(tensors.values())
    taped = dual_level() >= 0 or (torch.is_grad_enabled() and any(x.requires_grad for x in given))
    if taped or intercepted(*given) or (out is not None and (is_lazy(out) or _overlaps(out, given))):
        _check({name: Meta.traced(x) for name, x in tensors.items()}, layout)
    else:
        given, addresses, metas = located(given)
        if prepared := _prepare(layout, tuple(tensors), *metas):
            given += [blank.allocate() for blank in prepared[1]]
            if out is not None:
                torch.autograd.graph.increment_version(out)
            prepared[0](given, addresses)
            return given[-2], given[-1]
    result, lse = _composed(outs, lses, layout)
    return result if out is None else fill("out", out, result), lse
