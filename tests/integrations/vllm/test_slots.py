"""The kernel that turns an indexer's positions into slots. It needs no vLLM."""

import pytest
import torch

from headway.decode.latent.storage import view_of
from headway.integrations.vllm.slots import find_slots, slots_launch
from tests.compiling import TRITONS, compile_all

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAGE, PAGES = 64, 3


def test_long_lists_among_many_requests():
    """Both take the kernel several blocks. Most requests have no rows, and the last two rows have no request."""
    generator, requests, width = torch.Generator().manual_seed(0), 1100, 1500
    owners = torch.tensor([0, 0, 7, 1023, 1024, 1099, 1099])
    bounds = torch.searchsorted(owners, torch.arange(requests + 1), out_int32=True)
    lengths = torch.zeros(requests, dtype=torch.int32)
    lengths[owners] = torch.tensor([70, 70, 1, 192, 500, 130, 130]).int()  # one is more than its table holds
    table = torch.randperm(requests * (PAGES + 1), generator=generator).int().view(requests, -1)
    positions = torch.randint(-20, 220, (len(owners) + 2, width + 3), generator=generator).int()
    positions[0, 30:], positions[1], positions[5, 1200:] = -1, -1, 1 << 30

    given = [x.to(DEVICE) for x in (positions, bounds, lengths, table)]
    slots, counts = find_slots(given[0][:, 1 : width + 1], *given[1:3], given[3][:, :PAGES], PAGE)

    expected = [[-1] * width] * len(positions)
    for token, owner in enumerate(owners.tolist()):
        places = [page * PAGE + row for page in table[owner, :PAGES].tolist() for row in range(PAGE)][: lengths[owner]]
        expected[token] = [places[n] if 0 <= n < len(places) else -1 for n in positions[token, 1 : width + 1].tolist()]
    assert slots.tolist() == expected
    assert counts.tolist() == [max((n + 1 for n, slot in enumerate(row) if slot >= 0), default=0) for row in expected]


def test_other_integers_are_not_misread():
    ints = torch.zeros(2, 2, dtype=torch.int32, device=DEVICE)
    with pytest.raises(ValueError, match="positions in int32"):
        find_slots(ints.long(), ints[0], ints[0, :1], ints, PAGE)
    with pytest.raises(ValueError, match="table in int32, with a contiguous last axis"):
        find_slots(ints, ints[0], ints[0, :1], ints.T, PAGE)


def launches():
    views = [view_of(torch.zeros(shape, dtype=torch.int32)) for shape in ((8, 2048), (5,), (4,), (4, PAGES))]
    yield "list_slots", slots_launch(*views, PAGE), 90


@pytest.mark.parametrize("triton", TRITONS)
def test_it_compiles_with_no_spills(triton):
    assert compile_all(launches, triton)["list_slots"].spilled_bytes == 0
