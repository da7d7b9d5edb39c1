from tests.dense.conftest import modelled_hopper  # noqa: F401
