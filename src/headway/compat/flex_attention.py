"""`flex_attention` and `create_block_mask`, as in `torch.nn.attention.flex_attention`, with no need to compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, BlockMask, noop_mask

from headway import api
from headway.call.checks import check_types
from headway.call.custom.calls import ScoreMod
from headway.call.mask_tables import chosen_tables
from headway.call.masks import Mask
from headway.runtime.sizes import cdiv

__all__ = ["create_block_mask", "flex_attention"]


def create_block_mask(
    mask_mod: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | int | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> Mask:
    """A `headway.Mask`. The arguments from `BLOCK_SIZE` on only tune FlexAttention's kernels."""
    return Mask.from_function(mask_mod, B, H, Q_LEN, KV_LEN, device)


def _listed(counts: Tensor | None, indices: Tensor | None, like: Tensor) -> Tensor:
    """With four axes, and -1 past each count. A mask with no such lists has empty ones."""
    if counts is None or indices is None:
        return like[..., :0]
    lists = indices.where(torch.arange(indices.shape[-1], device=indices.device) < counts[..., None], -1)
    return lists[(None,) * (4 - lists.ndim)]


def _as_bools(lists: Tensor, count: int, q: Tensor) -> Tensor:
    places = lists.long().where((lists >= 0) & (lists < count), count)
    hidden = lists.new_zeros(*lists.shape[:-1], count + 1, dtype=torch.bool)
    return hidden.scatter(-1, places, True)[..., :count].expand(*q.shape[:2], -1, -1)


def _translated(block_mask: BlockMask, score_mod: ScoreMod | None, q: Tensor, kv_len: int) -> tuple[Any, Any]:
    """A mask of the listed blocks, and a score function that applies `mask_mod` in those that are not listed as full.

    As in PyTorch, `mask_mod` thus reads its tensors as they are now, and meets every sequence and head.
    """
    (rows, keys), mask_mod, lengths = block_mask.BLOCK_SIZE, block_mask.mask_mod, (q.shape[2], kv_len)
    if tuple(block_mask.seq_lengths) != lengths:
        raise ValueError(
            f"block_mask was made for lengths {tuple(block_mask.seq_lengths)}, and this call has {lengths}"
        )
    seen = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, q)
    if (made := seen.shape[:2])[0] not in (1, q.shape[0]) or made[1] not in (1, q.shape[1]):
        raise ValueError(f"block_mask was made for [B, H] = {tuple(made)}, and this call has {tuple(q.shape[:2])}")
    full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, seen)
    seen, skips = torch.cat([seen, full], -1), rows % 64 == 0 and keys % 64 == 0
    mask = Mask(*chosen_tables(seen, (rows, keys), *lengths)) if skips else None
    if skips and mask_mod is noop_mask:
        return mask, score_mod
    seen, full = (_as_bools(x, cdiv(kv_len, keys), q) for x in (seen, full))

    def masked(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        block = b, h, i // rows, j // keys
        shown = torch.where(full[block], True, mask_mod(b, h, i, j))
        score = score if score_mod is None else score_mod(score, b, h, i, j)
        return torch.where(shown if skips else torch.where(seen[block], shown, False), score, -torch.inf)

    return mask, masked


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | Mask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Attention over `[B, H, L, D]`. `block_mask` is PyTorch's or headway's, and `kernel_options` only tune."""
    check_types(query=query, key=key, value=value)
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim != 4:
            raise ValueError(f"{name} must have 4 axes, [B, H, L, D], got shape {tuple(x.shape)}")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(f"query has {query.shape[1]} heads and key {key.shape[1]}, which needs enable_gqa=True")
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux cannot both be given")
    if key.shape[0] == value.shape[0] == 1:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    mask: Any = block_mask
    if isinstance(block_mask, BlockMask):
        mask, score_mod = _translated(block_mask, score_mod, query, key.shape[2])
    elif block_mask is not None and not isinstance(block_mask, Mask):
        raise TypeError(f"block_mask must be a BlockMask or a headway.Mask, got {type(block_mask).__name__}")
    options: dict[str, Any] = {"mask": mask, "score_mod": score_mod, "scale": scale, "layout": "bhsd"}
    if return_aux is None:
        return api.attention(query, key, value, **options, return_lse=bool(return_lse))
    out, lse, *largest = api.attention(
        query, key, value, **options, return_lse=True, return_max_score=bool(return_aux.max_scores)
    )
    return out, AuxOutput(lse if return_aux.lse else None, largest[0] if largest else None)
