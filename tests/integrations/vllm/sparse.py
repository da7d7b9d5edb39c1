"""Run a sparse MLA model in vLLM's engine, and record what reaches headway."""

import contextlib
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import vllm
from vllm.model_executor import model_loader

import headway
from headway.decode.latent import launches, ops, plan
from headway.integrations.vllm import slots
from headway.integrations.vllm.sparse import HeadwaySparseBackend
from headway.runtime.ahead import blocks
from headway.runtime.card import H100
from tests.compiling import compiled_for
from tests.integrations.vllm import engines, indexer
from tests.integrations.vllm.process import GPU

SETTINGS = {"block_size": 64, "kv_cache_memory_bytes": 1 << 22}
ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
# For each kind of indexer: the model's class, if that is not vLLM's choice, and what stands in for vLLM's operator.
INDEXERS = {
    "plain": ("vllm.model_executor.models.deepseek_v2:DeepseekV3ForCausalLM", indexer.installed),
    "fused": ("vllm.models.deepseek_v32.nvidia.model:DeepseekV32ForCausalLM", indexer.choosing_all),
    "vllm": (None, contextlib.nullcontext),
}


def has_fused_class():
    return (Path(vllm.__file__).parent / "models/deepseek_v32/attention.py").exists()


def start(folder, kind="plain", **settings):
    """The module of the model's class. float32 is let through, so that the results can be held to a tight limit."""
    engines.stop()  # now, since that removes the last engine's stand-in
    model, stand_in = INDEXERS[kind]
    dtypes = [torch.float32, *HeadwaySparseBackend.supported_dtypes]
    with (
        mock.patch.object(HeadwaySparseBackend, "supported_dtypes", dtypes),
        # vLLM would remember the class for later engines.
        mock.patch.dict(vllm.ModelRegistry.models),
        mock.patch.dict(model_loader.utils._MODEL_ARCH_BY_HASH),
        stand_in(),
    ):
        for architecture in ARCHITECTURES if model else ():
            vllm.ModelRegistry.register_model(architecture, model)
        engines.start(folder, **SETTINGS | settings)
    engines.environment.enter_context(stand_in())
    return engines.engine.apply_model(lambda model: type(model).__module__)[0]


@contextlib.contextmanager
def on_kernels():
    """With no GPU, headway would take its reference."""
    with contextlib.ExitStack() as stack:
        for name in () if GPU else ("sparse_mla", "append_latents"):
            stack.enter_context(mock.patch.object(headway, name, partial(getattr(headway, name), backend="triton")))
        yield


def generate(prompts, tokens, kernels=False, **options):
    """Here "calls" counts those of `sparse_mla`."""
    with (
        on_kernels() if kernels else contextlib.nullcontext(),
        mock.patch.object(headway, "sparse_mla", wraps=headway.sparse_mla) as watched,
    ):
        return engines.generate(prompts, tokens, **options) | {"calls": watched.call_count}


def count_kernels(folder, prompts, **settings):
    """How many kernels an H100 would need for the prompts, and how many of those were not compiled at the start."""
    foreseen, needed = set(), set()

    def noting(owner, name, launches_of):
        def call(*arguments):
            prepared = prepare(*arguments)
            variants = (compiled_for(x)._replace(kernel=x.kernel.__name__) for x in launches_of(prepared))
            (foreseen if blocks.open else needed).update(variants)
            return prepared

        prepare = getattr(owner, name)
        return mock.patch.object(owner, name, call)

    def attending(call):
        return launches.decode_launches(call.problem, plan.plan_decode(call.problem, H100, "hopper"))

    with (
        noting(ops, "_prepare", attending),
        noting(ops, "_prepare_append", lambda call: [launches.append_launch(call[0])]),
        noting(slots, "slots_launch", lambda launch: [launch]),
    ):
        start(folder, **settings)
        engines.generate(prompts, 2)
    return len(needed), len(needed - foreseen)
