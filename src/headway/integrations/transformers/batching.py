"""Continuous batching, as in `generate_batch`. A step packs its requests' new tokens in one row, and makes no mask."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.generation.continuous_batching import continuous_api, initialization

from headway import api
from headway.decode.append import ops
from headway.integrations.transformers.calls import NAME

PAGED_NAME = f"paged|{NAME}"


def _window(config: Any, layer: int) -> int | None:
    """By the rule that gives a layer its kind of cache. Not every layer with a window says so to its attention."""
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if kinds is None or kinds[layer] == "sliding_attention" else None


def _own(value: Any, window: int | None) -> Any:
    """A model with two kinds of layer has a value for each."""
    return value["full_attention" if window is None else "sliding_attention"] if isinstance(value, dict) else value


def attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], step: dict[str, Any]
) -> Any:
    """From `[1, H, T, D]` to `[1, T, H, D]`. `step` has the scheduler's keywords.

    Under transformers 5.17 they hold the cache, which attention must update. Under 5.27 the layer has done that.
    """
    kept, asked = _window(module.config, module.layer_idx), step.get("sliding_window")
    if kept is not None and asked not in (None, kept):
        raise NotImplementedError(
            f"{type(module).__name__} has a sliding_window of {asked}, but its cache keeps {kept}"
        )
    window = kept or asked
    options = options | {"causal": True, "window": None if window is None else (window - 1, 0)}
    bounds, cache = _own(step["cu_seq_lens_k"], kept), step.get("cache")
    if step.get("block_table") is not None:
        return _decode(query, key, value, bounds.diff(), *_pages(module, step), options)
    if cache is None:
        key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)
    else:
        key, value = cache.update(key, value, module.layer_idx, step["read_index"], step["write_index"])
    for side in "qk":
        options[f"max_seqlen_{side}"] = _own(step.get(f"max_length_{side}", step.get(f"max_seqlen_{side}")), kept)
    return api.attention_varlen(query[0].transpose(0, 1), key, value, step["cu_seq_lens_q"], bounds, **options)[None]


def _pages(module: Any, step: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """The layer's keys, values and block table."""
    if (cache := step.get("cache")) is not None:
        group, place = cache.layer_index_to_group_indices[module.layer_idx]
        k, v = (x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache))
        return k, v, step["block_table"][group]
    if "k_cache" not in step:
        raise NotImplementedError(
            f"{type(module).__name__} has a block_table but no pages of its own: pass max_blocks_per_request=0"
        )
    return step["k_cache"], step["v_cache"], step["block_table"]


@torch.compiler.disable  # All layers' pages may be views of one tensor, which a graph would copy in order to write it.
def _decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    lengths: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    options: dict[str, Any],
) -> Any:
    """One token for each request. Those that only pad the batch have no keys, so they write nothing and get 0."""
    q, k, v = (x.permute(2, 0, 1, 3).to(k_cache.dtype) for x in (query, key, value))
    step = ops.Step(q, k_cache, v_cache, k, v, cache_seqlens=lengths - 1, block_table=table)
    ops.check(step)
    ops.append(step, table, False, 0)
    return api.paged_attention(q, k_cache, v_cache, lengths, block_table=table, **options).transpose(0, 1)


def _is_ours(config: Any) -> bool:
    return config._attn_implementation in (NAME, PAGED_NAME)


def _keep_headway() -> None:
    """The manager would put FlashAttention in headway's place if that is installed, or refuse a name that it lacks."""
    manager = continuous_api.ContinuousBatchingManager
    switch = manager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_unless_ours(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not _is_ours(model.config):
            switch(self, model, *args, **kwargs)
        elif "paged|sdpa" in AttentionInterface() and model.config._attn_implementation == NAME:
            model.set_attn_implementation(PAGED_NAME)  # by which 5.17 knows to make no mask
            self._original_attn_impl = NAME

    manager.switch_to_cb_friendly_attn = switch_unless_ours


def _allow_block_tables(name: str) -> None:
    """transformers gives them only to FlashAttention. Without one, each decoding step copies all of its keys."""
    ensure = getattr(initialization, name)

    @functools.wraps(ensure)
    def ensure_unless_ours(config: Any, *args: Any, **kwargs: Any) -> None:
        # A window's cache is a ring, and latents are expanded after they are read.
        windows = _is_ours(config) and any(_window(config, i) for i in range(config.num_hidden_layers))
        if not _is_ours(config) or windows or getattr(config, "kv_lora_rank", None):
            ensure(config, *args, **kwargs)

    setattr(initialization, name, ensure_unless_ours)


@functools.cache
def watch_managers() -> None:
    _keep_headway()
    for name in ("ensure_decode_fast_path_is_available", "ensure_block_table_is_available"):
        if hasattr(initialization, name):
            _allow_block_tables(name)
