"""The wide kernel loads a tile by TMA where it lies within one page, and gathers it otherwise."""

import pytest
import torch

import headway
from headway.decode.latent.plan import plan_decode
from headway.runtime.card import H100
from tests.dense.harness import on_hopper
from tests.latent.harness import SCALE, draw, ints, same_bits
from tests.latent.test_missing_keys import assert_spoilt
from tests.latent.test_mixed import mixed, wrong
from tests.latent.test_plans import problem

LENGTHS = [330, 0, 2, 64, 129]
# One tile of rows, two, and three that share a tile's keys unevenly.
any_rows = pytest.mark.parametrize(("heads", "queries"), [(20, 2), (128, 1), (50, 3)])
in_boxes = pytest.mark.parametrize("layout", [64, 192, "contiguous", "packed"])


@pytest.mark.parametrize(
    ("options", "boxes"),
    [
        ({"heads": 64}, "alone"),
        ({"heads": 128, "page_size": None}, "shared"),
        ({"heads": 128, "format": "fp8", "dtype": torch.float8_e4m3fn}, "either"),
        ({"heads": 128, "page_size": 32}, None),
        ({"heads": 128, "format": "fp8"}, None),
        ({"heads": 128, "batch": 2**10, "length": 2**20}, None),
    ],
)
def test_which_calls_have_boxes(options, boxes):
    assert plan_decode(problem(**options), H100, "hopper").cut.boxes == boxes


@on_hopper
@any_rows
@in_boxes
def test_boxes_give_the_bits_of_gathered_tiles(backend, heads, queries, layout):
    boxed, gathered = (draw(LENGTHS, "plain", x, heads, queries, torch.bfloat16) for x in (layout, 5))
    assert all(
        map(same_bits, boxed.check(backend, batch_invariant=True), gathered.decode(backend, batch_invariant=True))
    )


@on_hopper
@in_boxes
def test_boxes_under_fp8_queries(backend, layout):
    def decode(layout):
        case = draw(LENGTHS, "fp8", layout, 70, dtype=torch.bfloat16, scale=0.01)
        q, options = case.q.to(torch.float8_e4m3fn), case.options | {"scale": SCALE, "batch_invariant": True}
        return headway.mla_decode(q, case.cache, case.lengths, backend=backend, **options)

    assert same_bits(decode(layout), decode(5)) and decode(layout).isfinite().all()


@on_hopper
@pytest.mark.parametrize("heads", [40, 80])
def test_caches_in_two_parts_padded_or_with_no_rotary_part(backend, heads):
    case = draw(LENGTHS, heads=heads)
    whole, expected = case.cache, case.check(backend)
    padded = torch.nn.functional.pad(whole, (8, 16, 0, 3), value=torch.nan)[:, :64, 8:584]
    latents, ropes = (part.contiguous() for part in whole.split(512, -1))
    by_row = whole.transpose(0, 1).contiguous().transpose(0, 1)
    for case.cache in (padded, by_row, (latents, ropes), (latents, padded[..., 512:])):
        assert all(map(same_bits, case.decode(backend), expected))
    draw(LENGTHS, heads=heads, width=512).check(backend)


@on_hopper
def test_rows_that_are_one_row_in_memory(backend):
    case = draw([100], layout="contiguous", heads=40)
    case.cache, case.keys = case.cache[:, :1].expand(1, 100, 576), [case.keys[0][:1].expand(100, 576)]
    case.check(backend)


@on_hopper
def test_packed_queries(backend):
    case = mixed([1, 0, 20, 3], [100, 9, 134, 2], 5, 1, 2)
    assert not wrong(case, *case.decode(backend))


@on_hopper
@any_rows
@pytest.mark.parametrize("layout", [64, "contiguous"])
@pytest.mark.usefixtures("unread_indices")
def test_a_length_beyond_the_room(backend, heads, queries, layout):
    case = draw([125, 125, 125], layout=layout, heads=heads, queries=queries)
    case.cache.nan_to_num_()
    if layout == "contiguous":
        case.cache = case.cache[:, :126]
    else:
        case.options["block_table"] = case.options["block_table"][:, :2]
    clean = case.decode(backend, batch_invariant=True)
    case.lengths = ints([129 if layout == 64 else 127, 125, 2**31 - 1])
    assert_spoilt(case.decode(backend, batch_invariant=True), clean, [0, 2])


@on_hopper
@pytest.mark.parametrize("heads", [40, 80])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.usefixtures("unread_indices")
def test_a_start_outside_a_packed_cache(backend, heads, dtype):
    case = draw([70, 70, 5, 5, 0], layout="packed", heads=heads)
    starts = case.options["kv_starts"] = case.options["kv_starts"].to(dtype)
    clean = case.decode(backend)
    starts[0], starts[2], starts[3], starts[4] = len(case.cache) - 69, -1, torch.iinfo(dtype).max // 2 + 9, -99
    case.cache.nan_to_num_()
    assert_spoilt(case.decode(backend), clean, [0, 2, 3])
