"""Models under `attn_implementation="headway"`, against themselves under eager attention."""

import pytest
import torch

from tests.compat.harness import DEVICE, assert_close, ints
from tests.integrations.transformers.harness import (
    POSITIONS,
    PRETRAINED,
    batch_for,
    differentiate,
    generate,
    load,
    models,
    tokens,
    transformers,
)


@pytest.mark.parametrize("side", ["left", "right"])
@models()
def test_logits_and_gradients(name, side, calls):
    inputs = batch_for(name, side)
    rows = inputs["attention_mask"].bool() if "attention_mask" in inputs else ...
    if load(name, "eager").config.is_encoder_decoder:
        inputs["decoder_input_ids"], rows = tokens(2, 5), ...
    if name.endswith("gpt2"):
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    ours, eager = (differentiate(load(name, kind), inputs, rows) for kind in ("headway", "eager"))
    assert_close(ours, eager, 1e-3 if name in PRETRAINED else 1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@models("CausalLM", "Seq2SeqLM", "SpeechSeq2Seq")
def test_greedy_generation(name, cache, calls):
    inputs = batch_for(name, "left")
    ours, eager = (generate(load(name, kind), inputs, cache_implementation=cache) for kind in ("headway", "eager"))
    assert torch.equal(ours[0], eager[0])
    assert_close(ours[1:], eager[1:], 1e-4)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_around_holes_with_beams_and_a_prefill_in_chunks(cache, calls):
    inputs = {"input_ids": tokens(2, 7), "attention_mask": ints([1, 1, 0, 1, 1, 0, 1], [1, 0, 0, 1, 1, 1, 1])}
    options = {"cache_implementation": cache, "num_beams": 2, "prefill_chunk_size": 3, "max_new_tokens": 8}
    ours, eager = (generate(load("gemma2", kind), inputs, **options) for kind in ("headway", "eager"))
    assert torch.equal(ours[0], eager[0])
    assert_close(ours[1:], eager[1:], 1e-4)


def test_a_window_that_a_static_cache_has_not_yet_filled(calls):
    inputs, options = {"input_ids": tokens(2, 2)}, {"cache_implementation": "static"}
    ours, eager = (generate(load("mistral", kind), inputs, **options) for kind in ("headway", "eager"))
    assert_close(ours, eager, 1e-4)


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_plain_batch_takes_no_mask(use_cache, calls):
    load("mistral", "headway")(tokens(2, 9), use_cache=use_cache)
    for call in calls.call_args_list:
        assert call.kwargs["causal"] and call.kwargs["window"] == (3, None) and not {"mask", "bias"} & set(call.kwargs)


def test_a_mask_of_all_ones_costs_no_mask_in_training_or_generation(calls):
    model, ids = load("llama", "headway"), tokens(2, 9)
    model(ids, attention_mask=torch.ones_like(ids))
    model.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=2, max_new_tokens=2)
    assert {call.args[0].shape[2] for call in calls.call_args_list if call.kwargs.get("layout") == "bhsd"} == {1}
    assert not any({"mask", "bias"} & set(call.kwargs) for call in calls.call_args_list)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
def test_padded_positions_have_eager_attentions_logits(name, calls):
    """The last position of left padding predicts the first real token, so it counts in the usual loss."""
    inputs = {"input_ids": tokens(2, 9), "attention_mask": ints([0] * 3 + [1] * 6, [1] * 3 + [0] * 6)}
    assert_close(*([load(name, kind)(**inputs).logits] for kind in ("headway", "eager")), 1e-4)


def test_right_padding_costs_no_mean_of_the_values(calls):
    load("llama", "headway")(**batch_for("llama", "right"))
    assert not any("return_lse" in call.kwargs for call in calls.call_args_list)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast(reentrant, calls):
    def gradients(checkpointing):
        model = load.__wrapped__("gemma2", "headway").train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        inputs = batch_for("gemma2", "right")
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(**inputs, labels=inputs["input_ids"]).loss
        loss.backward()
        return [x.grad for x in model.parameters()]

    assert_close(gradients(True), gradients(False), 2**-7)


@pytest.mark.parametrize(("name", "layers"), [("llama", 2), ("t5", 6)])
def test_a_loaded_model_is_switched_in_every_layer_and_back(name, layers, calls):
    """Each of T5's stacks has a copy of the config."""
    model, inputs = load.__wrapped__(name, "sdpa"), {"input_ids": tokens(2, 4), "labels": tokens(2, 4)}
    expected = model(**inputs).logits
    for implementation in ("headway", "eager"):
        model.set_attn_implementation(implementation)
        assert_close([model(**inputs).logits], [expected], 1e-4)
        assert calls.call_count == layers


def test_dropout_in_training(calls):
    load.__wrapped__("bert", "headway").train()(tokens(1, 4))
    assert calls.call_args.kwargs["dropout"] == 0.1


@pytest.mark.parametrize("how", ["padded", "packed"])
def test_a_model_compiles_whole(how):
    model, inputs = load("mistral", "headway"), batch_for("mistral", "left")
    if how == "packed":
        inputs = {"input_ids": inputs["input_ids"], "position_ids": POSITIONS.long()}
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        assert_close([compiled(**inputs).logits], [model(**inputs).logits])


def test_decoding_with_a_static_cache_compiles_once():
    def counter(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    graphs, inputs = [], batch_for("llama", "left")
    config = transformers.CompileConfig(fullgraph=True, backend=counter, mode=None)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "max_new_tokens": 4, "min_new_tokens": 4}
    ours = generate(
        load.__wrapped__("llama", "headway"), inputs, **options, compile_config=config, disable_compile=False
    )
    assert_close(ours, generate(load("llama", "eager"), inputs, **options), 1e-4)
    assert len(graphs) == 1
