"""An operator under vmap: one call with the mapped axis folded into one of its own, or else one call for each sample.

The same rule serves `torch.vmap` and the older vmap behind `is_grads_batched`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from headway.runtime.nesting import flatten
from headway.runtime.operator import Operator
from headway.runtime.private_torch import old_vmap_level, old_vmap_unwrap, old_vmap_wrap

_library = torch.library.Library("headway", "FRAGMENT")


class Samples:
    """`count` calls of an operator. Each of the `flat` arguments that is `mapped` has an axis for them in front."""

    def __init__(self, operator: Operator, count: int, arguments: Sequence[Any], mapped: Sequence[bool]) -> None:
        self.operator, self.count, self.arguments, self.mapped = operator, count, arguments, mapped
        self.flat, self._nesting = flatten(arguments)

    def spread(self, values: Sequence[Any]) -> list[Any]:
        """From a value for each argument, to one for each flat argument. A list's items share one, or have a list."""
        pairs = zip(values, self._nesting.lengths, strict=True)
        return [item for x, n in pairs for item in (x if isinstance(x, list) else [x] * (1 if n is None else n))]

    def stacked(self, i: int) -> Any:
        """A flat argument with the samples' axis in front, whether it is mapped or not."""
        x = self.flat[i]
        return x if self.mapped[i] else x.expand(self.count, *x.shape)

    def call(self, flat: Sequence[Any]) -> Any:
        return self.operator.registered(*self._nesting.rebuild(flat))

    def one_by_one(self) -> list[Tensor]:
        if self.count == 0:  # a sample of zeros gives the results' shapes
            zeros = [x.sum(0, dtype=x.dtype) if mapped else x for x, mapped in zip(self.flat, self.mapped, strict=True)]
            return [x[None][:0] for x in self.call(zeros)]
        columns = [x.unbind() if mapped else [x] * self.count for x, mapped in zip(self.flat, self.mapped, strict=True)]
        return [torch.stack(each) for each in zip(*map(self.call, zip(*columns, strict=True)), strict=True)]


# It gives the results, each with the samples' axis in front, or None if one call cannot find them.
Fold = Callable[[Samples], Sequence[Tensor] | None]


def define_vmap(operator: Operator, fold: Fold | None = None) -> None:
    """For an operator with several results."""

    def run(count: int, arguments: Sequence[Any], mapped: Sequence[bool]) -> tuple[Tensor, ...]:
        samples = Samples(operator, count, arguments, mapped)
        return tuple((fold(samples) if fold is not None and count else None) or samples.one_by_one())

    def rule(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
        flat, nesting = flatten(operator.with_defaults(arguments))
        given = flatten(axes)[0]
        given += [None] * (len(flat) - len(given))
        flat = [x if axis is None else x.movedim(axis, 0) for x, axis in zip(flat, given, strict=True)]
        return run(info.batch_size, nesting.rebuild(flat), [axis is not None for axis in given]), 0

    def old_rule(*arguments: Any) -> tuple[Tensor, ...]:
        flat, nesting = flatten(operator.with_defaults(arguments))
        levels = [*map(old_vmap_level, flat)]
        level = max(levels)
        mapped = [each == level for each in levels]
        flat = [old_vmap_unwrap(x, level) if own else x for x, own in zip(flat, mapped, strict=True)]
        results = run(len(flat[levels.index(level)]), nesting.rebuild(flat), mapped)
        return tuple(old_vmap_wrap(x, level) for x in results)

    torch.library.register_vmap(operator.registered, rule, lib=_library)
    _library.impl(operator.registered, old_rule, "Batched")
