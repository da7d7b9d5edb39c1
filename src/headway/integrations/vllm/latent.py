"""The back end for MLA models. It decodes and writes the cache, and vLLM hands prompts to a prefill back end."""

from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention as common
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, AttentionType, MultipleOf

import headway
from headway.integrations.vllm import settings

_FP8 = ("fp8", "fp8_e4m3")
_SIZES = ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim")
_SERVED = ("num_heads", "head_size", "scale", "num_kv_heads", "kv_cache_dtype", "kv_b_proj", "indexer", *_SIZES)
_UNSERVED = ("alibi_slopes", "sliding_window", "logits_soft_cap", "attn_type", "kv_sharing_target_layer_name")


class HeadwayMlaImpl(common.MLACommonImpl):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        """vLLM gives every option by name, and its class takes none that is a model's own, even if that is off."""
        unserved = {name: x for name, x in options.items() if name not in _SERVED}
        unserved["attn_type"] = None if options["attn_type"] == AttentionType.DECODER else options["attn_type"]
        settings.check(get_current_vllm_config(), options["kv_cache_dtype"], unserved)
        super().__init__(**{name: options[name] for name in (*_SERVED, *_UNSERVED)})
        self.supports_quant_query_input = False

    def _cache(self, kv_cache: Tensor, scale: Tensor) -> tuple[Tensor, Tensor | None]:
        """vLLM holds fp8 as bytes, and has a scale for a 16-bit cache too."""
        return (kv_cache.view(torch.float8_e4m3fn), scale) if self.kv_cache_dtype in _FP8 else (kv_cache, None)

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """`skip_scale` only says that the scale is 1."""
        if kv_cache.numel() == 0:  # there is no cache yet while vLLM measures memory
            return
        tokens = min(len(kv_c_normed), slot_mapping.numel())  # only one of them may be padded for a graph
        cache, scale = self._cache(kv_cache, k_scale)
        new = joined(kv_c_normed[:tokens], k_pe[:tokens, 0])
        headway.append_latents(cache, new, slot_mapping.flatten()[:tokens], cache_scale=scale)

    def warm_up_append(self, kv_cache: Tensor, dtype: torch.dtype, scale: Tensor) -> None:
        """Write two tokens of zeros."""
        latent, rope = kv_cache.new_zeros(2, 1, self.head_size, dtype=dtype).tensor_split([self.kv_lora_rank], -1)
        slots = torch.arange(2, device=kv_cache.device)
        self.do_kv_cache_update(latent[:, 0], rope, kv_cache, slots, self.kv_cache_dtype, scale)

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        """Every request here has as many queries as the others."""
        step = attn_metadata.decode
        return self.decode(q, kv_c_and_k_pe_cache, step.seq_lens, step.block_table, layer._k_scale), None

    def decode(
        self, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, lengths: Tensor, table: Tensor, scale: Tensor
    ) -> Tensor:
        parts = q.tensor_split([self.kv_lora_rank], -1) if isinstance(q, Tensor) else q
        queries = joined(*(x.unflatten(0, (len(lengths), -1)) for x in parts))
        cache, cache_scale = self._cache(kv_cache, scale)
        options: dict[str, Any] = {"scale": self.scale, "v_dim": self.kv_lora_rank, "cache_scale": cache_scale}
        out: Tensor = headway.mla_decode(queries, cache, lengths, block_table=table, **options)
        return out.flatten(0, 1)


def joined(latent: Tensor, rope: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    return (latent, rope) if rope.shape[-1] else latent


class HeadwayMlaBuilder(common.MLACommonMetadataBuilder):  # type: ignore[misc]
    """The kernels divide their work on the device, so there is nothing to plan."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = common.QueryLenSupport.UNIFORM

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        with torch.inference_mode(), headway.precompile():
            self._warm_up(layer, vllm_config.scheduler_config.max_num_seqs)

    def _warm_up(self, layer: Any, most_requests: int) -> None:
        """The layers of a group are alike. A kernel depends on the count of queries, and on a batch being large."""
        impl, spec, zeros = layer.impl, self.kv_cache_spec, partial(torch.zeros, device=self.device)
        widths, dtype = (impl.kv_lora_rank, impl.qk_rope_head_dim), self.model_config.dtype
        cache = zeros(2, spec.block_size, sum(widths), dtype=spec.dtype)
        impl.warm_up_append(cache, dtype, layer._k_scale)
        pages = -(-self.model_config.max_model_len // spec.block_size)
        for requests in {1, most_requests}:
            lengths, table = zeros(requests, dtype=torch.int32), zeros(requests, pages, dtype=torch.int32)
            for queries in range(1, self.reorder_batch_threshold + 1):
                q = tuple(zeros(requests * queries, impl.num_heads, width, dtype=dtype) for width in widths)
                impl.decode(q, cache, lengths, table, layer._k_scale)


class HeadwayMlaBackend(common.MLACommonBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *_FP8]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[HeadwayMlaImpl]:
        return HeadwayMlaImpl

    @staticmethod
    def get_builder_cls() -> type[AttentionMetadataBuilder]:
        return HeadwayMlaBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return settings.serves_card(capability)
