"""Packed documents are kept apart, and nothing else is taken for them."""

import contextlib
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import headway
from tests.compat.harness import DEVICE, assert_close, ints
from tests.integrations.transformers.harness import (
    POSITIONS,
    compiled,
    differentiate,
    load,
    tokens,
    transformers,
    watching,
    weights,
)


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


@pytest.mark.parametrize(
    "positions", [[0, 1, 7, 8, 9, 10, 11, 12], [0, 1, 2, 3, 3, 3, 4, 5], [0, 0, 1, 1, 2, 2, 3, 3], [0] * 8], ids=str
)
def test_a_jump_or_a_repeat_in_the_positions_starts_no_document(positions, calls):
    ids, positions = tokens(1, 8), ints(positions).long()
    model, expected = load("llama", "headway"), load("llama", "eager")(ids, position_ids=positions).logits
    assert_close([model(ids, position_ids=positions).logits], [expected], 1e-4)
    cache = transformers.DynamicCache()
    parts = [slice(0, 1), slice(1, 2), slice(2, 7), slice(7, 8)]
    steps = [model(ids[:, at], position_ids=positions[:, at], past_key_values=cache).logits for at in parts]
    assert_close([torch.cat(steps, 1)], [expected], 1e-4)


@pytest.mark.parametrize("how", ["positions", "bounds", "compiled"])
def test_a_cache_of_packed_documents_cannot_be_continued(how):
    model, bounds = load("llama", "headway"), ints(0, 5, 9)
    inputs = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds} if how == "bounds" else {"position_ids": POSITIONS[:1]}
    with torch.no_grad(), contextlib.nullcontext() if how == "compiled" else watching():
        cache = (compiled(model) if how == "compiled" else model)(tokens(1, 9), **inputs).past_key_values
        for given, step in [(cache, {"position_ids": ints([4])}), (copy.deepcopy(cache), {})]:
            with pytest.raises(ValueError, match="cache of packed documents"):
                model(tokens(1, 1), past_key_values=given, **step)
        assert cache.get_seq_length() == 9


def test_a_compiled_pass_with_no_documents_can_be_continued():
    ids, at = tokens(1, 5), torch.arange(5, device=DEVICE)[None]
    with torch.no_grad():
        model = compiled(load("llama", "headway"))
        cache = model(ids[:, :4], position_ids=at[:, :4]).past_key_values
        step = model(ids[:, 4:], position_ids=at[:, 4:], past_key_values=cache).logits
        assert_close([step], [load("llama", "eager")(ids).logits[:, 4:]], 1e-4)


@pytest.mark.parametrize("step", [[0], [0, 1], [3, 4, 0, 1]], ids=str)
def test_a_document_cannot_start_after_cached_tokens(step, calls):
    model = load("llama", "headway")
    cache = model(tokens(1, 3)).past_key_values
    with pytest.raises(ValueError, match="already holds tokens"):
        model(tokens(1, len(step)), position_ids=ints(step), past_key_values=cache)
    assert cache.get_seq_length() == 3
    model(tokens(1, 1), position_ids=ints([3]), past_key_values=cache)


def test_a_static_cache_takes_no_documents():
    model = load("llama", "headway")
    with pytest.raises(ValueError, match="static cache"):
        model(tokens(2, 9), position_ids=POSITIONS, past_key_values=transformers.StaticCache(model.config, 12))


@pytest.mark.parametrize(
    "collator",
    [
        {},
        {"return_flash_attn_kwargs": True},
        {"return_flash_attn_kwargs": True, "return_position_ids": False},
        {"return_seq_idx": True, "return_position_ids": False},
    ],
    ids=["positions", "positions and bounds", "bounds", "seq_idx"],
)
@pytest.mark.parametrize("name", ["modernbert", "gemma2"])
def test_flattened_documents_are_apart_in_full_and_sliding_layers(name, collator, calls):
    texts = tokens(12).split([5, 1, 6])
    batch = transformers.DataCollatorWithFlattening(**collator)([{"input_ids": x.tolist()} for x in texts])
    batch = {key: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for key, x in batch.items()}
    model = load(name, "headway")
    ours = model(**batch).logits[0]
    assert {call.kwargs["window"] is None for call in calls.call_args_list} == {False, True}
    assert_close([ours], [torch.cat([load(name, "eager")(x[None]).logits[0] for x in texts])], 1e-4)
    batch["input_ids"][0, :5] = 7
    assert torch.equal(model(**batch).logits[0, 5:], ours[5:])


@pytest.mark.parametrize("whole", [True, False], ids=["one graph", "a graph break"])
def test_an_encoders_documents_are_apart_when_compiled_in_any_thread(whole):
    """The model that makes the masks is the outermost, whose hooks torch.compile takes apart from its forward."""
    model, ids = load.__wrapped__("modernbert", "headway").model.requires_grad_(False), tokens(2, 9)
    if not whole:
        model.embeddings.register_forward_hook(torch.compiler.disable(lambda *_: None))
    model = compiled(model) if whole else torch.compile(model, backend="eager")
    alone = load("modernbert", "eager").model(ids[:1, 5:])[0]

    def second_document():
        return model(ids, None, POSITIONS)[0][:1, 5:]

    with ThreadPoolExecutor(1) as pool:
        assert_close([second_document(), pool.submit(second_document).result()], [alone] * 2, 1e-4)


def test_documents_are_refused_by_a_model_that_makes_no_mask():
    class Unmasked(transformers.PreTrainedModel):
        def forward(self, input_ids, position_ids):
            return weights(None)

    model = Unmasked(transformers.PreTrainedConfig(attn_implementation="headway"))
    with pytest.raises(ValueError, match="makes no mask"):
        model(tokens(2, 9), POSITIONS)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_packed_documents_take_the_linear_mask(name, use_cache, calls):
    with mock.patch.object(headway.Mask, "from_function", side_effect=AssertionError("the function was evaluated")):
        load(name, "headway")(tokens(2, 9), position_ids=POSITIONS, use_cache=use_cache)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_bounds_hold_beside_a_callers_mask(dtype):
    mask, bounds = torch.full((2, 1, 9, 9), dtype == torch.bool, dtype=dtype, device=DEVICE), ints(0, 9, 12, 18)
    with watching():
        seen = weights(mask, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds) > 0
    assert seen[0].all() and torch.equal(seen[1, 0], torch.block_diag(seen.new_ones(3, 3), seen.new_ones(6, 6)))


def test_a_switched_model_and_its_copies_find_documents(calls):
    model, inputs = load.__wrapped__("llama", "eager"), {"input_ids": tokens(2, 9), "position_ids": POSITIONS}
    apart, together = (model(**inputs, use_cache=x).logits for x in (False, True))
    model.set_attn_implementation("headway")
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close([each(**inputs).logits], [apart], 1e-4)
    model.set_attn_implementation("eager")
    assert torch.equal(model(**inputs).logits, together)


def test_documents_that_no_hook_saw_are_refused():
    model = load.__wrapped__("llama", "eager")
    model.config._attn_implementation = "headway"
    with pytest.raises(ValueError, match="set_attn_implementation"):
        model(tokens(2, 9), position_ids=POSITIONS)
