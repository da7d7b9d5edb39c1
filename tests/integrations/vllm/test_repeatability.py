"""Under VLLM_BATCH_INVARIANT, a token's bits depend neither on the batch nor on how its prompt was cut."""

import pytest
import torch

from tests.integrations.vllm.test_engine import PROMPTS, check
from tests.integrations.vllm.test_layer import draw, is_accurate

pytestmark = pytest.mark.xdist_group("vllm")


def test_a_decoders_kernels(vllm, llama):
    """Float32 keeps the last bits that rounding to 16 would hide."""
    q, k, v = draw(torch.float32)
    alone, beside = [(0, 50, 0), (0, 22, 0)], [(3, 37, 9), (1, 34, 1), (2, 1, 1)]

    def attend(steps, invariant):
        out = vllm("layers.attend", llama, q, k, v, steps, invariant=invariant, per_layer_sliding_window=30)
        assert is_accurate(out, q, k, v, steps, window=30)
        return out[1]

    assert torch.equal(attend(alone, True), attend(beside, True))
    assert not torch.equal(attend(alone, False), attend(beside, False))


def test_an_encoders_kernels(vllm, llama):
    q, k, v = draw(torch.float32)
    alone, beside = (
        vllm("layers.attend", llama, q, k, v, [counts], invariant=True, encoder=True)[1]
        for counts in ((0, 40, 0), (7, 40, 9))
    )
    assert alone[:40].all() and torch.equal(alone, beside)


def test_the_engine(vllm, start):
    """vLLM's own invariant matrix products would round float32 to TF32."""
    try:
        model = start("llama", variables={"VLLM_BATCH_INVARIANT": "1", "TRITON_F32_DEFAULT": "ieee"})
        found = check(vllm, model, PROMPTS[::2], 2)
        assert found["calls"] and all(call["batch_invariant"] for call in found["calls"])
    finally:
        vllm.restart()  # vLLM has replaced some of PyTorch's operators for good
