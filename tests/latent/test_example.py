import runpy
from pathlib import Path

import pytest

from tests.latent.harness import GPU


# On a GPU the whole model runs in bf16, beside float32.
@pytest.mark.parametrize(("arguments", "limit"), [([], 0.03 if GPU else 1e-5), (["--format", "fp8"], 0.1)])
def test_absorbed_decoding_matches_the_models_own_attention(arguments, limit):
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/deepseek_decoding.py"))["main"]
    assert 0 < main(arguments) < limit
