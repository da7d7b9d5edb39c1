import pytest

from examples.vllm_speed import disagreement

pytestmark = pytest.mark.xdist_group("vllm")


def test_it_times_headway_beside_vllms_own_triton_kernels(vllm):
    rates = vllm("example.main")
    assert list(rates) == ["TRITON_ATTN", "CUSTOM"] and min(rates.values()) > 0


def test_it_times_no_back_end_that_is_wrong(vllm):
    with pytest.raises(RuntimeError, match="CUSTOM and TRITON_ATTN disagree at token"):
        vllm("example.main", {"scale": 1.0})


def test_only_a_near_tie_excuses_another_token():
    tie, swapped, far, other = {1: -1.0, 2: -1.1}, {2: -1.0, 1: -1.1}, {2: -0.1, 1: -3.0}, {3: -1.0, 4: -1.1}
    assert disagreement([[tie, tie]], [[swapped, other]]) is None
    assert disagreement([[tie, tie]], [[tie, far]]) == "token 1 of request 0"
    assert disagreement([[tie], [tie]], [[tie], [other]]) == "token 0 of request 1"
