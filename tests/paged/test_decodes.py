"""Decodes on the kernel for `mma.sync`, whose warps then divide each product's columns."""

import pytest
import torch

from headway.decode.paged import ops
from headway.decode.paged.plan import plan_for
from headway.runtime.card import A100
from tests.dense.harness import DEVICE, GPU
from tests.paged.harness import draw, ints, normal
from tests.paged.test_hopper import OPTIONS

BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def on_few_sms(monkeypatch):
    """So that short sequences are split. With no GPU the kernel runs on the model."""
    if not GPU:
        from tests.dense import hopper_model

        hopper_model.install(monkeypatch, card=A100)

    def planned(problem, card):
        plan = plan_for(problem, card._replace(sms=5))
        assert plan.on_ampere and plan.cut.rows == 16
        return plan

    monkeypatch.setattr(ops, "plan_for", planned)
    ops._prepare.cache_clear()
    yield
    ops._prepare.cache_clear()


@pytest.mark.parametrize(
    ("dtype", "page_size", "queries", "heads", "dim", "v_dim"),
    [(BF16, 16, 1, 16, 128, 128), (FP16, 1, 3, 5, 80, 128), (BF16, None, 2, 1, 256, 192)],
)
def test_a_padded_batch(dtype, page_size, queries, heads, dim, v_dim):
    draw([700, 0, 1, 130], page_size, queries, heads, 1, dim, v_dim, dtype).check("triton", sinks=normal(heads))


@pytest.mark.parametrize(("counts", "margins"), [([2, 2, 0], (0, 2)), ([1, 0, 9], (1, 3))], ids=["even", "listed"])
def test_a_packed_batch(counts, margins):
    """The second has a sequence of more rows than its hint says, or than a tile holds."""
    case = draw([700, 33, 130], queries=counts, heads=8, dim=128, dtype=BF16)
    case.margins = margins
    case.check("triton", max_seqlen_q=2)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(options):
    tensors = {name: x for name, x in options.items() if name != "window" and isinstance(x, tuple)}
    options = options | {name: torch.tensor(x, device=DEVICE) for name, x in tensors.items()}
    draw([450, 131, 60], queries=4, heads=3, kv_heads=1, dim=128, dtype=BF16).check("triton", **options)


def test_a_score_mod():
    case, slopes = draw([450, 131], queries=2, heads=4, dim=128, dtype=BF16), normal(4).abs() / 8
    out, lse = case.attend("triton", score_mod=lambda s, b, h, i, j: s - slopes[h] * (i - j).abs())
    assert not case.failures(out, lse, alibi_slopes=slopes)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_a_late_key_far_above_the_rest(dtype):
    case = draw([600, 500], kv_heads=1, dim=128, dtype=dtype)
    case.k[0, 300, 0] = case.k_cache[case.table[0, 300 // 16], 300 % 16, 0] = 40 * case.q[0, 0, 0]
    case.check("triton")


@pytest.mark.usefixtures("unread_indices")
def test_freed_pages_are_not_read_and_a_wild_request_spoils_only_itself():
    case = draw([500, 333, 129], kv_heads=1, dim=128, dtype=BF16)
    case.table[0, : (500 - 101) // 16] = -1
    expected = case.check("triton", window=(100, 0))
    case.table[1, 20], case.lengths = 2**31 - 1, ints([500, 333, 2**31 - 1])
    out, lse = case.attend("triton", window=(100, 0))
    assert out[1:].isnan().all() and lse[1:].isnan().all()
    torch.testing.assert_close((out[0], lse[0]), (expected[0][0], expected[1][0]))
