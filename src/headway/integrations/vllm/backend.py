"""What the back end tells vLLM that it can do. vLLM refuses the rest as the engine starts, and names it."""

from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

from headway.integrations.vllm import settings
from headway.integrations.vllm.builder import HeadwayBuilder
from headway.integrations.vllm.layer import FP8_CACHES, HeadwayImpl

# For each of vLLM 0.26's layouts, the order in memory of `[layers, pages, Hkv, page_size, 2 D]`.
_ORDERS = {"NHD": (1, 0, 3, 2, 4), "HND": (1, 2, 0, 3, 4)}


class HeadwayBackend(AttentionBackend):  # type: ignore[misc]
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[HeadwayImpl]:
        return HeadwayImpl

    @staticmethod
    def get_builder_cls() -> type[HeadwayBuilder]:
        return HeadwayBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """The kernels take any size, but vLLM would then give a model with Mamba layers pages of an odd one."""
        return [MultipleOf(16)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= 512

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return settings.serves_card(capability)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    # Only vLLM 0.26 asks these two. 0.36 lays the cache out by itself.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        order = _ORDERS[get_kv_cache_layout()]
        return order if include_num_layers_dimension else tuple(axis - 1 for axis in order if axis)
