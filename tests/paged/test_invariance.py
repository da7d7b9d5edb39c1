"""With `batch_invariant`, a token's bits depend on nothing but its own query and keys."""

import dataclasses

import pytest
import torch

from tests.dense.harness import GPU, HALF
from tests.paged.harness import BACKENDS, E4M3, draw, ints, normal

LENGTH, PROMPT = (3000, 700) if GPU else (270, 30)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "options"),
    [
        (HALF, None, {}),
        (HALF, E4M3, {"window": (100, None), "sinks": normal(2)}),
        (torch.float32, None, {"window": (70, None), "softcap": 4.0, "alibi_slopes": normal(2).abs() / 50}),
    ],
)
def test_a_token_has_the_same_bits_in_any_chunk_and_any_batch(backend, dtype, cache_dtype, options):
    case = draw([LENGTH, 60], queries=[PROMPT, 7], heads=2, kv_heads=1, dtype=dtype, cache_dtype=cache_dtype)
    case.options = options | {"batch_invariant": True}
    whole = case.check(backend)
    for first, last, packed in ((0, 11, True), (11, PROMPT - 1, True), (13, 14, False), (PROMPT - 1, PROMPT, False)):
        part = dataclasses.replace(case, q=case.q[:1, first:last], lengths=ints([LENGTH - PROMPT + last]))
        part.table, part.counts, part.margins = case.table[:1], [last - first] if packed else None, (3, 0)
        out, lse = part.attend(backend, **({"max_seqlen_q": 1} if packed else {}))
        assert torch.equal(out, whole[0][:1, first:last]) and torch.equal(lse, whole[1][:1, :, first:last])
