"""A kernel that one process has compiled is found in Triton's cache by the next."""

import pytest

from tests.compiling import TRITONS, compile_all
from tests.dense.test_compile import launches


def keyed(order):
    """One small kernel to compile, under a name that holds the keys of all, as they come out in this order."""
    every = list(launches("triton", 80, [(64, "main")]))
    keys = sorted(launch.variant.kernel.cache_key for _, launch, _ in every[::order])
    yield str(keys), *every[1][1:]


@pytest.mark.parametrize("triton", TRITONS)
def test_a_key_does_not_depend_on_what_was_compiled_before(triton):
    assert compile_all(keyed, triton, 1).keys() == compile_all(keyed, triton, -1).keys()
