"""The function that transformers' attention layers call."""

from typing import Any

import torch
from torch import Tensor

from headway.call.masks import Mask
from headway.dense import api
from headway.integrations.transformers import batching, calls, documents
from headway.integrations.transformers.keywords import check_keywords, check_step_keywords
from headway.integrations.transformers.mask import LayerMask

Shape = tuple[int, int, int, int]


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LayerMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """From `[B, H, L, D]` to `[B, L, H, D]`. `extras` also hold whatever else the model's caller passed.

    `s_aux` is a sink for each head, and `sinks` one for each row, `[B, H, Lq, 1]`. `indices` are the keys that each row
    may see, `[B, Lq, count]`.
    """
    if "read_index" in extras:
        unserved = {
            "attention_mask": attention_mask,
            "sinks": sinks,
            "position_bias": position_bias,
            "indices": indices,
        }
        check_step_keywords(module, extras, unserved | {"dropout": dropout or None})
        scoring = {
            "scale": scaling,
            "softcap": softcap or None,
            "sinks": None if s_aux is None else _as_logits(s_aux, query),
        }
        return batching.attend(module, query, key, value, scoring, extras), None
    check_keywords(module, extras)
    batch, _, q_len, _ = query.shape
    shape, mask = (batch, 1, q_len, key.shape[2]), attention_mask
    if isinstance(mask, LayerMask) and (mask.touched or mask.shape != shape or indices is not None):
        if mask.shape[3] not in (1, shape[3]):
            raise NotImplementedError(
                f"headway cannot serve {type(module).__name__}, which has {shape[3]} keys and a mask for "
                f"{mask.shape[3]}, as with compressed keys: use attn_implementation='eager'"
            )
        mask = mask.dense()
    options = _visibility(module, mask, shape, extras)
    options = {**options, "scale": scaling, "softcap": softcap or None, "dropout": dropout}
    if indices is not None:
        options["bias"] = _selected(indices, options.get("bias"), query, shape)
    if "bias" in options:
        options["bias"] = _as_logits(options["bias"], query)
    if position_bias is not None:
        position_bias = _as_logits(position_bias, query)
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if s_aux is not None:
        options["sinks"] = _as_logits(s_aux, query)
    if extras.get("deterministic"):
        options["deterministic"] = True
    if sinks is not None and (sinks.ndim != 4 or sinks.shape[3] != 1):
        raise ValueError(f"sinks must be [batch, heads, queries, 1], got {list(sinks.shape)}")

    # Beside a sink, eager attention too gives 0 to a row that sees no key.
    fills = isinstance(mask, LayerMask) and mask.may_blind_rows and s_aux is None and sinks is None
    if not fills and sinks is None:
        if q_len == 1:  # One row reads the same in both layouts, which saves two views.
            return _run(query, key, value, options | {"layout": "bhsd"}).transpose(1, 2), None
        return _run(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), options), None
    out, lse = _run(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), options | {"return_lse": True})
    if sinks is not None:
        return (out * _by_rows((lse - sinks[..., 0]).sigmoid())).to(out.dtype), None
    # Eager attention hides a key by adding the dtype's minimum, so a row that sees none weighs them all alike.
    mean = value.mean(2).to(out.dtype).repeat_interleave(query.shape[1] // value.shape[1], 1)
    return torch.where(_by_rows(lse == -torch.inf), mean[:, None], out), None


def attend_to_batch(*arguments: Any, **keywords: Any) -> tuple[Tensor, None]:
    """`attend` under the name for which models make no mask. Only continuous batching can do without one."""
    if "read_index" not in keywords:
        raise ValueError(
            f"attn_implementation={batching.PAGED_NAME!r} serves only continuous batching: "
            f"stop the model's manager, or use {calls.NAME!r}"
        )
    return attend(*arguments, **keywords)


def _run(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
    return api.attend(q, k, v, **options, finite_minimum=True)


def _by_rows(x: Tensor) -> Tensor:
    """From `[B, H, L]` to `[B, L, H, 1]`, stored so that a product with the output is contiguous, as models expect."""
    return x.transpose(1, 2).contiguous()[..., None]


def _as_logits(x: Tensor, query: Tensor) -> Tensor:
    """In float32, or in the dtype that the query will have."""
    if x.dtype is torch.float32 or (x.dtype is query.dtype and not torch.is_autocast_enabled(query.device.type)):
        return x
    # A wider dtype's minimum must stay finite.
    return x.where(x.isinf(), x.clamp(min=torch.finfo(torch.float32).min)).float() if x.itemsize > 4 else x.float()


def _selected(indices: Tensor, bias: Tensor | None, query: Tensor, shape: Shape) -> Tensor:
    """The additive mask, with every key hidden that `indices` leave out. One outside the keys selects nothing."""
    batch, _, q_len, kv_len = shape
    if indices.ndim != 3 or indices.shape[:2] != (batch, q_len):
        raise ValueError(f"indices must be [{batch}, {q_len}, count], got {list(indices.shape)}")
    columns = indices.long().where((indices >= 0) & (indices < kv_len), kv_len)
    chosen = query.new_zeros((batch, q_len, kv_len + 1), dtype=torch.bool).scatter(2, columns, True)
    bias = query.new_zeros(()) if bias is None else bias
    return torch.where(chosen[:, None, :, :kv_len], bias, torch.finfo(bias.dtype).min)


def _visibility(module: torch.nn.Module, mask: Any, shape: Shape, extras: dict[str, Any]) -> dict[str, Any]:
    """The options that say which keys each row sees. But for documents, a mask says it all, as to eager attention."""
    bounds = extras.get("cu_seq_lens_q")
    if isinstance(mask, LayerMask):
        if bounds is None:
            mask.check_positions(extras.get("position_ids"))
        if bounds is None or mask.has_bounds:
            return mask.options
        options = _from_tensor(mask.dense()) if "mask" in mask.options else mask.options
    elif mask is not None:
        options = _from_tensor(mask)
    else:
        if bounds is None and shape[2] == shape[3] and (call := calls.current()) is not None:
            call.check_unmasked(shape[0], shape[2])
        causal = extras.get("is_causal")
        options = {"causal": bool(getattr(module, "is_causal", False) if causal is None else causal)}
        if (window := extras.get("sliding_window")) is not None:
            options["window"] = window - 1, window - 1
    return options if bounds is None else _within_bounds(options, shape, bounds, extras.get("cu_seq_lens_k"))


def _within_bounds(options: dict[str, Any], shape: Shape, q_bounds: Tensor, kv_bounds: Tensor | None) -> dict[str, Any]:
    batch, _, q_len, kv_len = shape
    if q_len != kv_len and (options.get("causal") or options.get("window") is not None):
        raise NotImplementedError("cu_seq_lens_q with a causal mask or a window needs as many queries as keys")
    if kv_bounds is None and q_len != kv_len:
        raise ValueError("cu_seq_lens_q needs cu_seq_lens_k, unless there are as many queries as keys")
    q_ids = documents.from_bounds(q_bounds, batch, q_len)
    kv_ids = q_ids if kv_bounds is None else documents.from_bounds(kv_bounds, batch, kv_len)
    if "mask" in options:
        return options | {"mask": options["mask"] & (q_ids[:, None, :, None] == kv_ids[:, None, None])}
    return options | {"mask": Mask.from_segments(q_ids, kv_ids)}


def _from_tensor(mask: Tensor) -> dict[str, Any]:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"an attention_mask that reaches a layer must be bool or additive, got {mask.dtype}")
    return {"mask" if mask.dtype == torch.bool else "bias": mask}
