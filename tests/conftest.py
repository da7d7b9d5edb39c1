"""Without a GPU the portable kernels run in Triton's interpreter. With one, every back end runs on it."""

import contextlib
import gc
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--as-card", help="On a Hopper GPU, test the code that is built for a100 or l40s.")


def pytest_configure(config):
    if (name := config.getoption("--as-card")) is not None:
        from headway.testing.environment import stand_in_for

        try:
            stand_in_for(name.lower())
        except ValueError as error:
            raise pytest.UsageError(f"--as-card: {error}") from None


@pytest.hookimpl(tryfirst=True)  # ahead of xdist, which reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if not torch.cuda.is_available() and (item.get_closest_marker("gpu") or item.get_closest_marker("large")):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("large"):  # one at a time, under --dist loadgroup
            item.add_marker(pytest.mark.xdist_group("large"))


@pytest.fixture(autouse=True, scope="session")
def patched_interpreter():
    from headway.runtime import (
        private_triton,  # only now, since Triton must be imported after the choice of interpreter
    )

    with private_triton.quick_interpreter(), private_triton.ordered_products():
        yield


@pytest.fixture(autouse=True)
def poisoned_empty():
    """Outputs and scratch start as NaN, so that what nothing wrote cannot pass for a result. Closing this ends it."""
    from headway.testing import patches

    def poison(x):
        return x.fill_(torch.nan) if x.is_floating_point() and x.itemsize > 1 else x

    with contextlib.ExitStack() as stack:
        stack.enter_context(patches.allocating(poison))
        yield stack


@pytest.fixture
def reserve():
    """Gigabytes of untouched storage, for one test. Cycles in the interpreters would keep it, and it would pile up."""

    def storage(size, device):
        try:
            return torch.UntypedStorage(size, device=device)
        except RuntimeError:
            pytest.skip(f"cannot reserve {size / 1e9:.1f} GB")

    yield storage
    gc.collect()


@pytest.fixture(autouse=True)
def shared_card():
    """Workers share the GPU, so none keeps the gigabytes that its last test left cached.

    An illegal address would fail every later test in the process, so the worker ends, and xdist starts another.
    """
    yield
    if not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError as error:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        pytest.exit(f"the GPU's context is spoilt: {error}", 1)
    if torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()


@pytest.fixture
def unread_indices(monkeypatch):
    """Treat a cache's lengths and tables as on a GPU, where the host does not read them."""
    for check in ("decode.paged.tokens.check_keys", "decode.latent.reference.check_keys"):
        monkeypatch.setattr(f"headway.{check}", lambda *_: None)
    monkeypatch.setattr("headway.decode.latent.reference.check_slots", lambda *_: None)
    for check in ("check_places", "check_room"):
        monkeypatch.setattr(f"headway.decode.append.ops.{check}", lambda *_: None)
    for check in ("check_pages", "check_lengths"):
        monkeypatch.setattr(f"headway.compat._pages.{check}", lambda *_: None)
