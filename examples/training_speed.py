"""Time whole training steps of random two-layer models through transformers, on headway and on `sdpa`.

    python examples/training_speed.py [--models llama phi3 ...] [--rounds 9]

On a GPU they have their real widths, in bf16. On a CPU the batches are tiny, and it shows only that the script runs.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

import headway.integrations.transformers

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
Batches = Iterator[dict[str, Any]]


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(3, 99, (batch, length) if GPU else (min(batch, 2), 16), device=DEVICE)


def text(batch: int, length: int, *names: str) -> Batches:
    return itertools.repeat({name: tokens(batch, length) for name in ("input_ids", *names)} | {"use_cache": False})


def documents(length: int) -> Batches:
    ids = tokens(1, length)
    positions = torch.cat([torch.arange(len(x), device=DEVICE) for x in ids[0].tensor_split(8)])
    return itertools.repeat({"input_ids": ids, "position_ids": positions[None], "use_cache": False})


def padded(batch: int) -> Batches:
    """Each has a length that is new to the process."""
    for length in itertools.count(440, 3):
        ids = tokens(batch, length)
        lengths = torch.linspace(0.5, 1, len(ids), device=DEVICE)[:, None] * ids.shape[1]
        yield {"input_ids": ids, "attention_mask": (torch.arange(ids.shape[1], device=DEVICE) < lengths).long()}


def images(batch: int, side: int) -> Batches:
    return itertools.repeat(
        {"pixel_values": torch.randn(batch if GPU else 1, 3, side, side, device=DEVICE, dtype=DTYPE)}
    )


def sizes(width: int, inner: int, heads: int, **others: Any) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_hidden_layers": 2,
    } | others


TEXT = {"vocab_size": 99, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = sizes(2048, 8192, 32, num_key_value_heads=8, **TEXT)
GEMMA = {"sliding_window": 1024, "layer_types": ["sliding_attention", "full_attention"]}
# Each is a model's type, its configuration, and what makes its batches.
MODELS: dict[str, tuple[str, dict[str, Any], Callable[[], Batches]]] = {
    "llama": ("llama", LLAMA, lambda: text(8, 2048)),
    "llama_packed": ("llama", LLAMA, lambda: documents(16384)),
    "phi3": ("phi3", sizes(3072, 8192, 32, **TEXT), lambda: text(4, 4096)),
    "deepseek_v3": ("deepseek_v3", sizes(7168, 18432, 128, **TEXT), lambda: text(1, 4096)),
    "gemma3": ("gemma3_text", sizes(3840, 15360, 16, num_key_value_heads=8, **GEMMA, **TEXT), lambda: text(1, 8192)),
    "siglip": ("siglip_vision_model", sizes(1152, 4304, 16, image_size=378, patch_size=14), lambda: images(64, 378)),
    "vit_h": ("vit", sizes(1280, 5120, 16, patch_size=14), lambda: images(128, 224)),
    "t5": (
        "t5",
        {"d_model": 768, "d_ff": 3072, "num_heads": 12, "num_layers": 2},
        lambda: text(32, 512, "decoder_input_ids"),
    ),
    "bert_padded": ("bert", sizes(768, 3072, 12, max_position_embeddings=4096), lambda: padded(64)),
}


def milliseconds(name: str, rounds: int) -> dict[str, float]:
    """Median wall times. The two take turns on the same batches, and their first two rounds are dropped."""
    kind, settings, batches = MODELS[name]
    wait, times = torch.cuda.synchronize if GPU else torch.cpu.synchronize, {"sdpa": [], "headway": []}
    with torch.device(DEVICE):
        models = {
            x: AutoModel.from_config(AutoConfig.for_model(kind, **settings), attn_implementation=x, dtype=DTYPE)
            for x in times
        }
    for batch in itertools.islice(batches(), rounds + 2):
        for attention, model in models.items():
            model.train().zero_grad()
            wait()
            start = time.perf_counter()
            model(**batch).last_hidden_state.square().mean().backward()
            wait()
            times[attention].append((time.perf_counter() - start) * 1e3)
    return {attention: statistics.median(found[2:]) for attention, found in times.items()}


def main(arguments: Sequence[str] | None = None) -> dict[str, dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS) if GPU else ["bert_padded"])
    parser.add_argument("--rounds", type=int, default=9 if GPU else 1)
    args = parser.parse_args(arguments)
    if args.rounds < 1:
        parser.error("--rounds must be positive")

    headway.integrations.transformers.register()
    print(f"{torch.cuda.get_device_name() if GPU else 'CPU':24}{'sdpa ms':>12}{'headway ms':>12}{'speedup':>10}")
    results = {}
    for name in args.models:
        ms = results[name] = milliseconds(name, args.rounds)
        print(f"{name:24}{ms['sdpa']:12.2f}{ms['headway']:12.2f}{ms['sdpa'] / ms['headway']:9.2f}x")
    return results


if __name__ == "__main__":
    main()
