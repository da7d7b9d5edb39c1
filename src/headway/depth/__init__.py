"""Attention over depth (Attention Residuals, arXiv 2603.15031), whole and in its two phases."""

from headway.depth.api import Norm, attend_block, depth_attention, merge_running_sum, normalize

__all__ = ["Norm", "attend_block", "depth_attention", "merge_running_sum", "normalize"]
