"""Refuse the settings that the back end cannot honour, and that some release of vLLM would let through."""

from typing import Any

import torch


def _is_on(name: str, value: Any) -> bool:
    return bool(value >= 0) if name == "chunk_lookback" else value is not None


def serves_card(capability: Any) -> bool:
    return torch.version.hip is None and capability.major >= 8


def check(config: Any, kv_cache_dtype: str, layer_options: dict[str, Any]) -> None:
    """`config` is the engine's, and `layer_options` are those that a model gave its layer and headway does not know."""
    model, parallel = config.model_config, config.parallel_config
    dtype = torch.get_default_dtype()  # that of the model being built, which may be a drafter
    refused = [name for name, value in layer_options.items() if _is_on(name, value)]
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(parallel, name) > 1:
            refused.append(f"{name}={getattr(parallel, name)}")
    if model.rswa_window is not None:
        refused.append(f"rswa_window={model.rswa_window}")
    if model.is_diffusion:
        refused.append("a diffusion language model")
    if kv_cache_dtype in ("float16", "bfloat16") and getattr(torch, kv_cache_dtype) != dtype:
        refused.append(f"kv_cache_dtype={kv_cache_dtype!r} in a model of {dtype}")
    if refused:
        raise ValueError(f"headway's vLLM back end does not support {', '.join(refused)}")
