"""Time a random Llama through transformers, on headway and on `sdpa`: training steps, and eager generation.

    python examples/transformers_speed.py [--length 8192] [--layers 4] [--width 2048] [--tokens 64] [--rounds 7]

Those are the defaults on a GPU, in bf16. On a CPU it is tiny, and shows only that the script runs.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import headway.integrations.transformers

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
SIZES = {"length": (8192, 32), "layers": (4, 1), "width": (2048, 128), "tokens": (64, 2), "rounds": (7, 1)}


def milliseconds(model: Any, run: Callable[[], object], rounds: int) -> dict[str, float]:
    """Median wall times. The two take turns, so that both meet the same clocks, and their first round is dropped."""
    times: dict[str, list[float]] = {"sdpa": [], "headway": []}
    wait = torch.cuda.synchronize if GPU else torch.cpu.synchronize
    for _ in range(rounds + 1):
        for name, found in times.items():
            model.set_attn_implementation(name)
            wait()
            start = time.perf_counter()
            run()
            wait()
            found.append((time.perf_counter() - start) * 1e3)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def main(arguments: Sequence[str] | None = None) -> dict[str, dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, (large, tiny) in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=large if GPU else tiny)
    args = parser.parse_args(arguments)
    if args.length < 32 or args.width % 128 or min(vars(args).values()) < 1:
        parser.error("--length must be 32 or more, --width a multiple of 128, and every size positive")

    headway.integrations.transformers.register()
    torch.manual_seed(0)
    heads = args.width // 128
    config = LlamaConfig(
        vocab_size=32000 if GPU else 99,
        hidden_size=args.width,
        intermediate_size=args.width * 11 // 4,
        num_hidden_layers=args.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4 if heads % 4 == 0 else heads,
        max_position_embeddings=args.length + args.tokens,
        pad_token_id=0,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if GPU else torch.float32).to(DEVICE)
    ids = torch.randint(3, config.vocab_size, (1, args.length), device=DEVICE)
    cuts = [args.length * n // 32 for n in (1, 3, 6, 10, 15, 18, 24)]
    documents = torch.cat([torch.arange(len(x)) for x in ids[0].tensor_split(cuts)])
    prompts = ids[:, : args.length // 8].repeat(8, 1)
    padding = torch.arange(8, device=DEVICE)[:, None] * prompts.shape[1] // 16
    real = torch.arange(prompts.shape[1], device=DEVICE) >= padding

    def train(**inputs: Any) -> None:
        model.train().zero_grad()
        model(ids, labels=ids, use_cache=False, **inputs).loss.backward()

    def generate(batch: int) -> None:
        limits = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
        model.eval().generate(prompts[:batch], attention_mask=real[:batch].long(), do_sample=False, **limits)

    runs = {
        "training, plain": train,
        "training, 8 packed documents": partial(train, position_ids=documents[None].to(DEVICE)),
        "generation, batch 1": partial(generate, 1),
        "generation, padded batch of 8": partial(generate, 8),
    }
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU':32}{'sdpa ms':>12}{'headway ms':>12}{'speedup':>10}")
    results = {}
    for name, run in runs.items():
        ms = results[name] = milliseconds(model, run, args.rounds)
        print(f"{name:32}{ms['sdpa']:12.2f}{ms['headway']:12.2f}{ms['sdpa'] / ms['headway']:9.2f}x")
    return results


if __name__ == "__main__":
    main()
