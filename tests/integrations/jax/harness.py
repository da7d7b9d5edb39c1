import functools

import numpy as np
import pytest
import torch

jax = pytest.importorskip("jax")


@pytest.fixture
def reference(monkeypatch):
    """With no GPU, the reference back end. Triton's interpreter would take most of a second for each call."""
    from headway.dense import untaped

    for name in () if torch.cuda.is_available() else ("forward", "backward", "tangents"):
        monkeypatch.setattr(untaped, name, functools.partial(getattr(untaped, name), backend="reference"))


def normal(*shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_close(ours, theirs, tolerance=2e-5):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(np.float64(x), np.float64(y), rtol=tolerance, atol=tolerance, equal_nan=False)


def with_gradients(function):
    """A function that also gives the gradients of all its arguments, for an uneven cotangent."""

    def both(*args):
        out, pull_back = jax.vjp(function, *args)
        return out, pull_back(jax.numpy.cos(3 * out))

    return both
