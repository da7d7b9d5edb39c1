"""What each program of a kernel does, found by running the kernels' own tile logic on the CPU."""

from headway.tracing.api import trace, trace_decode, trace_depth
from headway.tracing.base import Trace
from headway.tracing.model import Program, Tile, TooLarge, Totals

__all__ = ["Program", "Tile", "TooLarge", "Totals", "Trace", "trace", "trace_decode", "trace_depth"]
