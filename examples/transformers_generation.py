"""Generate from a padded batch with a transformers model on headway, and compare with eager attention.

    python examples/transformers_generation.py [HuggingFaceTB/SmolLM2-135M-Instruct]

With no name it builds a small random Llama, and downloads nothing.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import headway.integrations.transformers


def main(name: str | None = None) -> bool:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    headway.integrations.transformers.register()
    if name is None:
        torch.manual_seed(0)
        config = LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=64, num_attention_heads=1)
        config.num_hidden_layers = 1
        model = AutoModelForCausalLM.from_config(config, attn_implementation="headway")
        ids = torch.tensor([[5, 6, 7, 8], [0, 0, 9, 4]])
        batch, show = {"input_ids": ids, "attention_mask": (ids > 0).long()}, torch.Tensor.tolist
    else:
        model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="headway", dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        batch = tokenizer(["The capital of France is", "Water"], padding=True, return_tensors="pt")
        show = tokenizer.decode

    options = {key: x.to(device) for key, x in batch.items()} | {"max_new_tokens": 6, "do_sample": False}
    tokens = model.to(device).generate(**options)
    model.set_attn_implementation("eager")
    same = torch.equal(tokens, model.generate(**options))
    print(*map(show, tokens), f"the same tokens as eager attention: {same}", sep="\n")
    return same


if __name__ == "__main__":
    main(*sys.argv[1:])
