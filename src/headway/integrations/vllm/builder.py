"""Turn vLLM's description of a step into what the layers are told."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from headway.integrations.vllm.layer import Step
from headway.integrations.vllm.warm_up import warm_up


class HeadwayBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    """The kernels divide their work on the device, so there is nothing to plan, and one graph serves any batch."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        """vLLM makes its builders as it starts, once the weights are loaded and the size of a page is settled."""
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self.warm_up([layers.get(name) for name in layer_names])

    def warm_up(self, layers: list[Any]) -> None:
        warm_up(layers, self.kv_cache_spec.block_size, self.device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise ValueError("headway's vLLM back end takes one value of causal for a batch, not one for each request")
        requests = len(batch.query_start_loc) - 1
        lengths, table = batch.seq_lens[:requests], batch.block_table_tensor[:requests]
        return Step(batch.query_start_loc, lengths, table, batch.max_query_len, batch.causal)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A drafter advances the lengths in place, and a step holds nothing that was derived from them."""
