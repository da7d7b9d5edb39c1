"""The table of arguments, against the signatures and the operators that follow it."""

import inspect

import numpy as np
import pytest
import torch

import headway
from headway.call.arguments import ARGUMENTS, PACKING, named_settings
from headway.call.problem import describe
from headway.compat import flash_attn, flash_attn_3
from tests.dense.harness import DEVICE
from tests.paged.harness import draw, normal

Q = torch.zeros(1, 4, 2, 8)


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {x.name for x in parameters if x.kind is x.KEYWORD_ONLY} - {"return_lse", "return_max_score", "out"}


def test_each_keyword_has_a_row_and_each_row_a_keyword():
    dense = {name for name, row in ARGUMENTS.items() if row.dense}
    assert keywords(headway.attention) == dense - set(PACKING)
    assert keywords(headway.attention_varlen) == dense - {"layout", "cu_seqlens_q", "cu_seqlens_k"}
    assert keywords(headway.paged_attention) == {name for name, row in ARGUMENTS.items() if row.paged}


def test_a_keyword_of_another_call_is_refused():
    with pytest.raises(TypeError, match=r"paged_attention.*'bias'"):
        headway.paged_attention(Q, Q, Q, torch.tensor([4]), bias=torch.zeros(4))
    with pytest.raises(TypeError, match=r"attention.*'finite_minimum'"):
        headway.attention(Q, Q, Q, finite_minimum=True)


@pytest.mark.parametrize(
    ("options", "given"),
    [
        ({"dropout": 0.0, "softcap": None, "backend": "reference", "deterministic": True}, set()),
        ({"window": (None, 0), "q_offset": 0}, {"causal", "q_offset"}),
        ({"window": (1, 2), "softcap": 3.0, "sinks": torch.zeros(2)}, {"window", "softcap", "sinks"}),
        ({"mask": headway.Mask.from_segments(*torch.zeros(2, 1, 4).int())}, {"mask"}),
    ],
)
def test_given_names_the_options_in_effect(options, given):
    assert describe(Q, Q, Q, *named_settings(Q, options)).given == given


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_paged_slopes_broadcast_over_the_batch(backend):
    case, slopes = draw([9, 5]), normal(4).abs()
    results = [case.attend(backend, alibi_slopes=x) for x in (slopes, slopes[None])]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_numpys_integers_serve_as_pythons():
    q, case, cu = normal(1, 9, 2, 16), draw([9, 5]), torch.tensor([0, 9], dtype=torch.int32, device=DEVICE)
    calls = [
        lambda n: headway.attention(q, q, q, window=(n(4), n(0)), q_offset=n(1)),
        lambda n: headway.attention_varlen(q[0], q[0], q[0], cu, cu, max_seqlen_q=n(9), max_seqlen_k=n(9)),
        lambda n: case.attend("reference", window=(n(3), None))[0],
        lambda n: flash_attn.flash_attn_varlen_func(q[0], q[0], q[0], cu, cu, n(9), n(9), window_size=(n(4), n(-1))),
        lambda n: flash_attn_3.flash_attn_func(q, q, q, causal=True, attention_chunk=n(4), num_splits=n(1)),
    ]
    assert all(torch.equal(call(np.int64), call(int)) for call in calls)
    with pytest.raises(ValueError, match=r"window\[0\] must be 0 or more"):
        headway.attention(q, q, q, window=(np.int32(-1), 0))
