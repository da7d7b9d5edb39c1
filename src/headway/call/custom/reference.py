"""A user's score function in the references."""

from collections.abc import Mapping

import torch
from torch import Tensor

from headway.call.custom.program import evaluate, locate, parse
from headway.call.problem import Custom
from headway.call.scores import Place


class Modified:
    """The `scores` that the function makes of `s`, which is `[B, H, rows, keys]`, and which are still `seen`."""

    def __init__(self, custom: Custom, buffers: Mapping[str, Tensor], s: Tensor, seen: Tensor, place: Place) -> None:
        captured = [buffers[f"captured{i}"] for i in range(len(custom.captured))]
        self.program, self.values = parse(custom.text)[0], evaluate(custom.text, captured, (s, *place))
        self.scores = self.values[self.program.out].expand_as(s)
        self.seen = seen & (self.scores != -torch.inf)

    def backward(self, ds: Tensor, buffers: Mapping[str, Tensor]) -> Tensor:
        """From the gradient of the new scores to that of `s`. Those of the captured tensors are added to their sums."""
        program, values = self.program, self.values
        for read, slope in program.slopes:
            if (sums := buffers.get(f"captured_sums{program.steps[read].slot}")) is not None and sums.numel():
                at, inside = locate(sums, [values[i] for i in program.steps[read].operands])
                terms = (ds * values[slope]).where(self.seen & inside, 0).sum_to_size(inside.shape).to(sums.dtype)
                sums[None].index_put_((torch.zeros_like(inside, dtype=torch.int64), *at), terms, accumulate=True)
        return ds if program.gain is None else ds * values[program.gain]
