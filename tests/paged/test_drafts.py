"""Trees of draft tokens."""

import pytest
import torch

import headway
from tests.dense.harness import DEVICE
from tests.paged.harness import BACKENDS, draw, normal

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def test_each_draft_gets_what_its_own_path_would(backend):
    paths = [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]]
    case, mask = draw([45], queries=5, dtype=torch.float32), torch.zeros(1, 5, 5, dtype=torch.bool, device=DEVICE)
    for row, path in enumerate(paths):
        mask[0, row, path] = True
    out, _ = case.check(backend, draft_mask=mask)
    for row, path in enumerate(paths):
        keys = [*range(40), *(40 + j for j in path)]
        alone = headway.attention(case.q[:, row, None], case.k[:, keys], case.v[:, keys], backend="reference")
        torch.testing.assert_close(out[:, row, None], alone)


@pytest.mark.parametrize("causal", [True, False])
def test_a_mask_of_64_may_show_a_row_later_drafts(backend, causal):
    case = draw([64, 200], queries=64, heads=2, kv_heads=1)
    mask = (normal(2, 64, 64) > 0).mT
    mask[0, 5] = False
    out, lse = case.check(backend, draft_mask=mask, causal=causal)
    assert not out[0, 5].any() and (lse[0, :, 5] == -torch.inf).all()
    for row, column in ((0, 63), (63, 0), (31, 32)):
        wrong = mask.clone()
        wrong[0, row, column] ^= True
        assert case.failures(out, lse, draft_mask=wrong, causal=causal)


def test_drafts_beside_a_decode_and_a_prompt(backend):
    case = draw([90, 33, 70, 12], queries=[6, 1, 40, 3], heads=2, kv_heads=1)
    case.check(backend, draft_mask=normal(4, 6, 6) > 0, window=(50, None))


def test_a_lower_triangle_is_the_causal_mask(backend):
    case, mask = draw([90, 7], queries=7), torch.ones(7, 7, dtype=torch.bool, device=DEVICE).tril().expand(2, 7, 7)
    torch.testing.assert_close(case.attend(backend, draft_mask=mask), case.attend(backend), rtol=0, atol=0)
