"""What a row adds to plain attention, in a form that each contender can translate."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

import headway
from headway.call.arguments import Window

CHOSEN_BLOCK = 64
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


class Terms(NamedTuple):
    """All of them apply together with the row's causal mask, if it has one.

    `seen(b, h, q, kv)` defines a further mask, for indices that broadcast. It does not depend on the head. Contenders
    that can do better than to evaluate it take `prepare`, `window` (as `headway.attention` has it), `documents` (the
    lengths of all of them, entry after entry) or `key_mask` (bools `[B, 1, 1, Lk]`).
    """

    seen: MaskFunction | None = None
    prepare: Callable[[], "headway.Mask"] | None = None
    window: Window | None = None
    documents: list[int] | None = None
    key_mask: Tensor | None = None
    bias: Tensor | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    softcap: float | None = None
    dropout: float = 0.0
    deterministic: bool = False
    as_function: bool = False  # headway gets the cap or the slopes as FlexAttention does, in a `score_mod`
    max_score: bool = False
    tangents: bool = False  # the call is one of `torch.func.jvp`, with q, k and v as their own tangents
    table: Tensor | None = None  # `[Lq, H]`: a bias for each distance, which a `score_mod` reads
    blocks: Tensor | None = None  # `[1, 1, row blocks, n]`: the lists that `seen` stands for, prepared in each call

    @property
    def learned(self) -> dict[str, Tensor]:
        """The tensors that get a gradient, besides q, k and v."""
        return {name: x for name in ("bias", "sinks", "table") if (x := getattr(self, name)) is not None}
