"""vLLM's real engine on a small DeepSeek-V3, against transformers' eager attention."""

import pytest
import torch

from tests.integrations.vllm import models

pytestmark = pytest.mark.xdist_group("vllm")

PROMPTS, TOKENS = models.prompts(5, 110, 33, 1), 4


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return str(folder), models.make("deepseek", folder)


def test_decodes_pieces_of_prompts_and_cached_prefixes(vllm, deepseek):
    folder, model = deepseek
    vllm("latent.start", folder, enable_prefix_caching=True)
    found = vllm("latent.generate", PROMPTS, TOKENS)
    same, error = models.compare(model, PROMPTS, found)
    assert same and error < 1e-4
    assert set(found["decodes"]) == {1} and {call["causal"] for call in found["calls"]} == {True, False}

    forks = [PROMPTS[1][:100] + PROMPTS[0], PROMPTS[1][:20], PROMPTS[0][::-1]]  # the last has no context
    found = vllm("latent.generate", forks, 2, keep_prefixes=True)
    same, error = models.compare(model, forks, found)
    assert same and error < 1e-4 and found["cached"] == [96, 16, 0]

    for fault in ({"decoding": {"scale": 1 / 24}}, {"changes": {"causal": False}}):
        assert models.compare(model, PROMPTS[:1], vllm("latent.generate", PROMPTS[:1], 2, **fault))[1] > 2e-2


def test_drafts_are_checked_in_one_call(vllm, deepseek, tmp_path):
    """The drafter has ordinary attention, so the one name stands for two back ends in one engine."""
    folder, model = deepseek
    models.make("llama", tmp_path)
    drafter = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    vllm("latent.start", folder, speculative_config=drafter | {"attention_backend": "CUSTOM"})
    found = vllm("latent.generate", PROMPTS[::2], 8)
    same, error = models.compare(model, PROMPTS[::2], found)
    assert same and error < 1e-4 and found["decodes"][3]


@pytest.mark.parametrize(("cache", "limit"), [("auto", 0.01), ("fp8", 0.15)])
def test_the_kernels_take_vllms_tensors(vllm, deepseek, cache, limit):
    """In float16. The fp8 cache's scale is far from 1, so that a call which left it out would be far off."""
    folder, model = deepseek
    vllm("latent.start", folder, dtype="float16", kv_cache_dtype=cache)
    vllm("latent.set_cache_scale", 0.05)
    kernels = None if torch.cuda.is_available() else {"backend": "triton"}
    found = vllm("latent.generate", PROMPTS[::2], 2, kernels, changes=kernels)
    assert models.compare(model, PROMPTS[::2], found)[1] < limit and found["decodes"][1]


def test_no_decode_waits_for_the_compiler(vllm, deepseek):
    needed, late = vllm("latent.count_kernels", deepseek[0], PROMPTS[::2], dtype="float16", kv_cache_dtype="fp8")
    assert needed > 0 and late == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "float32"}, "dtype not supported"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype not supported"),
    ],
)
def test_an_engine_does_not_start(vllm, deepseek, settings, message):
    with pytest.raises(RuntimeError, match=message):
        vllm("engines.start", deepseek[0], **{"dtype": "float16"} | settings)
