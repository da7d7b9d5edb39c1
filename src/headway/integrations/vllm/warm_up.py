"""Compile every kernel that the layers can need, so that no request waits for the compiler."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

import headway
from headway.integrations.vllm.layer import HeadwayImpl, Step

_TOKENS = 2


def warm_up(layers: Iterable[Any], page_size: int, device: torch.device) -> None:
    """Each layer serves one short request, on a cache of its own."""
    zeros = partial(torch.zeros, device=device)
    bounds = torch.tensor([0, _TOKENS], dtype=torch.int32, device=device)
    step = Step(bounds, bounds[1:], zeros(1, _TOKENS, dtype=torch.int32), _TOKENS, causal=True)
    slots = torch.arange(_TOKENS, device=device)
    with torch.inference_mode(), headway.precompile():
        for layer in layers:
            if not isinstance(impl := getattr(layer, "impl", None), HeadwayImpl):
                continue
            q, out = zeros(2, _TOKENS, impl.num_heads, impl.head_size, dtype=layer.dtype)
            k, v = zeros(2, _TOKENS, impl.num_kv_heads, impl.head_size, dtype=layer.dtype)
            cache = zeros(2, impl.num_kv_heads, page_size, 2 * impl.head_size, dtype=layer.kv_cache_torch_dtype)
            slopes = impl.alibi_slopes
            impl.do_kv_cache_update(layer, k, v, cache, slots)
            impl.forward(layer, q, k, v, cache, step, out)
            impl.alibi_slopes = slopes  # a copy made now would lie in the cache's pool, which sleep discards
