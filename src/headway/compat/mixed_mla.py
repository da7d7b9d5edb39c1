"""The entry point of GPU MODE's mixed-MLA task."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headway.decode.append.kernels.spans import spans_of_queries
from headway.decode.latent.api import mla_decode
from headway.runtime.arguments import Pointer
from headway.runtime.card import card_of
from headway.runtime.launch import Launch
from headway.runtime.operator import intercepted

__all__ = ["custom_kernel"]

FORMATS = ("bf16", "fp8", "mxfp4")


@functools.lru_cache(1024)
def _spans_launch(device: torch.device, batch: int, tokens: int) -> Launch:
    pointers = (Pointer(name, torch.int32, 4) for name in ("qo_indptr", "kv_indptr", "spans"))
    return Launch(spans_of_queries, device, (batch + 2,), (*pointers, batch, tokens), num_warps=1)


def _spans(qo_indptr: Tensor, kv_indptr: Tensor, tokens: int) -> Tensor:
    """Each query's first key and count of keys, `[2, tokens]`, found without reading either indptr on the host."""
    device = qo_indptr.device
    if card_of(device) is None or intercepted(qo_indptr, kv_indptr):
        by_sequence = torch.nn.functional.pad(torch.stack([kv_indptr[:-1], kv_indptr.diff()]), (1, 1))
        return by_sequence[:, torch.searchsorted(qo_indptr, torch.arange(tokens, device=device), right=True)]
    spans = torch.empty((2, tokens), dtype=torch.int32, device=device)
    _spans_launch(device, len(qo_indptr) - 1, tokens)({"qo_indptr": qo_indptr, "kv_indptr": kv_indptr, "spans": spans})
    return spans


def custom_kernel(
    data: tuple[Tensor, Mapping[str, Any], Tensor, Tensor, Mapping[str, Any]], *, format: str = "fp8"
) -> Tensor:
    """`(total_q, heads, v_head_dim)` from `(q, kv_data, qo_indptr, kv_indptr, config)`, using `kv_data[format]`.

    As in the task, there is no causal mask. Each query is decoded as a sequence of its own, so both indptrs may be
    ragged, and `config`'s lengths are not needed.
    """
    q, kv_data, qo_indptr, kv_indptr, config = data
    if format not in FORMATS or format not in kv_data:
        raise ValueError(f"format must be one of {FORMATS} that kv_data holds, {tuple(kv_data)}, got {format!r}")
    cache, cache_scale = (kv_data[format], None) if format == "bf16" else kv_data[format]
    if q.ndim != 3:
        raise ValueError(f"q must be (total_q, heads, width), got {tuple(q.shape)}")
    if cache.ndim != 3 or cache.shape[1] != 1:
        raise ValueError(f"kv_data[{format!r}] must be (total_kv, 1, width), got {tuple(cache.shape)}")
    for name, indptr in (("qo_indptr", qo_indptr), ("kv_indptr", kv_indptr)):
        if indptr.dtype != torch.int32:
            raise TypeError(f"{name} must be int32, got {indptr.dtype}")
        if indptr.shape != (config["batch_size"] + 1,) or indptr.device != q.device:
            raise ValueError(
                f"{name} must be ({config['batch_size'] + 1},), for config's batch_size, and on {q.device}, "
                f"got {tuple(indptr.shape)} on {indptr.device}"
            )
    starts, lengths = _spans(qo_indptr.contiguous(), kv_indptr.contiguous(), len(q)).unbind()
    out: Tensor = mla_decode(
        q[:, None],
        cache[:, 0],
        lengths,
        kv_starts=starts,
        cache_scale=cache_scale,
        scale=config["sm_scale"],
        v_dim=config["v_head_dim"],
    )
    return out[:, 0]
