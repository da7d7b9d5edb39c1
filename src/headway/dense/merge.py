"""Join the results of attention over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headway.call.checks import check_tensor, meta
from headway.call.problem import DTYPES


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor], layout: str) -> None:
    if layout not in ("bshd", "bhsd", "thd"):
        raise ValueError(f"layout must be 'bshd', 'bhsd' or 'thd', got {layout!r}")
    for name, parts in (("outs", outs), ("lses", lses)):
        if not isinstance(parts, list | tuple | Tensor):
            raise TypeError(f"{name} must be a list or tuple of tensors, got {type(parts).__name__}")
    if len(outs) == 0 or len(outs) != len(lses):
        raise ValueError(
            f"outs and lses must hold the same number of parts, 1 or more, got {len(outs)} and {len(lses)}"
        )
    shape, dtype, device = meta("outs[0]", outs[0])
    if len(shape) != len(layout):
        raise ValueError(f"outs[0] must have {len(layout)} axes in layout {layout!r}, got shape {tuple(shape)}")
    if dtype not in DTYPES:
        raise TypeError(f"outs[0] must have dtype float16, bfloat16, float32 or float64, got {dtype}")
    rows = tuple(shape[:-1]) if layout == "bhsd" else (*shape[:-3], shape[-2], shape[-3])
    for i in range(len(outs)):
        check_tensor(f"outs[{i}]", outs[i], shape, dtype, device)
        check_tensor(f"lses[{i}]", lses[i], rows, torch.promote_types(dtype, torch.float32), device)


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor], *, layout: str = "bshd") -> tuple[Tensor, Tensor]:
    """The output and LSE over the union of the keys, from each part's. It is differentiable in both.

    `layout` is that of `outs`: "bshd", "bhsd", or "thd" for packed calls. A part whose LSE is -inf adds nothing,
    and nor does one whose LSE is +inf, as flash-attn marks a row that saw no key.
    """
    _check(outs, lses, layout)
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
