"""The launches of the kernels for `mma.sync`, and how their warps divide each product."""

from typing import Any

from headway.dense.launch.operands import DELTA, LSE, SUMS, Operands
from headway.dense.tilings import PLAIN, Tiling
from headway.runtime.launch import Launch
from headway.runtime.sizes import chunks_of


def _results(call: Operands, tiling: Tiling, *names: str) -> list[Any]:
    if tiling.splits == 1:
        return call.views(*names)
    split = call.split(tiling)
    return [split.first, split.second][: len(names)]


def _launch(call: Operands, kernel: Any, tiling: Tiling, *args: Any) -> Launch:
    registers = min(255, 2048 // tiling.warps // tiling.residents // 8 * 8)
    return call.launch(kernel, tiling, *args, call.widths, num_warps=tiling.warps, maxnreg=registers)


def forward(call: Operands, tiling: Tiling) -> Launch:
    from headway.dense.ampere.forward import Forward, ampere_forward

    hold_q = call.problem.given <= PLAIN and tiling.rows // tiling.warps * (tiling.width + 2 * tiling.v_width) <= 6144
    how = Forward(tiling.rows, tiling.keys, tiling.stages, tiling.width, tiling.v_width, hold_q, tiling.anchored)
    args = (*call.views("q", "k", "v"), *_results(call, tiling, "out"), call.lse_of(tiling.splits), *call.work(tiling))
    return _launch(call, ampere_forward, tiling, *args, how)


def _warps_down(tiling: Tiling) -> tuple[int, int, int]:
    """A tile of scores, of dK and dV, and of dQ. A squarer share of a product reads less shared memory.

    For narrow heads it is better that P stays in registers. A warp across a chunk needs eight columns of it.
    """
    rows, keys, warps = tiling.rows, tiling.keys, tiling.warps
    narrowest = min(*chunks_of(tiling.width), *chunks_of(tiling.v_width))
    of_dq = min(rows // 16, max(1, 16 * warps // narrowest))
    if warps == 8:
        return keys // 16, keys // 32 if narrowest >= 32 else 4, max(of_dq, keys // 64)
    if keys == 32:
        return 2, 1 if narrowest >= 32 else 2, of_dq
    return (2, 2, 2) if narrowest >= 128 else (4, 4, of_dq)


def backward(call: Operands, tiling: Tiling) -> Launch:
    from headway.dense.ampere.backward import Backward, ampere_backward

    how = Backward(tiling.rows, tiling.keys, tiling.width, tiling.v_width, *_warps_down(tiling))
    args = (*call.views("q", "k", "v", "dout"), *_results(call, tiling, "dk", "dv"), LSE, DELTA, SUMS)
    return _launch(call, ampere_backward, tiling, *args, *call.work(tiling), how)
