"""Small random models. `HEADWAY_PRETRAINED=1` adds pretrained ones, which it downloads."""

import contextlib
import functools
import os
from unittest import mock

import pytest
import torch

from headway.dense import api
from tests.compat.harness import DEVICE, GPU, ints, normal

transformers = pytest.importorskip("transformers")
masking_utils = pytest.importorskip("transformers.masking_utils")

from headway.integrations.transformers import register  # noqa: E402

register()

POSITIONS = ints([0, 1, 2, 3, 4, 0, 1, 2, 3], [0, 1, 0, 1, 2, 3, 4, 5, 6])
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
    "modernbert": (
        "MaskedLM",
        SIZES | {"local_attention": 4, "initializer_range": 0.5, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "vit": ("ImageClassification", SIZES | {"image_size": 8, "patch_size": 2, "initializer_range": 0.2}),
    "t5": ("Seq2SeqLM", {"vocab_size": 50, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2}),
    "whisper": ("SpeechSeq2Seq", WHISPER | {"suppress_tokens": None, "begin_suppress_tokens": None}),
}
# Only a model with no window decodes over pages in continuous batching.
VARIANTS = {f"{name} with no window": (name, {"layer_types": ["full_attention"] * 2}) for name in ("gemma2", "gpt_oss")}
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
    name, changes = VARIANTS.get(name, (name, {}))
    auto = getattr(transformers, f"AutoModelFor{task_of(name)}")
    if name in PRETRAINED:
        model = auto.from_pretrained(name, attn_implementation=implementation, dtype=torch.float32)
    else:
        config = transformers.AutoConfig.for_model(name, **SMALL[name][1] | changes, **TOKENS, decoder_start_token_id=1)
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


def generate(model, inputs, **options):
    options = {"do_sample": False, "max_new_tokens": 8, "min_new_tokens": 8, "disable_compile": True} | options
    result = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    return result.sequences, torch.stack(result.logits)


def weights(mask, q_len=9, module=None, **extras):
    """Equal scores, over values that are the identity: the output is above 0 where a row sees a key."""
    q, k, v = normal(2, 1, q_len, 16) * 0, normal(2, 1, 9, 16), torch.eye(9, 16, device=DEVICE).expand(2, 1, 9, 16)
    out, _ = transformers.AttentionInterface()["headway"](module, q, k, v, mask, **extras)
    assert out.is_contiguous()
    return out[..., :9].transpose(1, 2)


@contextlib.contextmanager
def watching():
    """Records the calls of attention, which still run. The interpreter would take minutes over a model."""
    attention = api.attend

    def run(*args, **options):
        return attention(*args, **options, backend=None if GPU else "reference")

    calls = mock.Mock(side_effect=run)
    with mock.patch.object(api, "attend", calls):
        yield calls


def compiled(model, graphs=None):
    """The model as one graph, whose code joins `graphs`."""

    def keep(graph, _):
        if graphs is not None:
            graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=keep)
