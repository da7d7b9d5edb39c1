import importlib.util
import os
from functools import partial

import pytest

from headway.testing.workers import Worker
from tests.integrations.vllm import models, process


@pytest.fixture(scope="session")
def vllm(tmp_path_factory):
    """`vllm("engines.start", ...)` calls that function of this folder in the one process that imports vLLM.

    vLLM patches PyTorch, so it is kept away from the other tests. Its errors come back as `RuntimeError`.
    """
    if importlib.util.find_spec("vllm") is None:
        (pytest.fail if os.environ.get("HEADWAY_VLLM") == "required" else pytest.skip)("needs vLLM")
    worker, folder = Worker(), tmp_path_factory.mktemp("vllm")

    def call(name, *args, **kwargs):
        reply = worker.call(partial(process.call, folder, name, args, kwargs))
        if reply.failure:
            raise RuntimeError(str(reply.failure))
        return reply.value

    call.restart = worker.close
    yield call
    worker.close()


@pytest.fixture
def start(vllm, tmp_path):
    """Start an engine on one of `models.MODELS`, and return transformers' model."""

    def start(name, **settings):
        model = models.make(name, tmp_path / name)
        vllm("engines.start", str(tmp_path / name), **settings)
        return model

    return start


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A model's folder, from which vLLM makes the settings that a lone layer needs."""
    folder = tmp_path_factory.mktemp("llama")
    models.make("llama", folder)
    return str(folder)
