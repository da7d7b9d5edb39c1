"""What the layers are told about one step of the engine."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder


@dataclass
class Step:
    """The tensors are views of vLLM's own buffers, which it fills again before each replay of a CUDA graph."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    max_query_len: int  # only a hint, since a graph is replayed with longer queries than it was captured with
    causal: bool


class HeadwayBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    """The kernels divide their work on the device, so there is nothing to plan, and one graph serves any batch."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        batch = common_attn_metadata
        if isinstance(batch.causal, Tensor):
            raise ValueError("headway's vLLM back end takes one value of causal for a batch, not one for each request")
        requests = len(batch.query_start_loc) - 1
        lengths, table = batch.seq_lens[:requests], batch.block_table_tensor[:requests]
        return Step(batch.query_start_loc, lengths, table, batch.max_query_len, batch.causal)

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A drafter advances the lengths in place, and a step holds nothing that was derived from them."""
