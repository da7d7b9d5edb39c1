"""What the back end cannot honour is named in an error, before any request is served."""

import pytest
import torch

pytestmark = pytest.mark.xdist_group("vllm")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype not supported"),
        ({"kv_cache_dtype": "float16"}, "kv_cache_dtype=.float16.*float32"),
        ({"block_size": 8}, "block_size not supported"),
    ],
)
def test_an_engine_does_not_start(start, settings, message):
    with pytest.raises(RuntimeError, match=f"(Value|Validation)Error: .*{message}"):
        start("llama", **settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 576}, "head_size"),
        ({"attn_type": "encoder_decoder"}, "attention type encoder_decoder"),
        ({"use_alibi_sqrt": True}, "use_alibi_sqrt"),
        ({"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ({"changes": {"parallel_config.decode_context_parallel_size": 2}}, "decode_context_parallel_size=2|DCP"),
        ({"changes": {"parallel_config.prefill_context_parallel_size": 2}}, "prefill_context_parallel_size=2|PCP"),
        ({"changes": {"model_config.model_arch_config.rswa_window": 8}}, "rswa_window=8|R-SWA"),
        ({"changes": {"model_config.is_diffusion": True}}, "diffusion"),
        ({"runner": {"causal": torch.ones(4, dtype=torch.bool)}}, "one value of causal"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_layer_is_not_made(vllm, llama, options, message):
    with pytest.raises(RuntimeError, match=f"ValueError: .*({message})"):
        vllm("layers.construct", llama, **options)


@pytest.mark.parametrize(
    ("need", "message"), [("use_mla", "MLA"), ("use_sparse", "sparse"), ("use_mm_prefix", "multimodal")]
)
def test_other_kinds_of_attention(vllm, llama, need, message):
    assert vllm("layers.select", llama, **{need: False}) == "HeadwayBackend"
    with pytest.raises(RuntimeError, match=f"ValueError: .*{message}.* not supported"):
        vllm("layers.select", llama, **{need: True})


def test_an_option_that_is_off_is_no_error(vllm, llama):
    assert vllm("layers.construct", llama, dual_chunk_attention_config=None, chunk_lookback=-1) is None


def test_another_plugin_keeps_the_name(vllm):
    assert vllm("engines.path_after_registering", None) == "headway.integrations.vllm.choice.Backend"
    assert vllm("engines.path_after_registering", "other.Backend") == "other.Backend"
