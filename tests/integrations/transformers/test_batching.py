"""`generate_batch` gives the tokens and log-probabilities of eager attention over each request alone."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch

from headway import api
from tests.compat.harness import GPU, assert_close, ints, normal
from tests.integrations.transformers.harness import load, tokens, transformers, watching, weights

# The first two share whole pages, and the longest takes several steps.
PROMPTS = [tokens(19).tolist(), tokens(19)[:10].tolist(), [7], tokens(26)[20:].tolist()]
NEW_TOKENS = 6


@pytest.fixture
def spies():
    """The calls over gathered keys and over pages, which still run."""
    backend = None if GPU else "reference"
    packed, paged = api.attention_varlen, functools.partial(api.paged_attention, backend=backend)
    with (
        watching(),
        mock.patch.object(api, "attention_varlen", side_effect=packed) as packed,
        mock.patch.object(api, "paged_attention", side_effect=paged) as paged,
    ):
        yield packed, paged


def generate_batch(model, **options):
    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    sizes = {"page_size" if "page_size" in fields else "block_size": 4, "num_blocks": 64, "max_batch_tokens": 8}
    results = model.generate_batch(
        PROMPTS,
        transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**sizes, return_logprobs=True, **options),
    )
    errors = [result.error for result in results.values()]
    assert errors == [None] * len(PROMPTS), errors
    return results.values()


def assert_eager(name, results):
    for prompt, result in zip(PROMPTS, results, strict=True):
        with torch.no_grad():
            logits = load(name, "eager")(ints(prompt + result.generated_tokens).long()).logits[0, len(prompt) - 1 : -1]
        best = logits.log_softmax(-1).max(-1)
        assert result.generated_tokens == best.indices.tolist() and len(logits) == NEW_TOKENS
        assert_close([torch.tensor(result.logprobs)], [best.values.cpu()], 1e-4)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_windows_sinks_and_caps_hold(name, spies):
    model = load(name, "headway")
    assert_eager(name, generate_batch(model))
    assert spies[0].called and spies[1].called == (name == "llama")
    assert model.config._attn_implementation == "headway"


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_sinks_and_caps_hold_over_pages(name, spies):
    name = f"{name} with no window"
    assert_eager(name, generate_batch(load(name, "headway")))
    assert spies[1].called


def test_the_block_table_can_be_turned_off(spies):
    assert_eager("llama", generate_batch(load("llama", "headway"), max_blocks_per_request=0))
    assert not spies[1].called


def test_an_installed_flash_attention_does_not_take_over(spies):
    with mock.patch(
        "transformers.generation.continuous_batching.continuous_api.is_flash_attn_3_available", return_value=True
    ):
        generate_batch(load("llama", "headway"))
    assert spies[0].called


def test_other_models_are_batched_as_before(spies):
    assert_eager("llama", generate_batch(load("llama", "sdpa")))
    assert not spies[0].called and not spies[1].called


def layer(**config):
    return mock.Mock(config=transformers.PreTrainedConfig(**config), layer_idx=0)


def test_requests_that_pad_a_decoding_step_write_nothing():
    (q, k, v), caches = normal(3, 1, 1, 2, 16), normal(2, 2, 4, 1, 16, seed=1)
    expected = caches.clone()
    expected[:, 1, 2] = torch.stack([k, v])[:, 0, :, 0]
    step = {"cu_seq_lens_q": ints(0, 1, 1), "cu_seq_lens_k": ints(0, 3, 3), "read_index": []}
    step |= {"k_cache": caches[0], "v_cache": caches[1], "block_table": ints([1], [-1])}
    out, _ = transformers.AttentionInterface()["headway"](layer(), q, k, v, None, **step)
    keys, values = expected[:, 1, :3, 0].double()
    assert_close([out[0, 0, 0]], [(keys @ q[0, 0, 0].double() / 4).softmax(0) @ values])
    assert torch.equal(caches, expected) and not out[0, 1].any()


@pytest.mark.parametrize("name", ["position_bias", "indices", "sinks", "block_indices"])
def test_what_a_step_cannot_honour_is_refused(name):
    with pytest.raises(NotImplementedError, match=name):
        weights(None, module=layer(), read_index=[], **{name: normal(1)})


def test_a_window_that_the_cache_does_not_keep_is_refused():
    with pytest.raises(NotImplementedError, match="sliding_window of 8, but its cache keeps 4"):
        weights(None, module=layer(sliding_window=4), read_index=[], sliding_window=8)


def test_the_name_that_makes_no_mask_serves_nothing_else():
    with pytest.raises(ValueError, match="only continuous batching"):
        transformers.AttentionInterface()["paged|headway"](layer(), *normal(3, 1, 1, 2, 16), None)
