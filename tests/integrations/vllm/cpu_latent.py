"""What vLLM's MLA layers need of a GPU and of the compiled files, in PyTorch."""

import functools
from unittest import mock

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.attention import mla_attention
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

select = mla_attention.get_mla_prefill_backend


def select_as_on_an_h100(config):
    card = {"is_cpu": lambda: False, "get_device_capability": lambda: DeviceCapability(9, 0)}
    with mock.patch.multiple(current_platform, **card):
        return select(config)


def merge(output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse=None, **_):
    lse = torch.logaddexp(prefix_lse, suffix_lse)
    shares = [(x - lse).exp().nan_to_num().T[..., None] for x in (prefix_lse, suffix_lse)]
    output.copy_(shares[0] * prefix_output + shares[1] * suffix_output)
    if output_lse is not None:
        output_lse.copy_(lse)


def gather(src_cache, dst, block_table, cu_seq_lens, token_to_seq, num_tokens, kv_cache_dtype, scale, seq_starts):
    requests, page_size = token_to_seq[:num_tokens].long(), src_cache.shape[1]
    at = torch.arange(num_tokens) - cu_seq_lens[requests] + seq_starts[requests]
    found = src_cache.float()[block_table[requests, at // page_size], at % page_size]
    dst[:num_tokens] = found * scale if kv_cache_dtype.startswith("fp8") else found


class Unpinned:
    """torch, for a module that asks for pinned memory."""

    def __getattr__(self, name):
        def unpinned(*args, pin_memory=False, **options):
            return getattr(torch, name)(*args, **options)

        return unpinned if name in ("empty", "zeros") else getattr(torch, name)


def with_a_gpus_gather(compute):
    """0.36 has another gather for the CPU, which takes no fp8."""

    @functools.wraps(compute)
    def call(*args):
        with mock.patch.object(current_platform, "is_cpu", lambda: False):
            return compute(*args)

    return call


def install():
    mla_attention.get_mla_prefill_backend, mla_attention.merge_attn_states = select_as_on_an_h100, merge
    mla_attention.mask_empty_context = lambda *_: None  # headway must give such a row 0 and -inf by itself
    mla_attention.torch, _custom_ops.gather_and_maybe_dequant_cache = Unpinned(), gather
    layer = mla_attention.MLACommonBaseImpl
    layer._compute_prefill_context = with_a_gpus_gather(layer._compute_prefill_context)
