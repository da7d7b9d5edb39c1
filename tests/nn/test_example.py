import math
import runpy
from pathlib import Path


def test_both_models_learn():
    main = runpy.run_path(str(Path(__file__).parents[2] / "examples/attention_residuals.py"))["main"]
    curves = main(["--dim", "32", "--layers", "1", "--steps", "6"])
    assert list(curves) == ["plain residuals", "Attention Residuals"]
    for losses in curves.values():
        assert losses[6] < min(losses[1], math.log(256))
