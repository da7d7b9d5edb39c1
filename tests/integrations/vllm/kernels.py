"""Which paged kernels an H100 would compile for an engine's calls."""

from unittest import mock

from headway.decode.paged import ops
from headway.runtime.ahead import blocks
from headway.runtime.card import H100
from tests.integrations.vllm import engines
from tests.test_ahead import kernels_of


def count(folder, prompts, **settings):
    """How many kernels serving the prompts needs, and how many of those were not compiled as the engine started."""
    foreseen, needed, describe = set(), set(), ops.describe

    def note(*arguments):
        problem = describe(*arguments)
        if blocks.open:
            foreseen.update(kernels_of(ops.resized(problem, H100)))
        else:
            needed.update(kernels_of(ops.steps_on(problem, H100).launches))
        return problem

    ops._prepare.cache_clear()
    with mock.patch.object(ops, "describe", note):
        engines.start(folder, **settings)
        at_start = set(foreseen)
        engines.generate(prompts, 3)
    return len(needed), len(needed - at_start)
