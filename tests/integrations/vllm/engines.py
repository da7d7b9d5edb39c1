"""Run vLLM's engine on headway, and record what reaches it. One engine lives at a time."""

import contextlib
import os
from unittest import mock

import vllm
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.attention import selector
from vllm.v1.attention.backends import registry

import headway
from headway.integrations.vllm import register
from headway.integrations.vllm.builder import HeadwayBuilder

SETTINGS = {
    "attention_backend": "CUSTOM",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,  # so that pieces of prompts share steps with decodes
    "block_size": 16,
    "kv_cache_memory_bytes": 1 << 20,
    "gpu_memory_utilization": 0.05,
}
engine = None
environment = contextlib.ExitStack()


def stop():
    global engine
    if engine is not None:
        engine.llm_engine.engine_core.shutdown()
    engine = None
    vllm.envs.disable_envs_cache()
    selector._cached_get_attn_backend.cache_clear()
    cleanup_dist_env_and_memory()
    environment.close()


def start(folder, variables=(), compilation=(), **settings):
    global engine
    stop()
    environment.enter_context(mock.patch.dict(os.environ, variables))
    compilation = {"mode": 0, "custom_ops": ["none"]} | dict(compilation)
    kernels = {"enable_jit_warmup": False} if hasattr(vllm.config.KernelConfig, "enable_jit_warmup") else {}
    engine = vllm.LLM(folder, **SETTINGS | settings, compilation_config=compilation, kernel_config=kernels)


@contextlib.contextmanager
def watching(changes):
    """Record each step's rows and keys by request, and headway's calls. `changes` overrule the options of those."""
    seen, build = {"steps": [], "calls": []}, HeadwayBuilder.build

    def built(*args, **kwargs):
        step = build(*args, **kwargs)
        seen["steps"].append(list(zip(step.query_start_loc.diff().tolist(), step.seq_lens.tolist(), strict=True)))
        return step

    def watched(owner, name):
        function = getattr(owner, name)

        def call(*args, **options):
            seen["calls"].append({name: x for name, x in options.items() if isinstance(x, bool | tuple | float)})
            return function(*args, **options | changes(options))

        return mock.patch.object(owner, name, call)

    with (
        mock.patch.object(HeadwayBuilder, "build", built),
        watched(headway, "paged_attention"),
        watched(headway.functional, "forward"),
    ):
        yield seen


def overruling(changes):
    """Only options that a layer uses are changed, so that a wrong window stays among the layers that have one."""
    return lambda options: {name: x for name, x in (changes or {}).items() if options.get(name, True) is not None}


def generate(prompts, tokens, changes=None, keep_prefixes=False):
    """For each prompt: the new tokens, the log-probabilities of the best five at each, and the cached tokens used."""
    if not keep_prefixes:
        assert engine.reset_prefix_cache()
    sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, logprobs=5, ignore_eos=True, detokenize=False)
    with watching(overruling(changes)) as seen:
        results = engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    outputs = [result.outputs[0] for result in results]
    return seen | {
        "tokens": [list(output.token_ids) for output in outputs],
        "best": [[{token: x.logprob for token, x in best.items()} for best in output.logprobs] for output in outputs],
        "cached": [result.num_cached_tokens for result in results],
    }


def embed(prompts, changes=None):
    with watching(overruling(changes)) as seen:
        results = engine.embed([{"prompt_token_ids": prompt} for prompt in prompts], use_tqdm=False)
    return seen | {"embeddings": [result.outputs.embedding for result in results]}


def path_after_registering(earlier):
    """The class that CUSTOM names, if it named `earlier` before headway's plugin ran."""
    custom = registry.AttentionBackendEnum.CUSTOM
    with mock.patch.dict(registry._ATTN_OVERRIDES, {custom: earlier} if earlier else {}, clear=True):
        register()
        return custom.get_path()
