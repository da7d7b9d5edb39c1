"""Run an MLA model in vLLM's engine, and record what reaches headway."""

import collections
from unittest import mock

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

import headway
from headway.decode.latent import launches, ops, plan
from headway.integrations.vllm.latent import HeadwayMlaBackend
from headway.integrations.vllm.latent_prefill import HeadwayMlaPrefill
from headway.runtime.ahead import blocks
from headway.runtime.card import H100
from tests.compiling import compiled_for
from tests.integrations.vllm import engines

PIECE = 64  # of context. So few that a prompt's context comes in several.


def start(folder, **settings):
    """float32 is let through, so that the results can be held to a tight limit."""
    with (
        mock.patch.object(HeadwayMlaBackend, "supported_dtypes", [torch.float32, torch.float16]),
        mock.patch.object(HeadwayMlaPrefill, "supported_dtypes", [torch.float32, torch.float16]),
        mock.patch.object(MLACommonMetadataBuilder, "determine_chunked_prefill_workspace_size", lambda *_: PIECE),
    ):
        engines.start(folder, attention_config={"mla_prefill_backend": "CUSTOM"}, **settings)


def set_cache_scale(scale):
    for layer in engines.engine.llm_engine.vllm_config.compilation_config.static_forward_context.values():
        layer._k_scale.fill_(scale)
        layer._k_scale_float = scale


def count_kernels(folder, prompts, **settings):
    """How many decoding kernels an H100 would need for the prompts, and how many were not compiled at the start."""
    foreseen, needed, prepare = set(), set(), ops._prepare

    def note(backend, describer, *arguments):
        problem = describer(*arguments)
        steps = launches.decode_launches(problem, plan.plan_decode(problem, H100, "hopper"))
        (foreseen if blocks.open else needed).update(compiled_for(x)._replace(kernel=x.kernel.__name__) for x in steps)
        return prepare(backend, describer, *arguments)

    with mock.patch.object(ops, "_prepare", note):
        start(folder, **settings)
        engines.generate(prompts, 3)
    return len(needed), len(needed - foreseen)


def generate(prompts, tokens, decoding=None, **options):
    """`decoding` overrules the options of `mla_decode`. "decodes" counts its calls by their queries to a request."""
    decode, append, decodes = headway.mla_decode, headway.append_latents, collections.Counter()
    backend = (decoding or {}).get("backend")

    def watched(q, *args, **given):
        decodes[q[0].shape[1]] += 1
        return decode(q, *args, **given | (decoding or {}))

    with (
        mock.patch.object(headway, "mla_decode", watched),
        mock.patch.object(headway, "append_latents", lambda *args, **given: append(*args, **given, backend=backend)),
    ):
        return engines.generate(prompts, tokens, **options) | {"decodes": decodes}
