"""The accuracy rule must fail what is wrong."""

import pytest
import torch

from headway.testing.accuracy import Standard, attention_standards, full_precision


def standards(length, shift=0, dtype=torch.bfloat16):
    q, k, v, dout = torch.randn(4, 1, 2, length, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    return attention_standards(q, k, v, lambda rows, keys: keys <= rows + shift, dout=dout)


def test_the_rounded_truth_passes():
    for name, standard in standards(200).items():
        assert standard.judge(standard.truth.to(torch.float32 if name == "lse" else torch.bfloat16)).ok


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_a_constant_fails_even_where_true_values_are_small(value):
    for standard in standards(1500, shift=1500).values():
        assert not standard.judge(torch.full_like(standard.truth, value)).ok


@pytest.mark.parametrize("shift", [-1, 1])
def test_a_mask_off_by_one_fails(shift):
    wrong = standards(200, shift)
    for name, standard in standards(200).items():
        assert not standard.judge(wrong[name].truth).ok


def test_half_precision_fails_a_float32_standard():
    for standard in standards(200, dtype=torch.float32).values():
        assert not standard.judge(standard.truth.half()).ok


def test_an_overflowed_baseline_allows_no_more_than_one_rounding():
    standard = Standard(torch.tensor([4.0]).double(), [torch.tensor([torch.inf])], torch.float16, gradient=False)
    assert standard.allowed == 2 * 4 * 2**-11 + 1e-5


def test_full_precision_suspends_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        with full_precision():
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
