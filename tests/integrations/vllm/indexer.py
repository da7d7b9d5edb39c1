"""An indexer in plain PyTorch, since vLLM's needs DeepGEMM and a GPU.

vLLM's own projections feed it. It rounds nothing to fp8, so in float32 it chooses the keys that transformers does.
"""

import contextlib
import importlib
from unittest import mock

import torch
from triton.runtime import interpreter
from vllm.forward_context import get_forward_context
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backends.mla.indexer import DeepseekV32IndexerBackend

from headway.integrations.vllm.builder import HeadwayBuilder


class Backend(DeepseekV32IndexerBackend):
    @staticmethod
    def get_builder_cls():
        return HeadwayBuilder


class Cache(deepseek_v2.DeepseekV32IndexerCache):
    def __init__(self, head_dim, dtype, **options):
        super().__init__(128, torch.float32, **options)

    def get_attn_backend(self):
        return Backend


def requests_of(name):
    """Each request's rows, their positions, and its pages. There are none while memory is measured."""
    if step := (get_forward_context().attn_metadata or {}).get(name):
        bounds = step.query_start_loc.tolist()
        for start, end, length, pages in zip(
            bounds, bounds[1:], step.seq_lens.tolist(), step.block_table, strict=False
        ):
            if start < end:
                yield slice(start, end), torch.arange(length - (end - start), length, device=pages.device), pages


class Selection(torch.nn.Module):
    def __init__(self, k_cache, block, scale_format, top_k, width, longest, room, topk_indices_buffer):
        super().__init__()
        self.k_cache, self.top_k, self.topk_indices_buffer = k_cache, top_k, topk_indices_buffer

    def forward(self, hidden, q, k, weights):
        cache = self.k_cache.kv_cache
        for rows, positions, pages in requests_of(self.k_cache.prefix):
            every, size = torch.arange(int(positions[-1]) + 1, device=k.device), cache.shape[1]
            cache[pages[positions // size], positions % size] = k[rows].float()
            keys = cache[pages[every // size], every % size]
            scores = ((q[rows].float() @ keys.T).relu() * weights[rows, :, None]).sum(1)
            best = scores.masked_fill(every > positions[:, None], -torch.inf).topk(min(self.top_k, len(every))).indices
            self.topk_indices_buffer[rows] = -1
            self.topk_indices_buffer[rows, : best.shape[1]] = best.masked_fill(best > positions[:, None], -1)


def installed():
    """Needed as a model is made, and as it runs."""

    def unrounded(q, *_, **__):
        return q, torch.ones(len(q), device=q.device)

    return mock.patch.multiple(
        deepseek_v2, SparseAttnIndexer=Selection, DeepseekV32IndexerCache=Cache, per_token_group_quant_fp8=unrounded
    )


@contextlib.contextmanager
def choosing_all():
    """For 0.36's class for NVIDIA cards, whose own kernel fills both caches. Each token chooses all the keys so far."""

    def choose(hidden, prefix, *others, **_):
        buffer = others[11]
        for rows, positions, _ in requests_of(prefix):
            every = torch.arange(buffer.shape[1])
            buffer[rows] = every.where(every <= positions[:, None], -1).int()

    def rounded(values, source, target, mode):
        """Triton's interpreter halves a value that rounds up to a power of two in fp8."""
        if not (source.is_fp32() and target.is_fp8e4nv()):
            return convert(values, source, target, mode)
        return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    attention, convert = importlib.import_module("vllm.models.deepseek_v32.attention"), interpreter._convert_float
    with (
        mock.patch.object(interpreter, "_convert_float", rounded),
        mock.patch.object(attention, "sparse_attn_indexer", choose),
        mock.patch.object(DeepseekV32IndexerBackend, "get_builder_cls", Backend.get_builder_cls),
    ):
        yield
