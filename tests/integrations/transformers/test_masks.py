"""Each mask that transformers can describe, beside the tensor that eager attention gets for it."""

import inspect

import pytest
import torch

import headway
from tests.compat.harness import DEVICE, assert_close, ints, normal
from tests.integrations.transformers.harness import (
    DECODER,
    POSITIONS,
    SIZES,
    batch_for,
    compiled,
    differentiate,
    load,
    masking_utils,
    tokens,
    transformers,
    watching,
    weights,
)


def prefix(b, h, q, kv):
    return kv < ints(3, 5)[b]


def odd(b, h, q, kv):
    return (kv % 2 == 1) | (kv == q)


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
    ("sliding_window_causal", {"block_sequence_ids": BLOCKS, "position_ids": POSITIONS}),
    ("chunked_causal", {}),
    ("chunked_causal", {"position_ids": POSITIONS}),
    ("bidirectional", {}),
    ("bidirectional", {"and_mask_function": odd}),
    ("bidirectional", {"and_mask_function": masking_utils.sliding_window_overlay(2)}),
    ("bidirectional_sliding_window", {}),
]


CACHE = "cache" if "cache" in inspect.signature(masking_utils.create_causal_mask).parameters else "past_key_values"


def mask_for(implementation, pattern, options, padded=True, q_len=9):
    config = transformers.PreTrainedConfig(sliding_window=3, attention_chunk_size=3, attn_implementation=implementation)
    padding = ints([0, 0, 1, 1, 1, 1, 1, 1, 1], [1, 1, 1, 0, 1, 1, 1, 1, 0]) if padded else None
    cache = None
    if q_len < 9:
        cache = transformers.DynamicCache()
        cache.update(*[normal(2, 1, 9 - q_len, 1)] * 2, 0)
    create = getattr(masking_utils, f"create_{pattern}_mask")
    return create(config, normal(2, q_len, 1), padding, **{CACHE: cache}, **options)


@pytest.mark.parametrize(("pattern", "options"), PATTERNS)
def test_every_pattern_is_the_one_that_eager_attention_gets(pattern, options):
    for padded in (False, True):
        for q_len in (9, 4, 1):
            ours, eager = (mask_for(kind, pattern, options, padded, q_len) for kind in ("headway", "eager"))
            assert (ours is None) == (eager is None)
            if eager is not None:
                with watching():
                    assert_close([weights(ours, q_len)], [eager.softmax(-1)])
                assert torch.equal(ours + 0, eager)


def test_a_mask_acts_as_eager_attentions_tensor():
    ours, eager = (mask_for(kind, "causal", {}) for kind in ("headway", "eager"))
    moved = ours.to("meta", non_blocking=True)
    assert ours.to(DEVICE) is ours and moved.options["mask"].device.type == "meta" and not moved.touched
    for use in (lambda x: x[:, 0, 1:], lambda x: torch.cat([x, x]), lambda x: eager + x, lambda x: x.to(torch.bool)):
        assert torch.equal(use(ours), use(eager))
    ours[..., 4] = eager[..., 4] = -torch.inf
    assert torch.equal(weights(ours) > 0, eager.softmax(-1) > 0) and ours.expand(2, 3, 9, 9).shape == (2, 3, 9, 9)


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


class Masks(transformers.PreTrainedModel):
    """A model that only makes a mask, and attends under it."""

    def forward(self, input_ids, attention_mask, pattern, options):
        create = getattr(masking_utils, f"create_{pattern}_mask")
        mask = create(self.config, input_ids, attention_mask, **{CACHE: None}, **options)
        return None if mask is None else mask.options


@pytest.mark.parametrize(("pattern", "options"), [x for x in PATTERNS if not any(map(callable, x[1].values()))])
def test_every_pattern_of_transformers_own_when_compiled(pattern, options):
    config = transformers.PreTrainedConfig(sliding_window=3, attention_chunk_size=3, attn_implementation="headway")
    made = compiled(Masks(config))(normal(2, 9, 1), None, pattern, options)
    if made is None:
        assert mask_for("eager", pattern, options, padded=False) is None
        return
    assert isinstance(made.get("mask"), torch.Tensor) == ("block_sequence_ids" in options)
    q, v = normal(2, 9, 1, 16) * 0, torch.eye(9, 16, device=DEVICE)[:, None].expand(2, 9, 1, 16)
    seen = headway.attention(q, q, v, **made, backend="reference")[..., :9].transpose(1, 2) > 0
    assert torch.equal(seen, mask_for("eager", pattern, options, padded=False) == 0)


def test_image_tokens_see_each_other_in_a_compiled_model():
    def logits(kind):
        text = DECODER | {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
        vision = SIZES | {"image_size": 8, "patch_size": 4, "num_hidden_layers": 1}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=2
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=kind).to(DEVICE).eval()
        model.model.multi_modal_projector.mm_input_projection_weight.copy_(normal(32, 32))
        image = ints([0, 0, 1, 1, 1, 1, 0, 0, 0]).long()
        inputs = {"input_ids": tokens(1, 9).where(image == 0, 2), "token_type_ids": image, "use_cache": False}
        inputs |= {"pixel_values": normal(1, 3, 8, 8), "position_ids": torch.arange(9, device=DEVICE)[None]}
        torch.compiler.reset()
        return [(torch.compile(model, backend="eager") if kind == "headway" else model)(**inputs).logits]

    with torch.no_grad():
        assert_close(logits("headway"), logits("eager"), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_additive_mask_is_added_even_at_its_minimum(dtype):
    seen = torch.ones(2, 1, 9, 9, dtype=torch.bool, device=DEVICE).tril(-3)
    mask = torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
    assert_close([weights(mask)], [mask.float().softmax(-1)])
    bias = normal(1, 1, 9, 9).round()
    with watching():
        assert_close([weights(mask, position_bias=bias)], [(bias + mask).softmax(-1)])


def test_a_callers_mask_that_hides_whole_rows():
    mask = torch.zeros(2, 1, 9, 9, device=DEVICE)
    mask[:, :, :3] = torch.finfo(torch.float32).min
    with watching():
        results = [
            differentiate(load("llama", kind), {"input_ids": tokens(2, 9), "attention_mask": mask})
            for kind in ("headway", "eager")
        ]
    assert_close(*results, 1e-4)
