import pytest
import torch


@pytest.fixture(autouse=True)
def modelled_hopper(request, monkeypatch):
    """Without a GPU, tests of the Hopper back end run its kernels on the model of Hopper."""
    if (
        not torch.cuda.is_available()
        and getattr(getattr(request.node, "callspec", None), "params", {}).get("backend") == "hopper"
    ):
        from tests.latent import hopper_model

        hopper_model.install(monkeypatch)
