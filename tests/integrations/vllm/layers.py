"""Make and run vLLM's own dense attention layers, with headway's kernels."""

import contextlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
from vllm import EngineArgs, envs
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.selector import get_attn_backend

import headway
from headway.runtime import private_triton
from tests.integrations.vllm import engines
from tests.integrations.vllm.process import GPU
from tests.integrations.vllm.runner import NAME, REQUESTS, Runner

PAGE, PAGES, TOKENS = 16, 5, 56


def configure(folder, changes=(), **settings):
    """`changes` set fields by their paths, past the checks that vLLM makes of a whole engine."""
    engines.stop()
    config = EngineArgs(folder, **engines.SETTINGS | settings).create_engine_config()
    for path, value in dict(changes).items():
        *owners, name = path.split(".")
        owner = config
        for each in owners:
            owner = getattr(owner, each)
        setattr(owner, name, value)
    return config


def make_layer(config, heads=4, kv_heads=2, dim=32, encoder=False, **options):
    kind = EncoderOnlyAttention if encoder else Attention
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        options |= {"num_kv_heads": kv_heads, "cache_config": config.cache_config, "prefix": NAME}
        return kind(heads, dim, options.pop("scale", dim**-0.5), **options)


def make_builder(config, layer, device):
    spec = SimpleNamespace(block_size=PAGE)
    return layer.attn_backend.get_builder_cls()(spec, [NAME], config, torch.device(device))


def make_cache(layer, order, device):
    """The second of two layers' caches, of NaN. `order` is that in memory of `[layers, pages, Hkv, page_size, 2 D]`."""
    shape = (2, REQUESTS * PAGES, layer.num_kv_heads, PAGE, 2 * layer.head_size)
    dtype = layer.kv_cache_torch_dtype
    whole = torch.empty_permuted(shape, order, dtype=dtype, device=device)
    return whole.fill_(0xFF if dtype == torch.uint8 else torch.nan)[1]


class DenseRunner(Runner):
    def __init__(self, config, layer, device, order=(0, 1, 2, 3, 4), causal=True, q_dtype=None):
        self.layer, self.q_dtype = layer.to(device), q_dtype
        layer.kv_cache = make_cache(layer, order, device)
        self.widths = [n * layer.head_size for n in (layer.num_heads, layer.num_kv_heads, layer.num_kv_heads)]
        self.qkv = torch.zeros(TOKENS, sum(self.widths), dtype=layer.dtype, device=device)
        super().__init__(config, make_builder(config, layer, device), device, PAGE, PAGES, TOKENS, causal)

    def call_layer(self):
        q, k, v = self.qkv.split(self.widths, 1)
        typed = {}
        if self.q_dtype:
            q, typed = (q / self.layer._q_scale).to(self.q_dtype), {"output_dtype": q.dtype}
        return self.layer(q, k, v, **typed)

    def run(self, qkv, spans):
        """`qkv` is `[B, L, width]`."""
        requests, positions = self.schedule(spans)
        self.qkv.fill_(torch.nan)[: len(positions)] = qkv[requests, positions]
        return requests, positions, self.replay(len(positions))


@contextlib.contextmanager
def on_kernels():
    """With no GPU, headway would take its reference."""
    with contextlib.ExitStack() as stack:
        if not GPU:
            stack.enter_context(private_triton.ordered_products())
            for owner, name in ((headway, "paged_attention"), (headway, "append_kv"), (headway.functional, "forward")):
                stack.enter_context(mock.patch.object(owner, name, partial(getattr(owner, name), backend="triton")))
        yield


@torch.inference_mode()
def attend(folder, q, k, v, steps, *, cache="auto", scales=(), invariant=False, runner=(), **options):
    """The output for tensors `[B, L, H, D]`. Each of `steps` lists how many more tokens each request brings."""
    device = "cuda" if GPU else "cpu"
    config = configure(folder, dtype=q.dtype, kv_cache_dtype=cache)
    if "sinks" in options:
        options["sinks"] = torch.nn.Parameter(options["sinks"].to(device), requires_grad=False)
    with mock.patch.object(envs, "VLLM_BATCH_INVARIANT", invariant, create=True):
        layer = make_layer(config, q.shape[2], k.shape[2], q.shape[3], **options)
    for name, scale in dict(scales).items():
        setattr(layer, f"_{name}_scale", scale)
    driver = DenseRunner(config, layer, device, **dict(runner))
    qkv, out, done = torch.cat([q, k, v], 2).flatten(2), torch.zeros_like(q), [0] * len(q)
    with on_kernels():
        if GPU:
            driver.capture()
        for counts in steps:
            spans = [range(start, start + n) for start, n in zip(done, counts, strict=True)]
            requests, positions, rows = driver.run(qkv, spans)
            out[requests, positions], done = rows.view(-1, *q.shape[2:]), [span.stop for span in spans]
    return out


@torch.inference_mode()
def attend_without_values(folder, invariant, **options):
    """Tensors on the meta device have no values, so any read by the host is an error."""
    config = configure(folder)
    with mock.patch.object(envs, "VLLM_BATCH_INVARIANT", invariant, create=True):
        runner = DenseRunner(config, make_layer(config, **options), "meta")
    runner.layer.use_direct_call = True  # or vLLM's operator would answer for meta tensors, and never call the back end
    with engines.watching(lambda options: {}) as seen:
        shape = tuple(runner.forward().shape)
    support = runner.layer.attn_backend.get_builder_cls().get_cudagraph_support(config, None)
    return shape, len(seen["calls"]), support.name


def construct(folder, settings=(), changes=(), runner=(), **options):
    """Only make a layer and its metadata, as an engine does when it starts."""
    config = configure(folder, changes, **dict(settings))
    DenseRunner(config, make_layer(config, **options), "cpu", **dict(runner))


def select(folder, **needs):
    """The name of the back end that vLLM gives a layer with those needs."""
    with set_current_vllm_config(configure(folder)):
        return get_attn_backend(32, torch.float32, "auto", **needs).__name__
