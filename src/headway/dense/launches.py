"""The kernel launches that carry out a plan, in their order, and the scratch that they need."""

from collections.abc import Collection
from typing import Any

import torch

from headway.dense import hopper_launches, tilings
from headway.dense.kernels.dbias import bias_gradient
from headway.dense.kernels.delta import delta_rows
from headway.dense.kernels.dq_sums import dq_from_sums
from headway.dense.kernels.dsinks import sink_gradient
from headway.dense.kernels.levels import Upstream, level_rows
from headway.dense.kernels.merge_parts import merge_parts
from headway.dense.kernels.portable_dkdv import portable_dkdv
from headway.dense.kernels.portable_dq import portable_dq
from headway.dense.kernels.portable_forward import portable_forward
from headway.dense.kernels.sum_parts import sum_parts
from headway.dense.kernels.tiles import Features
from headway.dense.launch_terms import pointer
from headway.dense.operands import DELTA, LSE, SUMS, Operands, taken
from headway.dense.strides import padded_row, padded_strides
from headway.dense.tilings import Tiling
from headway.device.arguments import Pointer
from headway.device.launch import Launch
from headway.device.sizes import cdiv

# The kernels that work row by row take this many values at a time. Scratch is padded to whole such tiles.
_ROW_TILE = 4096
# The kernels that join parts read this many at a time.
_DEPTH = 8


class Launches(Operands):
    @property
    def levelled(self) -> tuple[str, ...]:
        """The buffers that a backward takes as "given_dout" and so on, and `level_rows` copies into scratch."""
        return Upstream._fields if self.features.bias and not self.features.short_bias else ()

    def scratch(self, backward: bool) -> dict[str, int]:
        """How many values a pass needs in each buffer of its own. They have 32 bits, but those of "dout"."""
        problem, plan = self.problem, self.plan
        assert plan.forward is not None
        rows, sizes = problem.entries * problem.heads * problem.q_size, {}
        if backward:
            sizes["delta"] = rows
            if self.levelled:
                sizes |= {"dout": rows * padded_row(problem.v_dim, problem.dtype), "lse": rows, "dlse": rows}
            if plan.backward[0].kernel == "hopper_backward":  # the last tile may overhang
                sizes["sums"] = cdiv((rows + plan.backward[0].rows) * plan.width, _ROW_TILE) * _ROW_TILE
            if any(tiling.contested for tiling in plan.backward):
                sizes["taken"] = 2
        elif turned := hopper_launches.turned_tiles(self):
            sizes["turned"] = turned.items * turned.keys * plan.v_width // 4
        for tiling in plan.backward if backward else (plan.forward,):
            if tiling.splits > 1:
                count, columns = self.parts(tiling)
                sizes |= {name: tiling.splits * count * width for name, width in columns.items()}
        return sizes

    def forward(self) -> tuple[Launch, ...]:
        problem, tiling = self.problem, self.plan.forward
        assert tiling is not None
        lse = LSE if tiling.splits == 1 else Pointer("lse_parts", torch.float32, 4)
        if tiling.short:
            main: tuple[Launch, ...] = (hopper_launches.short_forward(self, tiling, lse),)
        elif tiling.on_hopper:
            main = hopper_launches.forward(self, tiling, lse)
        else:
            main = (self._portable(portable_forward, tiling, *self.views("q", "k", "v", "out"), lse),)
        if tiling.splits == 1:
            return main
        split, rows = self.split(tiling), 2 * _ROW_TILE // _DEPTH // self.plan.v_width
        features = Features(False, False, True, sinks=self.features.sinks, overlap=self.plan.overlap)
        features = features._replace(bias=self.features.bias, short_bias=self.features.short_bias)
        terms = self.work(tiling)[0].terms if features.sinks or features.bias else None
        args = (split, *self.views("out"), LSE, terms, problem.heads, problem.q_size, rows, _DEPTH, self.widths)
        return *main, self._small(merge_parts, cdiv(split.rows, rows), *args, features)

    def backward(self, given: Collection[str] = ()) -> tuple[Launch, ...]:
        """`given` names the buffers that a call may lack: "dlse", "dbias" and "dsinks"."""
        if not self.levelled:
            return self._gradients(given)
        problem, has_dlse = self.problem, "dlse" in given
        rest = Launches(problem, self.plan, self.strides | {"dout": padded_strides(problem, "dout")}, self.bias)
        dout = self.views("dout")[0]._replace(base=Pointer("given_dout", problem.dtype))
        rows = (Pointer(name, torch.float32, 4) for name in ("given_lse", "given_dlse" if has_dlse else None))
        copies = Upstream(rest.views("dout")[0], LSE, Pointer("dlse", torch.float32, 4))
        tiling = tilings.level_rows(problem, max(self.plan.width, self.plan.v_width))
        args = (*self.views("q", "k"), Upstream(dout, *rows), copies, int(has_dlse))
        return self._portable(level_rows, tiling, *args), *rest._gradients(given)

    def _gradients(self, given: Collection[str]) -> tuple[Launch, ...]:
        problem, kernels, scratch, has_dlse = self.problem, self.plan.backward, self.scratch(True), "dlse" in given
        dlse = Pointer("dlse" if has_dlse else None, torch.float32, 4)
        sums, (counters, contested) = SUMS if "sums" in scratch else None, taken("taken" in scratch)
        args = (*self.views("out", "dout"), dlse, DELTA, sums, counters, int(has_dlse), contested, self.features.sinks)
        steps = [self._by_rows(delta_rows, *args)]
        if kernels[0].short:
            steps.append(hopper_launches.short_backward(self, kernels[0]))
        else:
            steps += self._dkdv(kernels[0]), self._dq(kernels[-1])
        steps += [self._sum_parts(tiling) for tiling in kernels if tiling.splits > 1]
        if "dbias" in given:
            steps.append(self._dbias())
        if "dsinks" in given:
            args = (pointer(problem, "sinks"), LSE, DELTA, pointer(problem, "dsinks", "sinks"))
            args += (problem.entries, problem.heads, problem.q_size, _ROW_TILE)
            steps.append(Launch(sink_gradient, problem.device, (problem.heads,), args, num_warps=8))
        return tuple(steps)

    def _dkdv(self, tiling: Tiling) -> Launch:
        if tiling.on_hopper:
            return hopper_launches.dkdv(self, tiling)
        return self._portable(portable_dkdv, tiling, *self._inputs(), *self.views("dk", "dv"))

    def _dq(self, tiling: Tiling) -> Launch:
        if tiling.by_keys:
            return self._by_rows(dq_from_sums, SUMS, *self.views("dq"), self.problem.scale)
        if tiling.on_hopper:
            return hopper_launches.dq(self, tiling)
        return self._portable(portable_dq, tiling, *self._inputs(), *self.views("dq"))

    def _dbias(self) -> Launch:
        problem, tiling = self.problem, self.plan.bias_backward
        assert tiling is not None
        if self.features_of(tiling).bias_tiles:
            return hopper_launches.dbias(self, tiling)
        tiling = tilings.portable_dbias(problem, max(self.plan.width, self.plan.v_width))
        batch, _, scale = self.work(tiling)
        args = (*self._inputs(), pointer(problem, "dbias", "bias"), problem.axes("bias"), batch, scale)
        return self._tiled(bias_gradient, tiling, *args)

    def _sum_parts(self, tiling: Tiling) -> Launch:
        problem, split = self.problem, self.split(tiling)
        rows = 2 * _ROW_TILE // _DEPTH // max(self.plan.width, self.plan.v_width)
        if tiling.by_keys:
            results: tuple[Any, ...] = (*self.views("dk", "dv"), problem.kv_heads, problem.kv_size)
        else:
            results = (*self.views("dq"), None, problem.heads, problem.q_size)
        args = (split, *results, rows, _DEPTH, self.widths, self.plan.overlap)
        return self._small(sum_parts, cdiv(split.rows, rows), *args)

    def _inputs(self) -> tuple[Any, ...]:
        """Of a portable backward kernel."""
        return *self.views("q", "k", "v", "dout"), LSE, DELTA

    def _portable(self, kernel: Any, tiling: Tiling, *tensors: Any) -> Launch:
        return self._tiled(kernel, tiling, *tensors, *self.work(tiling))

    def _tiled(self, kernel: Any, tiling: Tiling, *args: Any) -> Launch:
        sizes = (tiling.rows, tiling.keys, self.widths)
        return self.launch(kernel, tiling, *args, *sizes, num_warps=tiling.warps, num_stages=tiling.stages)

    def _by_rows(self, kernel: Any, *first_args: Any) -> Launch:
        problem, rows = self.problem, _ROW_TILE // self.plan.width
        count = problem.entries * problem.heads * problem.q_size
        args = (*first_args, count, problem.heads, problem.q_size, rows, self.widths, self.plan.overlap)
        return self._small(kernel, cdiv(count, rows), *args)

    def _small(self, kernel: Any, programs: int, *args: Any) -> Launch:
        return Launch(kernel, self.problem.device, (programs,), args, num_warps=4, launch_pdl=self.plan.overlap)
