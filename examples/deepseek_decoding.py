"""Decode a small random DeepSeek-V3 with `headway.mla_decode`, and compare it with the model's own attention.

    python examples/deepseek_decoding.py [--format fp8]

The model's attention expands every cached latent into a key and a value for each head. Here those two projections are
absorbed, into the query and into the output, so that attention reads the latents as they are. It needs transformers.
"""

import argparse
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DeepseekV3Config, DeepseekV3ForCausalLM
from transformers.models.deepseek_v3.modeling_deepseek_v3 import apply_rotary_pos_emb_interleave

import headway

PAGE_SIZE = 16


class Pages:
    """What all layers share: which pages each sequence has, and where the present step's tokens go."""

    def __init__(self, batch: int, max_length: int, device: torch.device) -> None:
        self.count = batch * -(-max_length // PAGE_SIZE)
        self.table = torch.randperm(self.count, device=device).int().view(batch, -1)
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)

    def extend(self, tokens: int) -> Tensor:
        """Make room for so many more tokens in each sequence, and return their positions."""
        positions = self.lengths[:, None] + torch.arange(tokens, device=self.lengths.device)
        self.slots = (self.table.gather(1, positions // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE).flatten()
        self.lengths += tokens
        return positions


class AbsorbedAttention(nn.Module):
    """Stands in for a `DeepseekV3Attention`, with its weights and a paged cache of latents."""

    def __init__(self, own: Any, pages: Pages, format: str | None) -> None:
        super().__init__()
        self.own, self.pages = own, pages
        by_head = own.kv_b_proj.weight.view(own.num_heads, -1, own.kv_lora_rank)
        self.to_keys, self.to_values = by_head.split([own.qk_nope_head_dim, own.v_head_dim], 1)
        self.cache, self.cache_scale = by_head.new_zeros(pages.count, PAGE_SIZE, 576), None
        if format:
            # Latents leave a norm, so a fixed fp8 scale serves: this one reaches 14.
            scale = 1 / 32 if format == "fp8" else None
            self.cache, self.cache_scale = headway.quantize_latents(self.cache, format, scale=scale)

    def forward(self, hidden_states: Tensor, position_embeddings: Sequence[Tensor], **_: Any) -> tuple[Tensor, None]:
        own, pages = self.own, self.pages
        q = own.q_b_proj(own.q_a_layernorm(own.q_a_proj(hidden_states))).unflatten(-1, (own.num_heads, -1))
        q, q_rope = q.split([own.qk_nope_head_dim, own.qk_rope_head_dim], -1)
        latent, rope = own.kv_a_proj_with_mqa(hidden_states).split([own.kv_lora_rank, own.qk_rope_head_dim], -1)
        q_rope, rope = apply_rotary_pos_emb_interleave(q_rope, rope[:, :, None], *position_embeddings, unsqueeze_dim=2)
        new = own.kv_a_layernorm(latent).flatten(0, 1), rope.flatten(0, 2)
        headway.append_latents(self.cache, new, pages.slots, cache_scale=self.cache_scale)
        out = headway.mla_decode(
            (torch.einsum("blhd,hdc->blhc", q, self.to_keys), q_rope),
            self.cache,
            pages.lengths,
            scale=own.scaling,
            block_table=pages.table,
            cache_scale=self.cache_scale,
        )
        return own.o_proj(torch.einsum("blhc,hdc->blhd", out, self.to_values).flatten(2)), None


def small_model() -> Any:
    config = DeepseekV3Config(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=256,
        num_hidden_layers=2,
        first_k_dense_replace=2,
        num_attention_heads=16,
        num_key_value_heads=16,
        q_lora_rank=128,
        initializer_range=0.06,
    )
    return DeepseekV3ForCausalLM(config).eval()


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> float:
    """The relative difference between the two models' logits."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--format", choices=["fp8", "mxfp4"], help="quantise the cache")
    format = parser.parse_args(argv).format
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    own = small_model().to(device)
    model = copy.deepcopy(own).to(torch.bfloat16 if device.type == "cuda" else torch.float32)
    batch, prompt, steps = 3, 12, 24
    pages = Pages(batch, prompt + steps, device)
    for layer in model.model.layers:
        layer.self_attn = AbsorbedAttention(layer.self_attn, pages, format)

    tokens, logits = [torch.randint(512, (batch, prompt), device=device)], []
    for _ in range(steps):
        positions = pages.extend(tokens[-1].shape[1])
        logits.append(model(tokens[-1], position_ids=positions, use_cache=False).logits)
        tokens.append(logits[-1][:, -1:].argmax(-1))

    expected = own(torch.cat(tokens[:-1], 1)).logits
    difference = float((torch.cat(logits, 1) - expected).norm() / expected.norm())
    print(f"Decoded {steps} tokens for {batch} sequences on {device}, in {model.dtype}. Quantisation: {format}.")
    print(f"The logits differ from those of the model's own float32 attention by {difference:.1e} of their norm.")
    return difference


if __name__ == "__main__":
    main()
