"""headway as the attention of transformers' models."""

from typing import Any

import torch
from torch import Tensor

import headway

try:
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import find_packed_sequence_indices
except ImportError as error:
    raise ImportError(
        "this integration needs transformers 5.17 or later: pip install 'headway[transformers]'"
    ) from error

from headway.integrations._transformers_mask import LayerMask, make_mask

__all__ = ["register"]


def register() -> None:
    """Let models take `attn_implementation="headway"`. Calling it again does no harm."""
    AttentionInterface.register("headway", _attend)
    AttentionMaskInterface.register("headway", make_mask)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """From `[B, H, L, D]` to `[B, L, H, D]`. `extras` also hold whatever else the model's caller passed."""
    if extras.get("output_attentions"):
        raise NotImplementedError("output_attentions needs attn_implementation='eager': headway stores no weights")
    for name in ("indices", "block_indices", "cache"):
        if name in extras and extras[name] is not None:
            raise NotImplementedError(f"headway cannot honour {name}, of sparse or paged attention: use 'sdpa'")

    batch, _, q_len, _ = query.shape
    options = _visibility(module, attention_mask, (batch, 1, q_len, key.shape[2]), extras)
    options = {**options, "scale": scaling, "softcap": softcap or None, "dropout": dropout}
    if "bias" in options:
        options["bias"] = _as_logits(options["bias"], query)
    if position_bias is not None:
        position_bias = _as_logits(position_bias, query)
        if "bias" in options:  # a sum could lift a hidden key off the minimum that marks it
            hidden = options["bias"] <= torch.finfo(options["bias"].dtype).min
            position_bias = (position_bias + options["bias"]).masked_fill(hidden, -torch.inf)
        options["bias"] = position_bias
    if s_aux is not None:
        options["sinks"] = _as_logits(s_aux, query)
    if extras.get("deterministic"):
        options["deterministic"] = True

    if q_len == 1:  # one row reads the same in both layouts, which saves two views
        return headway.attention(query, key, value, layout="bhsd", **options).transpose(1, 2), None
    return headway.attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), **options), None


def _as_logits(x: Tensor, query: Tensor) -> Tensor:
    """In float32, or in the dtype that the query will have. A dtype's minimum hides a key, and must go on doing so."""
    if x.dtype is torch.float32 or (x.dtype is query.dtype and not torch.is_autocast_enabled(query.device.type)):
        return x
    return x.float().masked_fill(x <= torch.finfo(x.dtype).min, -torch.inf)


def _visibility(
    module: torch.nn.Module, mask: LayerMask | Tensor | None, shape: tuple[int, int, int, int], extras: dict[str, Any]
) -> dict[str, Any]:
    """The options that say which keys each row sees. A mask says it all, as it does to eager attention."""
    if isinstance(mask, LayerMask):
        if mask.touched or mask.shape != shape:
            return _from_tensor(mask.dense())
        if shape[2] == 1 or shape[2] != shape[3] or not mask.may_lack_documents:
            return mask.options
        # With a cache, which models make by default even in training, transformers leaves documents out of the mask.
        if extras.get("cu_seq_lens_q") is not None:
            return mask.within(extras["cu_seq_lens_q"], lambda x: _documents(x, shape[0], shape[2]))
        positions = extras.get("position_ids")
        if positions is not None and positions.shape[1:] == shape[2:3] and not mask.has_attention_mask:
            return mask.within(positions, _restarts)
        return mask.options
    if mask is not None:
        return _from_tensor(mask)

    causal = extras.get("is_causal")
    options: dict[str, Any] = {"causal": bool(getattr(module, "is_causal", False) if causal is None else causal)}
    if (window := extras.get("sliding_window")) is not None:
        options["window"] = window - 1, window - 1
    if (bounds := extras.get("cu_seq_lens_q")) is not None:
        if shape[2] != shape[3] and (options["causal"] or window is not None):
            raise NotImplementedError("cu_seq_lens_q with a causal mask or a window needs as many queries as keys")
        q_ids, kv_ids = _documents(bounds, shape[0], shape[2]), _documents(extras["cu_seq_lens_k"], shape[0], shape[3])
        options["mask"] = headway.Mask.from_segments(q_ids, kv_ids)
    return options


def _from_tensor(mask: Tensor) -> dict[str, Any]:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"an attention_mask that reaches a layer must be bool or additive, got {mask.dtype}")
    return {"mask" if mask.dtype == torch.bool else "bias": mask}


def _documents(bounds: Tensor, batch: int, length: int) -> Tensor:
    """Each token's document, from bounds that count through the whole batch."""
    tokens = torch.arange(batch * length, device=bounds.device).view(batch, length)
    return torch.searchsorted(bounds.contiguous(), tokens, right=True)


def _restarts(positions: Tensor) -> Tensor | None:
    """Each token's document, or None for one to a row. A jump forward in the positions starts none."""
    if find_packed_sequence_indices(positions) is None:
        return None
    return (positions.diff(prepend=positions[:, :1]) <= 0).cumsum(1)
