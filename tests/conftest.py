"""Without a GPU the portable kernels run in Triton's interpreter. With one, every back end runs on it."""

import dataclasses
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)  # ahead of xdist, which reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if not torch.cuda.is_available() and (item.get_closest_marker("gpu") or item.get_closest_marker("large")):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if item.get_closest_marker("large"):  # one at a time, under --dist loadgroup
            item.add_marker(pytest.mark.xdist_group("large"))


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    """Triton's interpreter patches all of `tl` again for each call of a helper, and computes overflow checks that it
    then drops. Together those are most of its time."""
    from triton.runtime import interpreter

    patch, run, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(fn):
        if fn.__module__ not in patched:
            patched.add(fn.__module__)
            return patch(fn)
        return None

    def run_afresh(*args, **kwargs):
        patched.clear()
        return run(*args, **kwargs)

    builder = interpreter.interpreter_builder
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
        monkeypatch.setattr(interpreter.GridExecutor, "__call__", run_afresh)
        monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
        yield


@pytest.fixture(autouse=True)
def poisoned_empty(monkeypatch):
    """Outputs and scratch start as NaN, so that an element that nothing wrote cannot pass for a result."""
    from headway.device import tensors  # only now, since Triton must be imported after the choice of interpreter

    def poisoning(allocate):
        def poisoned(*args, **kwargs):
            x = allocate(*args, **kwargs)
            if x.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64) and not x.requires_grad:
                x.fill_(torch.nan)
            return x

        return poisoned

    for name in ("empty", "empty_like"):
        monkeypatch.setattr(torch, name, poisoning(getattr(torch, name)))
    monkeypatch.setattr(tensors, "_empty_on_current_gpu", poisoning(tensors._empty_on_current_gpu))


@pytest.fixture(autouse=True)
def shared_card():
    """Workers share the GPU, so none keeps the gigabytes that its last test left cached."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 1 << 30:
        torch.cuda.empty_cache()
