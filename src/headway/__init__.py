"""Attention kernels for NVIDIA GPUs, in Triton and Gluon."""

from headway import functional, nn
from headway.dense.api import attention, attention_varlen, explain
from headway.dense.merge import merge_attention
from headway.depth import depth_attention

__all__ = [
    "attention",
    "attention_varlen",
    "depth_attention",
    "explain",
    "functional",
    "merge_attention",
    "nn",
]
__version__ = "0.1.0"
