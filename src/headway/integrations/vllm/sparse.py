"""The back end for sparse MLA models. vLLM's indexer chooses each token's keys, in prompts as in decoding."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.v1.attention.backend import MultipleOf

import headway
from headway.decode.latent.token_formats import TOKENS
from headway.integrations.vllm import settings
from headway.integrations.vllm.builder import HeadwayBuilder
from headway.integrations.vllm.latent import HeadwayMlaBackend, HeadwayMlaImpl, joined
from headway.integrations.vllm.layer import Step
from headway.integrations.vllm.slots import find_slots

# vLLM's name for the format `fp8_blocks`, and one of its tokens.
_BLOCKS, _TOKEN = "fp8_ds_mla", TOKENS["fp8_blocks"]
_MANY_TOKENS = 65  # the fewest that take the kernels for a large batch


@dataclass
class SparseStep(Step):
    """vLLM's layer reads the added fields. It sends only decodes to `forward_mqa`, so every token counts as one."""

    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0
    prefill: None = None
    shardq: None = None


class HeadwaySparseImpl(HeadwayMlaImpl):
    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(
        self, topk_indices_buffer: Tensor | None = None, index_group_builder: Any = None, **options: Any
    ) -> None:
        """`index_group_builder` only offers to share the slots among layers with the same lists. Each finds its own."""
        config = get_current_vllm_config().attention_config
        unserved = {"mla_prefill_backend in a sparse model": config.mla_prefill_backend}
        if (mode := getattr(config, "sparse_mla_shard_q_mode", "default")) != "default":
            unserved[f"sparse_mla_shard_q_mode={mode!r}"] = mode
        widths = options["kv_lora_rank"], options["qk_rope_head_dim"]
        if options["kv_cache_dtype"] == _BLOCKS and widths != (_TOKEN.coded, _TOKEN.tail):
            unserved[f"kv_cache_dtype={_BLOCKS!r} with latents of {widths[0]} + {widths[1]}"] = widths
        settings.check(get_current_vllm_config(), options["kv_cache_dtype"], unserved)
        super().__init__(**options)
        self.topk_indices_buffer = topk_indices_buffer

    @property
    def positions(self) -> Tensor:
        """The buffer of lists. vLLM gives a drafter's indexer another one later, and some layers have no indexer."""
        owner: Any = self if self.indexer is None else self.indexer
        buffer: Tensor = owner.topk_indices_buffer
        return buffer

    def record_logical_topk_ready(self) -> None:
        """vLLM 0.36 calls this after its indexer. The lists are read on the same stream, so nothing need wait."""

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        return self.attend(q, kv_c_and_k_pe_cache, self.positions, attn_metadata, layer._k_scale), None

    def attend(
        self, q: Tensor | tuple[Tensor, Tensor], kv_cache: Tensor, positions: Tensor, step: Step, scale: Tensor
    ) -> Tensor:
        latent, rope = q.tensor_split([self.kv_lora_rank], -1) if isinstance(q, Tensor) else q
        requests = step.query_start_loc, step.seq_lens, step.block_table
        slots, counts = find_slots(positions[: len(latent)], *requests, page_size=kv_cache.shape[1])
        cache, cache_scale = self._cache(kv_cache, scale)
        options: dict[str, Any] = {"scale": self.scale, "v_dim": self.kv_lora_rank, "cache_scale": cache_scale}
        out: Tensor = headway.sparse_mla(joined(latent, rope), cache, slots, counts=counts, **options)
        return out


class HeadwaySparseBuilder(HeadwayBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        # Any order serves here. But the indexer is quicker on decodes that come first, and does not ask for that order.
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)

    def warm_up(self, layers: list[Any]) -> None:
        """The layers of a group are alike. A kernel depends on a step having many tokens."""
        layer, impl, zeros = layers[0], layers[0].impl, partial(torch.zeros, device=self.device)
        shape = HeadwaySparseBackend.get_kv_cache_shape(
            2, self.kv_cache_spec.block_size, 1, impl.head_size, impl.kv_cache_dtype
        )
        cache, dtype = zeros(shape, dtype=self.kv_cache_spec.dtype), self.vllm_config.model_config.dtype
        most = min(self.vllm_config.scheduler_config.max_num_batched_tokens, _MANY_TOKENS)
        ints = partial(zeros, dtype=torch.int32)
        step = Step(ints(2), ints(1), ints(1, 2), 1, causal=True)
        with torch.inference_mode(), headway.precompile():
            impl.warm_up_append(cache, dtype, layer._k_scale)
            for tokens in {1, most}:
                q = zeros(tokens, impl.num_heads, impl.head_size, dtype=dtype)
                impl.attend(q, cache, ints(tokens, impl.positions.shape[1]), step, layer._k_scale)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> SparseStep:
        step, tokens = super().build(common_prefix_len, common_attn_metadata), common_attn_metadata.num_actual_tokens
        return SparseStep(
            **vars(step), num_actual_tokens=tokens, num_decode_tokens=tokens, num_decodes=len(step.seq_lens)
        )


class HeadwaySparseBackend(HeadwayMlaBackend):
    supported_kv_cache_dtypes: ClassVar = [*HeadwayMlaBackend.supported_kv_cache_dtypes, _BLOCKS]

    @staticmethod
    def get_impl_cls() -> type[HeadwaySparseImpl]:
        return HeadwaySparseImpl

    @staticmethod
    def get_builder_cls() -> type[HeadwaySparseBuilder]:
        return HeadwaySparseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """The kernels take any size, but the indexer's cache has the same table, and pages of 64."""
        return [MultipleOf(64)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [512, 576]

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        """vLLM 0.26 asks for this. 0.36 makes the same shape by itself."""
        return num_blocks, block_size, _TOKEN.size if cache_dtype_str == _BLOCKS else head_size
