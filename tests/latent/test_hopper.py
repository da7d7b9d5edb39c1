"""Each path through the Hopper kernels. Without a GPU they run on the model of Hopper."""

import pytest
import torch

from tests.dense.harness import on_hopper
from tests.latent import test_weights
from tests.latent.harness import draw, every_format, normal
from tests.latent.lists import Sparse, draw_source
from tests.latent.test_mixed import mixed, wrong

pytestmark = on_hopper


@every_format
@pytest.mark.parametrize(
    ("heads", "queries", "layout", "dtype"),
    [(16, 1, 16, torch.bfloat16), (9, 3, "packed", torch.float16), (40, 2, 7, torch.bfloat16)],
)
def test_runs_that_end_inside_sequences(backend, format, heads, queries, layout, dtype):
    draw([330, 0, 2, 70], format, layout, heads, queries, dtype).check(backend)


@every_format
@pytest.mark.parametrize("heads", [16, 64])
def test_scores_that_outgrow_the_running_maximum(backend, format, heads):
    latents = normal(400, 576) * (1 + torch.arange(400) // 100 * 2)[:, None].to(normal(1))
    draw([400], format, "contiguous", heads, latents=latents).check(backend, scale=0.2, batch_invariant=True)


@pytest.mark.parametrize(("format", "width"), [("plain", 576), ("plain", 512), ("fp8", 576), ("fp8_blocks", 576)])
def test_lists(backend, format, width):
    Sparse(draw_source((3,), 150, format, width, counts=[150, 0, 70]), sinks=normal(4)).check(backend)


def test_packed_queries(backend):
    case = mixed([1, 0, 20, 3], [100, 9, 134, 2], 5, 1, 2, format="fp8")
    assert not wrong(case, *case.decode(backend))


@pytest.mark.parametrize("heads", [16, 64])
def test_a_missing_page_spoils_only_its_sequence(backend, heads, unread_indices):
    case = draw([200, 100], heads=heads)
    case.options["block_table"][0, 2] = -1
    out, lse = case.decode(backend)
    assert out[0].isnan().all() and all(verdict.ok for name, verdict in case.verdicts(out, lse) if "[1]" in name)


def test_a_merge_with_spare_programs(backend):
    """Two tiles make two runs, which on the model leave one SM idle."""
    draw([100], layout="contiguous").check(backend)


def test_splits_beside_huge_scores_keep_their_weights(backend):
    """Without a GPU, that test leaves out this back end."""
    test_weights.test_huge_equal_scores_give_the_mean_across_parts(backend, 16)
