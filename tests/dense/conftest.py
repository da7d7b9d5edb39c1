import pytest

from tests.dense.harness import GPU


@pytest.fixture(autouse=True)
def modelled_hopper(request, monkeypatch):
    """Without a GPU, tests of the Hopper back end run its kernels on `hopper_model`."""
    if not GPU and getattr(request.node, "callspec", None) and request.node.callspec.params.get("backend") == "hopper":
        from tests.dense import hopper_model

        hopper_model.install(monkeypatch)
