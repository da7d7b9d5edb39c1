"""Small seeded models, and what transformers' eager attention makes of them."""

from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from transformers.models.llama import modeling_llama

VOCABULARY = 128
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 128}
MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
NO_SPECIALS = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 1) | {"pad_token_id": 0}
LATENT = GROUPED | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 32, "v_head_dim": 32}
TOP_K = 24
SPARSE = LATENT | {"index_topk": TOP_K, "index_n_heads": 32}
MODELS = {
    "llama": ("LlamaForCausalLM", GROUPED),
    "gemma2": (
        "Gemma2ForCausalLM",
        GROUPED | MIXED | {"head_dim": 32, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
    ),
    "bloom": ("BloomForCausalLM", {}),
    "granite": ("GraniteSWAForCausalLM", GROUPED | MIXED | {"attention_multiplier": 0.15}),
    "deepseek": ("DeepseekV3ForCausalLM", LATENT),
    "deepseek_v32": ("DeepseekV32ForCausalLM", SPARSE),
    # Its lists have room for every key, so rounding cannot change what an indexer chooses.
    "deepseek_v32_whole": ("DeepseekV32ForCausalLM", SPARSE | {"index_topk": 2048}),
    # The second layer has no indexer, and uses the lists of the first.
    "glm": ("GlmMoeDsaForCausalLM", SPARSE | {"index_topk_pattern": "FS", "indexer_rope_interleave": True}),
    "modernbert": (
        "ModernBertModel",
        NO_SPECIALS | {"intermediate_size": 64, "local_attention": 12, "global_attn_every_n_layers": 2},
    ),
}


def make(name, folder, noise=0.0):
    """Saved in `folder`. Scores spread over several units, so that a wrong mask shows. `noise` makes a near copy."""
    architecture, options = MODELS[name]
    if not hasattr(transformers, architecture):
        pytest.skip(f"this transformers has no {architecture}")
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    config = kind.config_class(**SIZES | options, initializer_range=0.1, attn_implementation="eager")
    model = kind(config).eval().requires_grad_(False)
    for key, weight in model.named_parameters():
        if key.endswith("sinks"):
            weight.normal_(2, 1)
        weight += noise * torch.randn_like(weight)
    if name == "bloom":  # vLLM's has the exact GELU, and transformers' an approximation
        for layer in model.transformer.h:
            layer.mlp.gelu_impl = torch.nn.GELU()
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, "0")
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words)).save_pretrained(folder)
    return model


def prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def rounding(dtype):
    """Within this, Llama's eager attention sees keys and values as a cache of that dtype holds them."""
    eager = modeling_llama.eager_attention_forward

    def attend(layer, q, k, v, *args, **kwargs):
        return eager(layer, q, k.to(dtype).float(), v.to(dtype).float(), *args, **kwargs)

    return mock.patch.object(modeling_llama, "eager_attention_forward", attend)


def compare(model, prompts, found):
    """Whether every token is eager attention's choice, and the largest error of a log-probability."""
    same, errors = True, []
    for prompt, tokens, best in zip(prompts, found["tokens"], found["best"], strict=True):
        rows = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        same &= rows.argmax(-1).tolist() == tokens
        errors += [row[token].item() - x for row, step in zip(rows, best, strict=True) for token, x in step.items()]
    return same, torch.tensor(errors).abs().max().item()
