"""The kernel for `mma.sync`, for calls with prompts. With no GPU it runs on the model, as an A100."""

import pytest
import torch

from headway.decode.paged import ops
from headway.decode.paged.plan import plan_for
from headway.runtime.card import A100, card_of
from tests.dense.harness import DEVICE, GPU
from tests.paged import test_hopper as shared
from tests.paged.harness import draw, normal

pytestmark = pytest.mark.skipif(GPU and not card_of(torch.device(DEVICE)).by_warps, reason="needs --as-card")
BF16, FP16 = torch.bfloat16, torch.float16


@pytest.fixture(autouse=True)
def on_few_sms(monkeypatch):
    """So that short sequences are split. Every call must take this kernel."""
    if not GPU:
        from tests.dense import hopper_model

        hopper_model.install(monkeypatch, card=A100)

    def planned(problem, card):
        plan = plan_for(problem, card._replace(sms=3))
        assert plan.on_ampere
        return plan

    monkeypatch.setattr(ops, "plan_for", planned)
    ops._prepare.cache_clear()
    yield
    ops._prepare.cache_clear()


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize(("heads", "kv_heads", "page_size"), [(2, 2, 1), (8, 2, 48), (1, 1, None)])
def test_prompts_and_decodes(dtype, heads, kv_heads, page_size):
    case = draw([170, 700, 9, 45, 2, 0], page_size, [90, 1, 0, 45, 4, 1], heads, kv_heads, dtype=dtype)
    case.margins = 1, 23
    case.check("triton", sinks=normal(heads))


@pytest.mark.parametrize(("dim", "v_dim"), [(64, 40), (80, 128), (256, 256)])
def test_head_sizes_and_a_padded_batch(dim, v_dim):
    draw([300, 41], queries=37, kv_heads=1, dim=dim, v_dim=v_dim, dtype=BF16).check("triton", layout="bhsd")


def test_drafts_share_one_tile():
    draw([300, 41, 500], queries=7, heads=16, kv_heads=1, dim=128, dtype=BF16).check("triton")


@pytest.mark.parametrize("options", [*shared.OPTIONS, {"window": (3, 0), "q_offset": 90}], ids=str)
def test_options(options):
    shared.test_options("triton", options)


@pytest.mark.usefixtures("unread_indices")
@pytest.mark.parametrize(("page_size", "left"), [(16, 5), (128, 300)])
def test_nothing_behind_a_window_is_read(page_size, left):
    shared.test_nothing_behind_a_window_is_read("triton", page_size, left)


@pytest.mark.usefixtures("unread_indices")
@pytest.mark.parametrize("fault", ["page", "length", "bound"])
def test_a_wild_request_spoils_only_itself(fault):
    shared.test_a_wild_request_spoils_only_itself("triton", lambda slots: None, fault)


@pytest.mark.parametrize("window", [None, (150, 0)])
def test_a_token_has_the_same_bits_in_any_batch(window):
    shared.test_a_token_has_the_same_bits_in_any_batch("triton", BF16, window)
