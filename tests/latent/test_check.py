"""`headway check` reaches sparse and packed calls, and fails them when they are wrong."""

import pytest

import headway
from tests import commands

SPARSE, PACKED = "sparse.triton.0.0", "latent.triton.3.0"


def check(problem, status=0):
    return commands.headway(f"check --only {problem} --workers 0 --longest 24", status=status).output


def zeros(call, *args, **options):
    return tuple(x.zero_() for x in call(*args, **options))


def other_slots(call, q, cache, indices, **options):
    return call(q, cache, indices.where(indices < 2, indices - 1), **options)


def one_key_fewer(call, q, cache, lengths, **options):
    return call(q, cache, lengths - 1, **options)


@pytest.mark.parametrize("problem", [SPARSE, PACKED])
def test_a_right_result_passes(problem):
    assert "Passed: 1 of 1." in check(problem)


@pytest.mark.parametrize(
    ("problem", "fault"), [(SPARSE, zeros), (SPARSE, other_slots), (PACKED, zeros), (PACKED, one_key_fewer)]
)
def test_a_wrong_one_fails(monkeypatch, problem, fault):
    name = "sparse_mla" if problem == SPARSE else "mla_decode"
    call = getattr(headway, name)
    monkeypatch.setattr(headway, name, lambda *args, **options: fault(call, *args, **options))
    assert "is off by" in check(problem.replace("triton", "reference"), 1)
