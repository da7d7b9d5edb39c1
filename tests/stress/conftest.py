from tests.dense.conftest import modelled_hopper

__all__ = ["modelled_hopper"]
