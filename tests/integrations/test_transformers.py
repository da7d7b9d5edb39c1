"""Models under `attn_implementation="headway"`, against themselves under eager attention.

They are small and random. `HEADWAY_PRETRAINED=1` adds pretrained ones, which it downloads.
"""

import functools
import os
from unittest import mock

import pytest
import torch

from tests.compat.harness import DEVICE, assert_close, ints, normal, watching

transformers = pytest.importorskip("transformers")
from transformers import masking_utils  # noqa: E402

from headway.integrations.transformers import register  # noqa: E402

register()

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 16, "initializer_range": 0.2}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WHISPER = {"vocab_size": 50, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 10, "init_std": 0.2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
}
SMALL = {
    "llama": ("CausalLM", DECODER),
    "mistral": ("CausalLM", DECODER | {"sliding_window": 4}),
    "gemma2": ("CausalLM", DECODER | {"sliding_window": 4, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}),
    "gpt_oss": ("CausalLM", DECODER | EXPERTS | {"sliding_window": 4}),
    "gpt2": ("CausalLM", {"vocab_size": 50, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.2}),
    # Bloom attends by its own code, and adds the mask to its scores.
    "bloom": ("CausalLM", {"vocab_size": 50, "hidden_size": 32, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}),
    "bert": ("MaskedLM", SIZES | {"initializer_range": 0.2}),
    "vit": ("ImageClassification", SIZES | {"image_size": 8, "patch_size": 2, "initializer_range": 0.2}),
    "t5": ("Seq2SeqLM", {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}),
    "whisper": ("SpeechSeq2Seq", WHISPER | {"suppress_tokens": None, "begin_suppress_tokens": None}),
}
PRETRAINED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "CausalLM",
    "openai-community/gpt2": "CausalLM",
    "google-bert/bert-base-uncased": "MaskedLM",
    "google/vit-base-patch16-224": "ImageClassification",
    "google-t5/t5-small": "Seq2SeqLM",
    "openai/whisper-tiny": "SpeechSeq2Seq",
}
TEXTS = ["translate English to German: The house is wonderful, and the garden is larger than ours.", "A few words"]
downloads = pytest.mark.skipif(os.environ.get("HEADWAY_PRETRAINED") != "1", reason="needs HEADWAY_PRETRAINED=1")


def task_of(name):
    return PRETRAINED.get(name) or SMALL[name][0]


def models(*tasks):
    names = [name for name in (*SMALL, *PRETRAINED) if name != "bloom" and (not tasks or task_of(name) in tasks)]
    return pytest.mark.parametrize("name", [pytest.param(x, marks=downloads) if x in PRETRAINED else x for x in names])


@functools.lru_cache(2)
def load(name, implementation):
    torch.manual_seed(0)
    auto = getattr(transformers, f"AutoModelFor{task_of(name)}")
    if name in PRETRAINED:
        model = auto.from_pretrained(name, attn_implementation=implementation, dtype=torch.float32)
    else:
        config = transformers.AutoConfig.for_model(name, **SMALL[name][1], **TOKENS, decoder_start_token_id=1)
        model = auto.from_config(config, attn_implementation=implementation)
    return model.to(DEVICE).eval()


def tokens(*shape):
    return torch.randint(3, 50, shape, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def batch_for(name, side):
    """Two inputs. Where they are text, the second is shorter, and padded on that side."""
    task, config = task_of(name), load(name, "eager").config
    if task == "ImageClassification":
        return {"pixel_values": normal(2, 3, config.image_size, config.image_size)}
    if task == "SpeechSeq2Seq":
        return {"input_features": normal(2, config.num_mel_bins, 2 * config.max_source_positions)}
    if name in PRETRAINED:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side=side)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        return dict(tokenizer(TEXTS, padding=True, return_tensors="pt").to(DEVICE))
    real = (torch.arange(9, device=DEVICE) < ints([9], [6])).long()
    return {"input_ids": tokens(2, 9), "attention_mask": real.flip(1) if side == "left" else real}


def differentiate(model, inputs, rows=...):
    """The logits of those rows, and each parameter's gradient."""
    logits = model(**inputs).logits[rows]
    loss = logits.log_softmax(-1).mul(normal(*logits.shape).softmax(-1)).sum()
    trained = [x for x in model.parameters() if x.requires_grad]
    return logits, *torch.autograd.grad(loss, trained, allow_unused=True, materialize_grads=True)


@pytest.fixture
def calls():
    """The calls of headway. transformers' one maker of dense masks fails, unless eager attention asks."""
    make = masking_utils.sdpa_mask

    def guarded(**request):
        assert "config" in request, "a dense mask was made"
        return make(**request)

    with watching() as calls, mock.patch.object(masking_utils, "sdpa_mask", guarded):
        yield calls
    assert calls.called
    for call in calls.call_args_list:
        assert not isinstance(call.kwargs.get("mask"), torch.Tensor)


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


def generate(model, inputs, **options):
    options = {"do_sample": False, "max_new_tokens": 8, "min_new_tokens": 8, "disable_compile": True} | options
    result = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    return result.sequences, torch.stack(result.logits)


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


@pytest.mark.parametrize(
    "how",
    [{"use_cache": False}, {"use_cache": True}, {"use_cache": True, "bounds": True}],
    ids=["no cache", "cache", "bounds"],
)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_packed_documents_are_as_if_alone(name, how, calls):
    ids, positions = tokens(2, 9), ints([0, 1, 2, 0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5, 6, 0, 0]).long()
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": how["use_cache"]}
    if "bounds" in how:
        bounds = ints(0, 3, 9, 16, 17, 18)
        inputs |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "attention_mask": torch.ones_like(ids)}
    ours, eager = differentiate(load(name, "headway"), inputs), load(name, "eager")
    alone = torch.cat([eager(x[None]).logits[0] for x in ids.flatten().split([3, 6, 7, 1, 1])])
    assert_close([ours[0].flatten(0, 1)], [alone], 1e-4)
    assert_close(ours, differentiate(eager, {"input_ids": ids, "position_ids": positions, "use_cache": False}), 1e-4)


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


def test_a_jump_in_the_positions_starts_no_document(calls):
    inputs = {"input_ids": tokens(1, 4), "position_ids": ints([0, 1, 7, 8]).long()}
    assert_close(*([load("llama", kind)(**inputs).logits] for kind in ("headway", "eager")), 1e-4)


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


def test_dropout_in_training(calls):
    load.__wrapped__("bert", "headway").train()(tokens(1, 4))
    assert calls.call_args.kwargs["dropout"] == 0.1


def prefix(b, h, q, kv):
    return kv < ints(3, 5)[b]


def odd(b, h, q, kv):
    return (kv % 2 == 1) | (kv == q)


POSITIONS = ints([0, 1, 2, 3, 4, 0, 1, 2, 3], [0, 1, 0, 1, 2, 3, 4, 5, 6])
BLOCKS = ints([-1, 0, 0, 0, -1, 1, 1, -1, -1], [0, 0, -1, -1, -1, -1, 1, 1, 1])
PATTERNS = [
    ("causal", {}),
    ("causal", {"or_mask_function": prefix}),
    ("causal", {"and_mask_function": odd}),
    ("causal", {"and_mask_function": masking_utils.sliding_window_overlay(2), "position_ids": POSITIONS}),
    ("causal", {"block_sequence_ids": BLOCKS, "position_ids": POSITIONS}),
    ("sliding_window_causal", {"position_ids": POSITIONS}),
    ("sliding_window_causal", {"or_mask_function": prefix}),
    ("sliding_window_causal", {"and_mask_function": masking_utils.sliding_window_bidirectional_overlay(1)}),
    ("chunked_causal", {}),
    ("chunked_causal", {"position_ids": POSITIONS}),
    ("bidirectional", {}),
    ("bidirectional", {"and_mask_function": odd}),
    ("bidirectional", {"and_mask_function": masking_utils.sliding_window_overlay(2)}),
    ("bidirectional_sliding_window", {}),
]


def mask_for(implementation, pattern, options, padded=True, q_len=9):
    config = transformers.PreTrainedConfig(sliding_window=3, attention_chunk_size=3, attn_implementation=implementation)
    padding = ints([0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 1, 1, 1, 1, 0]) if padded else None
    cache = None
    if q_len < 9:
        cache = transformers.DynamicCache()
        cache.update(*[normal(2, 1, 9 - q_len, 1)] * 2, 0)
    create = getattr(masking_utils, f"create_{pattern}_mask")
    return create(config, normal(2, q_len, 1), padding, past_key_values=cache, **options)


def weights(mask, q_len=9, module=None, **extras):
    """Equal scores, over values that are the identity: the output is above 0 where a row sees a key."""
    q, k, v = normal(2, 1, q_len, 16) * 0, normal(2, 1, 9, 16), torch.eye(9, 16, device=DEVICE).expand(2, 1, 9, 16)
    out, _ = transformers.AttentionInterface()["headway"](module, q, k, v, mask, **extras)
    assert out.is_contiguous()
    return out[..., :9].transpose(1, 2)


@pytest.mark.parametrize(("pattern", "options"), PATTERNS)
def test_every_pattern_is_the_one_that_eager_attention_gets(pattern, options):
    for padded in (False, True):
        for q_len in (9, 4, 1):
            ours, eager = (mask_for(kind, pattern, options, padded, q_len) for kind in ("headway", "eager"))
            assert (ours is None) == (eager is None)
            if eager is not None:
                with watching():
                    assert torch.equal(weights(ours, q_len) > 0, eager == 0)
                assert torch.equal(ours + 0, eager)


@pytest.mark.parametrize(("pattern", "options"), PATTERNS)
def test_every_pattern_by_the_route_that_tracing_takes(pattern, options, monkeypatch):
    for padded, q_len in [(False, 9), (True, 9), (True, 4)]:
        with monkeypatch.context() as patched:
            patched.setattr(torch.compiler, "is_compiling", lambda: True)
            ours = mask_for("headway", pattern, options, padded, q_len)
        if ours is not None:
            with watching():
                assert torch.equal(weights(ours, q_len) > 0, mask_for("eager", pattern, options, padded, q_len) == 0)


def test_a_mask_acts_as_eager_attentions_tensor():
    ours, eager = (mask_for(kind, "causal", {}) for kind in ("headway", "eager"))
    moved = ours.to("meta", non_blocking=True)
    assert ours.to(DEVICE) is ours and moved.options["mask"].device.type == "meta" and not moved.touched
    for use in (lambda x: x[:, 0, 1:], lambda x: torch.cat([x, x]), lambda x: eager + x, lambda x: x.to(torch.bool)):
        assert torch.equal(use(ours), use(eager))
    ours[..., 4] = eager[..., 4] = -torch.inf
    assert torch.equal(weights(ours) > 0, eager == 0) and ours.expand(2, 3, 9, 9).shape == (2, 3, 9, 9)


def test_a_model_with_its_own_attention_keeps_its_mask():
    inputs = batch_for("bloom", "left")
    assert torch.equal(*(load("bloom", kind)(**inputs).logits for kind in ("headway", "eager")))


@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_a_callers_own_mask(kind):
    seen = (normal(2, 1, 9, 9) > 0) | torch.eye(9, dtype=torch.bool, device=DEVICE)
    additive = torch.where(seen, 0.0, torch.finfo(torch.float32).min)
    with watching():
        ours = load("llama", "headway")(tokens(2, 9), attention_mask=seen if kind == "bool" else additive)
    assert_close([ours.logits], [load("llama", "eager")(tokens(2, 9), attention_mask=additive).logits], 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_additive_mask_of_any_dtype_still_hides_beside_a_position_bias(dtype):
    seen = torch.ones(2, 1, 9, 9, dtype=torch.bool, device=DEVICE).tril(-2)
    mask = torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
    for extras in ({}, {"position_bias": normal(1, 1, 9, 9) + 50}):
        with watching():
            assert torch.equal(weights(mask, **extras) > 0, seen)


def test_with_no_mask_the_keywords_decide():
    module, ones = torch.nn.Module(), torch.ones(2, 1, 9, 9, dtype=torch.bool, device=DEVICE)
    module.is_causal, bounds = True, ints(0, 9, 12, 18)
    documents = torch.stack([ones[0], torch.block_diag(ones[0, 0, :3, :3], ones[0, 0, :6, :6])[None]])
    for extras, seen in [
        ({}, ones.tril()),
        ({"is_causal": False}, ones),
        ({"sliding_window": 3}, ones.tril().triu(-2)),
        ({"is_causal": False, "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}, documents),
    ]:
        assert torch.equal(weights(None, module=module, **extras) > 0, seen)


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(NotImplementedError, match="output_attentions"):
        load("llama", "headway")(tokens(1, 4), output_attentions=True)
    with pytest.raises(NotImplementedError, match="indices"):
        weights(None, indices=ints(0))
    with pytest.raises(TypeError, match="attention_mask"):
        weights(ints(1).expand(2, 1, 9, 9))
    with pytest.raises(ValueError, match="attention_mask"):
        load("llama", "headway")(tokens(2, 4), attention_mask=ints([1] * 4, [1] * 4, [1] * 4))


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
