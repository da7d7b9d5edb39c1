"""A key that is not in the cache, and NaN, never pass unnoticed."""

import pytest
import torch

from tests.dense.harness import GPU
from tests.paged.harness import BACKENDS, draw, ints, normal

pytestmark = pytest.mark.parametrize("backend", BACKENDS)


def assert_spoilt(results, clean, sequences):
    """Those sequences are NaN, and the others have the bits that they have in `clean`."""
    others = [b for b in range(len(clean[0])) if b not in sequences]
    for result, expected in zip(results, clean, strict=True):
        assert result[sequences].isnan().all() and torch.equal(result[others], expected[others])


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.usefixtures("unread_indices")
def test_a_page_outside_the_cache_gives_nan(backend, wide):
    case, sinks = draw([600, 20, 40, 17, 3], queries=2, kv_heads=1), normal(4)
    case.table = case.table.long() if wide else case.table
    clean = case.check(backend, sinks=sinks)
    case.table[0, 20], case.table[2, 0] = -1, len(case.k_cache)
    case.table[3, 1], case.table[4, 0] = (2**32, -(2**63)) if wide else (2**31 - 1, -(2**31))
    assert_spoilt(case.attend(backend, sinks=sinks), clean, [0, 2, 3, 4])


@pytest.mark.parametrize("page_size", [16, None])
@pytest.mark.usefixtures("unread_indices")
def test_a_length_beyond_the_room_gives_nan(backend, page_size):
    case = draw([48] * 4, page_size, kv_heads=1)
    if page_size:
        case.table = case.table[:, :3]
    else:
        case.k_cache, case.v_cache = case.k_cache[:, :48], case.v_cache[:, :48]
    case.lengths = ints([48, 48, 0, 48], torch.int64)
    clean = case.check(backend)
    case.lengths = ints([2**40 + 1, 48, -3, 49], torch.int64)
    assert_spoilt(case.attend(backend), clean, [0, 3])


@pytest.mark.skipif(GPU, reason="needs tensors on the CPU")
def test_on_the_host_a_missing_key_is_an_error(backend):
    case = draw([40, 20], kv_heads=1)
    case.table[0, 1] = -1
    with pytest.raises(ValueError, match="block_table gives sequence 0 the page -1 for its keys from 16 on"):
        case.attend(backend, window=(8, None))
    case.check(backend, window=(7, None))
    case.lengths[1] = 97
    with pytest.raises(ValueError, match="kv_lengths gives sequence 1 97 keys, but block_table has room for 96"):
        case.attend(backend)
    case = draw([40], None)
    case.lengths += 4
    with pytest.raises(ValueError, match="kv_lengths gives sequence 0 44 keys, but k_cache has room for 43"):
        case.attend(backend)


def test_a_nan_query_or_key_gives_nan(backend):
    case, sinks = draw([600, 5, 300, 5, 40], queries=2, kv_heads=1), normal(4)
    clean = case.check(backend, sinks=sinks)
    case.q[:2, ..., 3] = case.k_cache[case.table[2, :19]] = case.k_cache[case.table[3, :1]] = torch.nan
    assert_spoilt(case.attend(backend, sinks=sinks), clean, [0, 1, 2, 3])
