"""Make and run vLLM's own sparse MLA layer, with headway's kernels."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention
from vllm.utils.torch_utils import set_default_torch_dtype

from headway.integrations.vllm import slots
from tests.integrations.vllm import layers, sparse
from tests.integrations.vllm.process import GPU
from tests.integrations.vllm.runner import NAME, REQUESTS, Runner

PAGE, PAGES, TOKENS = 64, 2, 8
LATENT = 512


def make_layer(config, lists, heads=4, rope=64, scale=1.0, **options):
    """Its projections into the latent space and out of it change nothing, so the result is that of attention alone."""
    sizes = {"qk_nope_head_dim": LATENT, "qk_rope_head_dim": rope, "v_head_dim": LATENT, "kv_lora_rank": LATENT}
    options |= {"use_sparse": True, "topk_indices_buffer": lists, "cache_config": config.cache_config, "prefix": NAME}
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        mock.patch.object(mla_attention, "get_mla_prefill_backend", lambda _: lambda **_: None),
    ):
        layer = mla_attention.MLAAttention(
            heads, scale, q_lora_rank=None, kv_b_proj=torch.nn.Identity(), **sizes, **options
        ).to(lists.device)
        layer.W_UK_T = layer.W_UV = torch.eye(LATENT, device=lists.device).expand(heads, -1, -1)
    layer.impl.dcp_world_size = 1  # or 0.26 would ask a process group
    return layer


class SparseRunner(Runner):
    def __init__(self, config, device, top_k, **options):
        ints = partial(torch.zeros, dtype=torch.int32, device=device)
        # As with a drafter, the indexer gets another buffer once the layer is made.
        indexer = SimpleNamespace(topk_indices_buffer=ints(1, top_k))
        self.layer = layer = make_layer(config, indexer.topk_indices_buffer, indexer=indexer, **options)
        self.lists = indexer.topk_indices_buffer = ints(TOKENS + 3, top_k)
        # The second of two layers' caches, which share their pages. It starts as NaN.
        dtype = torch.uint8 if "fp8" in layer.kv_cache_dtype else config.model_config.dtype
        pages, *page = layer.attn_backend.get_kv_cache_shape(
            REQUESTS * PAGES, PAGE, 1, layer.head_size, layer.kv_cache_dtype
        )
        nan = 0xFF if dtype == torch.uint8 else torch.nan
        layer.kv_cache = torch.full((pages, 2, *page), nan, dtype=dtype, device=device)[:, 1]
        self.q = ints(TOKENS, layer.num_heads, layer.head_size, dtype=config.model_config.dtype)
        self.new = torch.zeros_like(self.q[:, 0])
        spec = SimpleNamespace(block_size=PAGE, dtype=dtype)
        builder = layer.attn_backend.get_builder_cls()(spec, [NAME], config, torch.device(device))
        super().__init__(config, builder, device, PAGE, PAGES, TOKENS)

    def call_layer(self):
        latent, rope = self.new[:, :LATENT], self.new[:, None, LATENT:]
        return self.layer(self.q, latent, rope, output_shape=(TOKENS, self.layer.num_heads * LATENT))

    def prefill(self, latents, lengths):
        """Only write each request's first tokens."""
        requests, positions, places = self.slots_of(map(range, lengths))
        layer, device = self.layer, self.new.device
        latent, rope = latents[requests, positions, None].to(device).tensor_split([LATENT], -1)
        cache = layer.kv_cache, places.to(device), layer.kv_cache_dtype, layer._k_scale
        layer.impl.do_kv_cache_update(latent[:, 0], rope, *cache)

    def run(self, q, latents, lists, spans):
        """The rows of the padding keep their old lists."""
        requests, positions = self.schedule(spans)
        self.lists[: len(positions)] = lists[requests, positions]
        for buffer, values in ((self.q, q), (self.new, latents)):
            buffer.fill_(torch.nan)[: len(positions)] = values[requests, positions]
        return self.replay(len(positions)).unflatten(1, (-1, LATENT))


@torch.inference_mode()
def attend(folder, q, latents, lists, steps, cache, cache_scale, scale):
    """The outputs of all steps in a row, for tensors `[B, L, ...]`. Each of `steps` has a span for each request."""
    config = layers.configure(folder, dtype=q.dtype, kv_cache_dtype=cache, block_size=PAGE)
    sizes = {"heads": q.shape[2], "rope": q.shape[3] - LATENT}
    runner = SparseRunner(config, "cuda" if GPU else "cpu", lists.shape[2], scale=scale, **sizes)
    runner.layer._k_scale.fill_(cache_scale)
    runner.prefill(latents, [span.start for span in steps[0]])
    with sparse.on_kernels():
        if GPU:
            runner.capture()
        return torch.cat([runner.run(q, latents, lists, spans) for spans in steps])


@torch.inference_mode()
def attend_without_values(folder):
    """Tensors on the meta device have no values, so any read by the host is an error. Nor can a kernel take them."""
    config = layers.configure(folder, dtype="float16", block_size=PAGE)
    with mock.patch.object(slots.Launch, "__call__") as launch:
        runner = SparseRunner(config, "meta", 40)
        runner.layer.use_direct_call = True  # or vLLM's operator would answer, and never call the back end
        launch.reset_mock()
        shape = tuple(runner.forward().shape)
    return shape, launch.call_count, runner.builder.get_cudagraph_support(config, None).name


def construct(folder, settings=(), changes=(), **options):
    """Only make a layer, as an engine does when it starts."""
    config = layers.configure(folder, changes, **{"dtype": "float16", "block_size": PAGE} | dict(settings))
    return type(make_layer(config, torch.zeros(1, 8, dtype=torch.int32), **options).impl).__name__
