"""One attention layer: it writes a step's keys and values into the cache, and attends."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import headway
from headway.integrations.vllm import settings

FP8_CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


@dataclass
class Step:
    """The tensors are views of vLLM's own buffers, which it fills again before each replay of a CUDA graph."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    max_query_len: int  # only a hint, since a graph is replayed with longer queries than it was captured with
    causal: bool


class HeadwayImpl(AttentionImpl):  # type: ignore[misc]
    """vLLM reads some of these attributes, and sets `scale` later for some models, so they have its names."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        settings.check(get_current_vllm_config(), kv_cache_dtype, others)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.logits_soft_cap, self.sinks = float(scale), logits_soft_cap or None, sinks
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32, device="cpu")
        )
        # vLLM's window counts the query's own key. With no causal mask it reaches as far ahead as behind.
        self.window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        self.kv_cache_dtype, self.kv_sharing_target_layer_name = kv_cache_dtype, kv_sharing_target_layer_name
        self.is_encoder = attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.is_encoder or kv_cache.numel() == 0:  # there is no cache yet while vLLM measures memory
            return
        if len(key) != len(slot_mapping):  # only one of them was padded for a graph
            tokens = min(len(key), len(slot_mapping))
            key, value, slot_mapping = key[:tokens], value[:tokens], slot_mapping[:tokens]
        k_cache, v_cache, descales = self._cache(layer, kv_cache)
        headway.append_kv(k_cache, v_cache, key, value, slot_mapping, **descales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("headway's vLLM back end does not quantise its output, so it takes no output_scale")
        if self.alibi_slopes is not None:
            # Not before the first call: what is allocated with the weights is lost when the engine sleeps.
            self.alibi_slopes = self.alibi_slopes.to(query.device)
        step = attn_metadata
        if step is None:  # vLLM is measuring memory
            return output.zero_()
        options: dict[str, Any] = {
            "cu_seqlens_q": step.query_start_loc,
            "max_seqlen_q": step.max_query_len,
            "window": self.window,
            "scale": self.scale,
            "softcap": self.logits_soft_cap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
            "out": output,
        }
        if self.is_encoder:
            self._encode(query, key, value, step, options)
            return output
        k_cache, v_cache, descales = self._cache(layer, kv_cache)
        if query.dtype != output.dtype:  # a few models round their own queries to fp8
            options |= {"q_descale": layer._q_scale, "out_dtype": output.dtype}
        options |= {"block_table": step.block_table, "causal": step.causal, "batch_invariant": self.batch_invariant}
        headway.paged_attention(query, k_cache, v_cache, step.seq_lens, **descales, **options)
        return output

    def _cache(self, layer: Any, kv_cache: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """K, V and their descales. vLLM's tensor is `[pages, Hkv, page_size, 2 D]`, and holds fp8 as bytes."""
        descales = {}
        if fp8 := FP8_CACHES.get(self.kv_cache_dtype):
            kv_cache, descales = kv_cache.view(fp8), {"k_descale": layer._k_scale, "v_descale": layer._v_scale}
        k_cache, v_cache = kv_cache.transpose(1, 2).tensor_split([self.head_size], -1)
        return k_cache, v_cache, descales

    def _encode(self, query: Tensor, key: Tensor, value: Tensor, step: Step, options: dict[str, Any]) -> None:
        """An encoder has no cache, and all of a request's tokens are in this step."""
        bounds = step.query_start_loc
        if not self.batch_invariant:
            headway.functional.forward(
                query, key, value, cu_seqlens_k=bounds, max_seqlen_k=step.max_query_len, **options
            )
            return
        # A dense call's plan depends on the batch. So the keys are read as a cache, with pages of one token.
        table = bounds[:-1, None] + torch.arange(len(key), dtype=bounds.dtype, device=bounds.device)
        options |= {"block_table": table, "causal": False, "batch_invariant": True}
        headway.paged_attention(query, key[:, None], value[:, None], bounds.diff(), **options)
