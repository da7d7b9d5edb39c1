"""What a layer passes to its attention is honoured or refused."""

import pytest
import torch

from tests.compat.harness import DEVICE, assert_close, ints, normal, with_gradients
from tests.integrations.transformers.harness import (
    compiled,
    load,
    tokens,
    transformers,
    watching,
    weights,
)

calls = pytest.importorskip("headway.integrations.transformers.calls")


def test_what_cannot_be_honoured_is_refused():
    with pytest.raises(NotImplementedError, match="output_attentions"):
        weights(None, output_attentions=True)
    with pytest.raises(NotImplementedError, match="block_indices"):
        weights(None, block_indices=ints(0))
    with pytest.raises(NotImplementedError, match="9 keys and a mask for 6"):
        weights(transformers.AttentionMaskInterface()["headway"](2, 9, 6, device=DEVICE))
    with pytest.raises(TypeError, match="attention_mask"):
        weights(ints(1).expand(2, 1, 9, 9))
    with pytest.raises(ValueError, match="attention_mask"):
        load("llama", "headway")(tokens(2, 4), attention_mask=ints([1] * 4, [1] * 4, [1] * 4))


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_output_attentions_is_refused_whether_or_not_it_reaches_the_layers(name):
    model, ids = load.__wrapped__(name, "eager"), tokens(1, 4)
    model.config.output_attentions = True
    model.set_attn_implementation("headway")
    for call in (lambda: model(ids), lambda: load(name, "headway")(ids, output_attentions=True)):
        with pytest.raises(NotImplementedError, match="output_attentions"):
            call()
        assert calls.current() is None


def test_a_model_that_attends_by_its_own_code_keeps_its_weights():
    assert_close(*(load("bloom", x)(tokens(1, 4), output_attentions=True).attentions for x in ("headway", "eager")))


def test_a_sink_for_each_row():
    def definition(sinks):
        return torch.cat([sinks.new_zeros(2, 1, 9, 9), sinks], -1).softmax(-1)[..., :9]

    with watching():
        results = [with_gradients(f, normal(2, 1, 9, 1)) for f in (lambda x: weights(None, sinks=x), definition)]
    assert_close(*results)
    with pytest.raises(ValueError, match="sinks must be"):
        weights(None, sinks=normal(1))


def test_indices_select_the_keys_of_each_row():
    with watching():
        seen = weights(None, indices=ints(1, -1, 4, 9).expand(2, 9, 4)) > 0
    assert torch.equal(seen, ints(0, 1, 0, 0, 1, 0, 0, 0, 0).bool().expand_as(seen))


def eager_attention_forward(module, query, key, value, attention_mask, temperature=None, **kwargs):
    """Stands where a model's file has its eager attention, whose code is read for the keywords that it names."""
    return temperature, kwargs.get("decay")


class Layer(torch.nn.Module):
    def forward(self, gate=None, **kwargs):
        return weights(None, module=self, routing=gate, **kwargs)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("routing", {"gate": [torch.ones(1)]}),
        ("temperature", {"temperature": 2.0}),
        ("decay", {"decay": torch.ones(1)}),
    ],
)
def test_an_unknown_keyword_that_may_change_the_result_is_refused(name, given):
    with pytest.raises(NotImplementedError, match=f"'{name}', which Layer passes"):
        Layer()(**given)


def test_an_unknown_tensor_is_refused_where_there_is_no_eager_attention_to_read():
    with pytest.raises(NotImplementedError, match="'gate'"):
        weights(None, module=torch.nn.Module(), gate=normal(1))


def test_a_callers_keywords_that_only_pass_through_are_ignored():
    model, ids = load("llama", "headway"), tokens(1, 4)
    extras = {"token_type_ids": ids * 0, "sample_weights": normal(1), "num_items_in_batch": ints(3)}
    with torch.no_grad():
        assert_close([compiled(model)(ids, **extras).logits], [load("llama", "eager")(ids, **extras).logits], 1e-4)


def test_a_model_with_a_table_of_attention_classes_is_told_why_not():
    config = transformers.GPTNeoConfig(vocab_size=9, hidden_size=16, num_layers=1, attention_types=[[["global"], 1]])
    with pytest.raises(NotImplementedError, match="table of its own"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="headway")
