"""Modules."""

from headway.nn.residuals import AttentionResiduals
from headway.nn.stream import Stream

__all__ = ["AttentionResiduals", "Stream"]
