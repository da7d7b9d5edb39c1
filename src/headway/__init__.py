"""Attention kernels for NVIDIA GPUs, in Triton and Gluon."""

from headway import functional, nn
from headway.api import attention, attention_varlen, paged_attention
from headway.call.masks import Mask
from headway.decode.latent.api import append_latents, dequantize_latents, mla_decode, quantize_latents, sparse_mla
from headway.decode.paged.append import append_kv
from headway.dense.api import explain
from headway.dense.merge import merge_attention
from headway.dense.tilings import Plan
from headway.depth import depth_attention
from headway.runtime.ahead import precompile
from headway.tracing import trace

__all__ = [
    "Mask",
    "Plan",
    "append_kv",
    "append_latents",
    "attention",
    "attention_varlen",
    "depth_attention",
    "dequantize_latents",
    "explain",
    "functional",
    "merge_attention",
    "mla_decode",
    "nn",
    "paged_attention",
    "precompile",
    "quantize_latents",
    "sparse_mla",
    "trace",
]
__version__ = "0.1.0"
