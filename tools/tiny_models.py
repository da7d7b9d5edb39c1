"""Any causal model of transformers, shrunk from its default configuration, with random weights."""

import copy
import inspect
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

# Each size, and the names that configurations have for it.
_SIZES = {
    0: "pad_token_id num_nextn_predict_layers num_kv_shared_layers",
    1: "bos_token_id decoder_start_token_id n_group topk_group n_groups mamba_n_groups first_k_dense_replace "
    "num_dense_layers n_shared_experts",
    2: "eos_token_id num_experts_per_tok moe_topk moe_k top_k_experts index_n_heads o_groups zero_expert_num",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "num_decoder_attention_heads num_encoder_attention_heads attention_heads num_experts num_local_experts "
    "n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads linear_num_heads "
    "sliding_window sliding_window_size attention_window_size attention_chunk_size mamba_chunk_size chunk_size "
    "swa_num_attention_heads",
    6: "index_topk",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size mamba_n_heads "
    "mamba_num_heads hidden_size_per_layer_input laurel_rank",
    16: "head_dim v_head_dim qk_head_dim global_head_dim swa_head_dim kv_lora_rank q_lora_rank o_lora_rank "
    "index_head_dim kv_channels linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim "
    "dim_head d_head",
    32: "intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_dim "
    "decoder_ffn_dim encoder_ffn_dim ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp n_inner d_inner dff "
    "dim_ff moe_shared_expert_intermediate_size dense_intermediate_size mlp_dim "
    "shared_experts_intermediate_size mlp_only_intermediate_size",
    64: "hidden_size d_model n_embd emb_dim embed_dim embedding_size word_embed_proj_dim lru_width embedding_dim "
    "input_embedding_size output_embedding_size attention_hidden_size adapter_in_dim adapter_out_dim",
    128: "vocab_size vocab_size_per_layer_input unpadded_vocab_size mamba_d_ssm",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
KV_HEADS = ("num_key_value_heads", "num_kv_heads", "swa_num_key_value_heads")
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
LAYERS += ("num_decoder_layers", "num_encoder_layers")
# Sizes that some configurations leave as None, though their models need them.
UNSET = ("head_dim", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_BLT = {"hidden_size_global": 64, "num_key_value_heads": 4}
_DOTS = "num_attention_heads num_key_value_heads q_lora_rank kv_lora_rank head_dim qk_nope_head_dim v_head_dim"
# What the sizes above leave inconsistent, or without an attention layer.
SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "blt_local_decoder": _BLT,
    "blt_local_encoder": _BLT,
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots3_note_text": {f"swa_{name}": SIZES.get(name, 4) for name in _DOTS.split()},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2, "index_layers": [1], "kv_source_layers": [0, 1, 2, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 6}
    | {"indexer_compress_ratio": 2, "ple_embed_dim": 64},
    "reformer": {"axial_pos_embds_dim": [32, 32], "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zaya": {"num_experts_per_tok": 1},
}


def _kinds(values: Any) -> list[Any]:
    return [x for i, x in enumerate(values) if x not in values[:i]]


def _depth(config: Any, lists: list[Any]) -> int:
    """Two layers where those show every kind, since compiling takes time for each."""
    patterned = config.model_type in SPECIAL or config.model_type in ("recurrent_gemma", "zamba2")
    return 4 if patterned or any(len(_kinds(x)) > 2 for x in lists) else 2


def shrink(config: Any) -> dict[str, Any]:
    """The arguments of a small configuration of the same kind."""
    known = inspect.signature(type(config).__init__).parameters
    given = {name: x for name, x in vars(config).items() if name in known}
    layers = next((given[name] for name in LAYERS if name in given), None)
    lists = {name: x for name, x in given.items() if isinstance(x, list | tuple) and len(x) == layers}
    depth, small = _depth(config, list(lists.values())), {}
    for name, x in given.items():
        if isinstance(x, transformers.PreTrainedConfig):
            small[name] = shrink(x) | ({"model_type": x.model_type} if x.model_type else {})
        elif name in LAYERS and type(x) is int:
            small[name] = depth
        elif name in KV_HEADS:
            small[name] = 4 if "kv_lora_rank" in given else 2
        elif name in SIZES and (type(x) is int or (x is None and name in UNSET)):
            small[name] = SIZES[name]
        elif name in lists:
            small[name] = (([SIZES[name]] if name in SIZES else _kinds(x)) * depth)[:depth]
        elif name in ("initializer_range", "init_std"):
            small[name] = 0.2  # At the usual 0.02 all keys score alike, and attention hardly moves the logits.
        elif name == "is_decoder":
            small[name] = True
    if "kv_lora_rank" in given and "head_dim" in small:
        small["head_dim"] = SIZES["qk_rope_head_dim"]
    return small | copy.deepcopy(SPECIAL.get(config.model_type, {}))


def tiny_model(name: str, implementation: str, max_parameters: int = 30_000_000) -> Any:
    """The model of that type, in float32 and evaluation mode."""
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[name])
    kind = model_class.config_class

    def build() -> Any:
        return model_class._from_config(kind(**shrink(kind())), attn_implementation=implementation, dtype=torch.float32)

    with torch.device("meta"):
        size = sum(x.numel() for x in build().parameters())
    if size > max_parameters:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = build().eval()
    with torch.no_grad():
        for x in model.parameters():
            if not x.any():  # A gate or a sink that starts at 0 would hide a fault.
                x.normal_(0, 0.2)
    return model
