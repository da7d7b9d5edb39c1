"""Time vLLM on each attention back end, with Llama-3-8B's layers and random weights, in bf16.

    python examples/vllm_speed.py [--backends FLASH_ATTN TRITON_ATTN CUSTOM] [--layers 32] [--length 8192] ...

CUSTOM is headway, which must be installed. Prompts have up to --length tokens, and the engine takes them in pieces,
beside other requests' decodes. Nothing is timed until every back end's tokens agree with the first one's.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from transformers import LlamaConfig

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"vocab_size": 128256, "architectures": ["LlamaForCausalLM"]}
ENGINE = {"dtype": "bfloat16", "load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
SIZES = {"layers": 32, "length": 8192, "requests": 64, "tokens": 256, "budget": 2048, "rounds": 3}
# The engine stays in this process, which reaches no other machine.
ENVIRONMENT = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
ENVIRONMENT |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
NOISE = 0.4  # how far rounding to bf16 may move a log-probability

Choices = list[list[dict[int, float]]]  # for each request and new token, the best log-probabilities, best first


def randomise(model: torch.nn.Module) -> None:
    """vLLM's dummy weights are so small that attention would change no token, and any back end would agree."""
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(0, weight.shape[1] ** -0.5) if weight.ndim == 2 else weight.data.fill_(1)


def run(backend: str, args: argparse.Namespace, timed: bool) -> Any:
    """Tokens a second, counting the prompts'. If not `timed`, the `Choices` of each request's first few tokens."""
    os.environ.update(ENVIRONMENT)
    from vllm import LLM, SamplingParams

    room = args.length + args.tokens
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(**LLAMA, num_hidden_layers=args.layers, max_position_embeddings=room).save_pretrained(folder)
        limits = {"max_num_batched_tokens": args.budget, "max_num_seqs": min(args.requests, args.budget)}
        engine = LLM(folder, attention_backend=backend, **ENGINE | limits)
    engine.apply_model(randomise)
    generator = torch.Generator().manual_seed(0)
    lengths = [max(1, args.length >> (n % 8)) for n in range(args.requests)]
    prompts = [torch.randint(LLAMA["vocab_size"], (n,), generator=generator).tolist() for n in lengths]

    def generate(**options: int) -> list[Any]:
        sampling = SamplingParams(temperature=0, ignore_eos=True, detokenize=False, **options)
        return engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)

    if not timed:
        results = generate(max_tokens=min(args.tokens, 8), logprobs=20)
        return [[{token: x.logprob for token, x in best.items()} for best in y.outputs[0].logprobs] for y in results]
    seconds = []
    for _ in range(args.rounds + 1):  # the first round is dropped
        start = time.perf_counter()
        generate(max_tokens=args.tokens)
        seconds.append(time.perf_counter() - start)
    return (sum(lengths) + args.requests * args.tokens) / statistics.median(seconds[1:])


def disagreement(first: Choices, second: Choices) -> str | None:
    """Two back ends may choose differently between tokens that nearly tie. That request is then compared no further."""
    for request, pair in enumerate(zip(first, second, strict=True)):
        for place, (a, b) in enumerate(zip(*pair, strict=True)):
            chosen = {next(iter(a)), next(iter(b))}
            if not all(token in a and token in b and abs(a[token] - b[token]) <= NOISE for token in chosen):
                return f"token {place} of request {request}"
            if len(chosen) > 1:
                break
    return None


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    """So that each engine has the whole GPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main(arguments: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--backends", nargs="+", default=["FLASH_ATTN", "TRITON_ATTN", "CUSTOM"])
    for name, size in SIZES.items():
        parser.add_argument(f"--{name}", type=int, default=size, help=f"default: {size}")
    args = parser.parse_args(arguments)
    if len(set(args.backends)) < 2 or min(getattr(args, name) for name in SIZES) < 1:
        parser.error("--backends must name two or more, and every size must be positive")

    first, *others = args.backends
    expected = in_new_process(run, first, args, False)
    for backend in others:
        if where := disagreement(expected, in_new_process(run, backend, args, False)):
            raise SystemExit(f"{backend} and {first} disagree at {where}")
    rates = {backend: in_new_process(run, backend, args, True) for backend in args.backends}
    for backend, rate in rates.items():
        print(f"{backend:16}{rate:12.0f} tokens/s{rate / rates[first]:8.2f}x")
    return rates


if __name__ == "__main__":
    main()
