"""Dense attention without autograd, for callers that keep their own tape, such as rings and other frameworks.

Both passes take the options of `headway.attention`, but for `score_mod` and `return_max_score`. With `cu_seqlens_q` and
`cu_seqlens_k` they are packed calls, as `headway.attention_varlen` is. Neither follows autocast.
"""

from typing import Any

from torch import Tensor

from headway.dense import untaped

__all__ = ["backward", "forward"]


def forward(
    q: Tensor, k: Tensor, v: Tensor, *, out: Tensor | None = None, lse: Tensor | None = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """`(out, lse)`, written into the buffers of those names where they are given."""
    return untaped.forward(False, q, k, v, out=out, lse=lse, **options)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    dbias: Tensor | None = None,
    dsinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(dq, dk, dv)`, which overwrite the buffers of those names where they are given.

    The gradients of `bias` and `sinks` are found only if `dbias` and `dsinks` give them buffers of their own kind.
    `out` and `lse` may be merged over more keys than `k` holds. The gradients are then these keys' share.
    """
    return untaped.backward(
        False, dout, q, k, v, out, lse, dlse=dlse, dq=dq, dk=dk, dv=dv, dbias=dbias, dsinks=dsinks, **options
    )
