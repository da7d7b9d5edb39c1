"""The prefill back end for MLA models, whose prompts vLLM expands into ordinary heads."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import headway
from headway.integrations.vllm import settings


class HeadwayMlaPrefill(MLAPrefillBackend):  # type: ignore[misc]
    """vLLM attends to the new tokens, then to the cached ones a piece at a time, and merges them by their LSE."""

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @classmethod
    def supports_compute_capability(cls, device_capability: Any) -> bool:
        return settings.serves_card(device_capability)

    def clone(self) -> Any:
        """vLLM takes a copy for each group of layers as it starts, which is the time to compile."""
        device, dtype = self.vllm_config.device_config.device, self.vllm_config.model_config.dtype
        widths = self.qk_nope_head_dim + self.qk_rope_head_dim, self.v_head_dim
        k, v = (torch.zeros(3, self.num_heads, width, dtype=dtype, device=device) for width in widths)
        bounds = torch.tensor([0, 2], dtype=torch.int32, device=device)
        with torch.inference_mode(), headway.precompile():
            self._attend(k[:2], k[:2], v[:2], bounds, bounds, 2, 2, causal=True)
            self._attend(k[:2], k, v, bounds, bounds.new_tensor([0, 3]), 2, 3, causal=False)
        return super().clone()

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if output_scale is not None:
            raise ValueError("headway's vLLM back end does not quantise its output, so it takes no output_scale")
        bounds, longest = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        results = self._attend(q, k, v, bounds, bounds, longest, longest, causal=True, out=out)
        return results if return_softmax_lse else results[0]

    def run_prefill_context_chunk(
        self, chunk: Any = None, *, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None, chunk_idx: int = 0
    ) -> tuple[Tensor, Tensor]:
        """vLLM 0.36 gives the piece itself, which has only some of the requests. 0.26 gives its index."""
        if chunk is not None:
            sequences = chunk.query_start_loc, chunk.cu_seq_lens, chunk.max_query_len, chunk.max_seq_len
        else:
            step, pieces = self._prefill_metadata, self._prefill_metadata.chunked_context
            keys, most_keys = pieces.cu_seq_lens[chunk_idx], pieces.max_seq_lens[chunk_idx]
            sequences = step.query_start_loc, keys, step.max_query_len, most_keys
        return self._attend(q, k, v, *sequences, causal=False, out=out)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, *sequences: Any, **options: Any) -> tuple[Tensor, Tensor]:
        options |= zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), sequences, strict=True)
        return headway.functional.forward(q, k, v, scale=self.scale, **options)
