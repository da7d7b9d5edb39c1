"""The dense trace against the definition of attention, for any tile."""

import itertools
import random

import pytest
import torch

import headway
from headway.call.arguments import named_settings
from headway.call.problem import describe
from headway.dense.kernels import kernel_in
from headway.dense.plan.planner import plan, with_candidates
from headway.dense.tilings import DQ, OUT
from headway.runtime.card import H100, Card
from headway.tracing import TooLarge, trace_decode, trace_depth
from headway.tracing.cards import MOST_DEALT, balance


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def draw_problem(seed, longest):
    draw = random.Random(seed)
    rows, keys = draw.randint(1, longest), draw.randint(1, longest)
    left, right = (draw.choice([None, draw.randint(0, longest // 2)]) for _ in range(2))
    offsets = torch.tensor([draw.randint(-longest // 3, longest // 2) for _ in range(2)])
    lengths = [torch.tensor([size, draw.randint(0, size)]) for size in (rows, keys)]
    i, j = torch.arange(rows)[:, None], torch.arange(keys)
    distance = j - i - offsets[:, None, None]
    seen = (i < lengths[0][:, None, None]) & (j < lengths[1][:, None, None])
    seen = (
        seen & (distance >= (-(10**6) if left is None else -left)) & (distance <= (10**6 if right is None else right))
    )
    options = {"window": (left, right), "q_offset": offsets, "q_lengths": lengths[0], "kv_lengths": lengths[1]}
    return rows, keys, options, seen, (draw.randint(1, 9), draw.randint(1, 9))


@pytest.mark.parametrize("pass_name", ["forward", "dkdv", "dq"])
@pytest.mark.parametrize("own_plan", [False, True])
def test_tiles_cover_what_is_seen_and_the_totals_add_them_up(pass_name, own_plan):
    for seed in range(12):
        rows, keys, options, seen, tile = draw_problem(seed, 600 if own_plan else 30)
        q, k = meta(2, rows, 4, 64), meta(2, keys, 2, 64)
        pinned = {"dkdv": "hopper_backward:128x128/1", "dq": "hopper_dq:128x128/1"}.get(pass_name)
        trace = headway.trace(
            q, k, k, pass_name=pass_name, **{"plan": pinned} if own_plan else {"tile": tile}, **options
        )
        covered, kinds = torch.zeros(2, 4, rows, keys, dtype=torch.int64), []
        for program in trace.programs:
            for step in program.tiles:
                head, inside = step.place.get("head", program.head), seen[program.batch, slice(*step.q), slice(*step.k)]
                covered[program.batch, head, slice(*step.q), slice(*step.k)] += 1
                assert inside.any() or step.q[0] >= options["q_lengths"][program.batch]
                assert step.masked or inside[inside.any(1)].all()
                if pass_name == "dkdv":
                    assert step.offsets["q"] == ((program.batch * rows + step.q[0]) * 4 + head) * 64
                else:
                    assert step.offsets["k"] == ((program.batch * keys + step.k[0]) * 2 + head // 2) * 64
                kinds.append(step.masked)
        assert covered.max() <= 1 and (covered >= seen[:, None]).all()

        totals, (height, width) = trace.totals, trace.sheet(0).cell
        assert (totals.full, totals.masked) == (kinds.count(False), kinds.count(True))
        assert totals.skipped == 8 * -(-rows // height) * -(-keys // width) - len(kinds)
        products = {"forward": 2, "dq": 3, "dkdv": 5 if own_plan else 4}[pass_name]
        assert totals.flops == 2 * products * 64 * len(kinds) * height * width
        assert totals.flops - totals.wasted_flops == 2 * products * 64 * 4 * seen.sum()
        drawn = torch.zeros(rows, keys, dtype=torch.int64)
        for patch in trace.sheet(1).patches:
            drawn[slice(*patch.y), slice(*patch.x)] += 1
        assert torch.equal(drawn, covered[1, 0])


@pytest.mark.parametrize(
    ("plan", "kv_heads", "products", "dim"),
    [
        ("hopper_short_forward:512x64/2", 2, 2, 32),
        ("hopper_lean_forward:192x64/1", 2, 2, 128),
        ("hopper_short_q_backward:256x64/3", 4, 5, 32),
        ("hopper_short_kv_backward:64x256/4", 2, 5, 32),
        ("hopper_backward:128x128/2", 1, 5, 32),
        ("hopper_backward:128x128/4@1", 2, 5, 32),
        ("hopper_forward:192x128/2@1", 2, 2, 32),
    ],
)
def test_short_kernels_and_divided_heads_visit_each_seen_score_once(plan, kv_heads, products, dim):
    q, k, covered = meta(1, 200, 4, dim), meta(1, 250, kv_heads, dim), torch.zeros(4, 200, 250, dtype=torch.int64)
    trace = headway.trace(q, k, k, causal=True, plan=plan, pass_name="forward" if products == 2 else "dkdv")
    steps = [(step.place.get("head", program.head), step) for program in trace.programs for step in program.tiles]
    for head, step in steps:
        covered[head, slice(*step.q), slice(*step.k)] += 1
    seen = torch.ones(200, 250).tril(50)
    assert trace.kernel.startswith(plan.split(":")[0]) and covered.max() == 1 and (covered >= seen).all()
    assert trace.totals.full + trace.totals.masked == len(steps) and str(trace) and trace.sheet(0).patches
    assert trace.totals.flops - trace.totals.wasted_flops == 2 * products * dim * 4 * seen.sum()


@pytest.mark.parametrize("dim", [32, 64, 128])
def test_every_candidate_has_a_trace(dim):
    q = meta(1, 60, 2, dim)
    problem = describe(q, q, q, *named_settings(q, {}))
    for name in with_candidates(plan(problem, H100), problem, H100).candidates:
        kernel = kernel_in(name)
        pass_name = {OUT: "forward", DQ: "dq"}.get(kernel.gives, "dkdv")
        assert headway.trace(q, q, q, plan=name, pass_name=pass_name).kernel.startswith(kernel.name)


def test_the_trace_follows_the_plan_of_each_card():
    q = meta(2, 2048, 8, 128)
    persistent = headway.trace(q, q, q)
    assert (persistent.kernel.split(",")[0], persistent.grid) == ("hopper_forward", (H100.sms,))
    assert persistent.totals.programs == 256 and persistent.program(140).details["taken_by"] == 8
    assert persistent.totals.waves == 256 / 132 and persistent.totals.balance == 256 / (2 * 132)
    assert "taken_by" not in headway.trace(q, q, q, causal=True).program(140).details
    assert headway.trace(q, q, q, card="A100").kernel.startswith("ampere_forward")
    assert headway.trace(q, q, q, card=Card(90, 16, 227 << 10, 1 << 20)).grid == (16,)
    assert "no dQ kernel" in headway.trace(q, q, q, pass_name="dq").notes[0]


def test_balance():
    assert balance(4, 8, 3, lambda _: [3, 1, 3, 1], 2) == 1
    assert balance(4, 8, 3, lambda _: [3, 1, 3, 1], 2, in_turn=True) == 8 / 12
    assert 0.999 < balance(MOST_DEALT + 1, MOST_DEALT + 1, 1, None, 132) < 1


def test_a_large_trace_has_totals_and_programs_to_pick():
    q = meta(16, 2**20, 64, 128)
    trace, tiles = headway.trace(q, q, q, causal=True, tile=(128, 128)), 2**13
    assert trace.totals[:4] == (1024 * tiles, 512 * tiles * (tiles - 1), 1024 * tiles, 512 * tiles * (tiles - 1))
    with pytest.raises(TooLarge, match=r"pick\(ids\)"):
        _ = trace.programs
    assert trace.program(trace.totals.programs - 1).offsets["q"] == 15 * 2**33 + 63 * 128
    assert len(str(trace).splitlines()) < 60


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_forward_values_are_the_online_softmax(dtype):
    q, k, v = torch.randn(3, 1, 20, 1, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    values = headway.trace(q, k, v, causal=True, scale=0.5, tile=(6, 4)).values(1)
    assert values.program.details["rows"] == [12, 18]
    seen = torch.ones(20, 20, dtype=torch.bool).tril()[12:18]
    s = (q[0, 12:18, 0].float() @ k[0, :, 0].float().T * 0.5).masked_fill(~seen, -torch.inf)
    before = torch.full((6,), -torch.inf)
    for tile, numbers in values.steps:
        top = s[:, : tile.k[1]].amax(1)
        torch.testing.assert_close(numbers["maximum"], top)
        torch.testing.assert_close(numbers["sum"], (s[:, : tile.k[1]] - top[:, None]).exp().sum(1))
        torch.testing.assert_close(numbers["rescale"], (before - top).exp())
        assert torch.equal(numbers["mask"], seen[:, slice(*tile.k)]) if tile.masked else "mask" not in numbers
        before = top
    torch.testing.assert_close(values.lse, s.logsumexp(1))
    least, most = (0, 1e-5) if dtype == torch.float32 else (1e-4, 2e-2)
    assert least < values.errors["out"].error < most


@pytest.mark.parametrize(("pass_name", "layout"), list(itertools.product(["dkdv", "dq", "delta"], ["bshd", "bhsd"])))
def test_backward_values(pass_name, layout):
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, 12, heads, 16) if layout == "bshd" else (1, heads, 12, 16) for heads in (2, 1, 1)]
    q, k, v = (torch.randn(shape, generator=generator) for shape in shapes)
    dout = torch.randn(shapes[0], generator=torch.Generator().manual_seed(0))
    values = headway.trace(q, k, v, causal=True, layout=layout, tile=(4, 8), pass_name=pass_name).values(0)

    q, k, v, dout = (x[0].transpose(0, 1) if layout == "bshd" else x[0] for x in (q, k, v, dout))
    p = (q @ k.mT / 4).masked_fill(~torch.ones(12, 12, dtype=torch.bool).tril(), -torch.inf).softmax(-1)
    delta = (p @ v * dout).sum(-1)
    ds = p * (dout @ v.mT - delta[..., None])
    assert values.steps
    for tile, numbers in values.steps:
        at = (tile.place.get("head", values.program.head), slice(*tile.q), slice(*tile.k))
        torch.testing.assert_close(numbers["delta"], delta[at[:2]])
        if pass_name != "delta":
            torch.testing.assert_close((numbers["P"], numbers["dS"]), (p[at], ds[at]))
    assert all(error < 1e-5 < largest for error, largest in values.errors.values())


@pytest.mark.parametrize("pass_name", ["forward", "dkdv", "dq"])
def test_values_with_every_option(pass_name):
    generator = torch.Generator().manual_seed(0)
    q, k, v, bias = torch.randn(4, 1, 16, 1, 16, generator=generator)
    options = {"bias": bias[0, :, 0], "mask": q[0, :, 0] < 1, "softcap": 2.0, "alibi_slopes": torch.ones(1)}
    options |= {"sinks": torch.ones(1), "dropout": 0.5, "dropout_seed": torch.tensor([-7])}
    trace = headway.trace(q, k, v, tile=(8, 8), pass_name=pass_name, **options)
    assert all(error < 1e-5 < largest for error, largest in trace.values(0).errors.values())
    products = {"forward": 2, "dkdv": 4, "dq": 3}[pass_name]
    assert trace.totals.flops - trace.totals.wasted_flops == 2 * 16 * products * options["mask"].sum()
    assert len(trace.sheet(0).patches) == 4 and "with mask" in str(trace)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_values_in_fp8(dtype):
    q = meta(1, 20, 1, 16).to(dtype)
    assert 0 < headway.trace(q, q, q, k_descale=torch.tensor(0.5)).values(0).errors["out"].error < 0.01


def test_the_values_of_a_hopper_program_keep_its_rows():
    q = meta(1, 300, 2, 64)
    trace = headway.trace(q, q, q, causal=True)
    values = trace.values(3)
    assert values.program[:3] == trace.program(3)[:3]
    assert values.program.details["rows"] == trace.program(3).details["rows"]
    assert 0 < values.errors["out"].error < 0.02


Q, LENGTHS = meta(1, 8, 2, 16), torch.tensor([4])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: headway.trace(Q, None, Q), "k must be a tensor"),
        (lambda: headway.trace(Q, Q, Q, kv_lengths=[4]), "kv_lengths must be a tensor"),
        (lambda: headway.trace(Q, Q, Q, kv_lengths=LENGTHS.to("meta")), "kv_lengths must hold values"),
        (lambda: headway.trace(Q, Q, Q, tile=(4, 0)), "tile must give"),
        (lambda: headway.trace(Q, Q, Q, backend="reference"), "nothing to trace"),
        (lambda: headway.trace(Q, Q[:, :0], Q[:, :0]), "nothing to trace"),
        (lambda: headway.trace(Q, Q, Q).program(-1), "no program -1"),
        (lambda: trace_decode(meta(1, 1, 4, 576), meta(1, 8, 512), LENGTHS, scale=1), "cache has width 512"),
        (lambda: trace_depth([Q] * 65, meta(1, 16)), "1 to 64 sources"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        call()


@pytest.mark.parametrize("backend", ["hopper", "triton"])
def test_hidden_rows_visit_nothing(backend):
    q = torch.empty(1, 1024, 1, 64, dtype=torch.float16, device="meta")
    trace = headway.trace(q, q, q, window=(200, 0), q_lengths=torch.tensor([256]), backend=backend)
    assert max(tile.q[1] for program in trace.programs for tile in program.tiles) == 256


@pytest.mark.parametrize("pass_name", ["forward", "dkdv", "dq"])
@pytest.mark.parametrize(("size", "tile"), [(64, None), (128, None), (64, (32, 64))])
def test_only_chosen_blocks_are_visited(pass_name, size, tile):
    q = torch.randn(1, 4 * size, 2, 16, dtype=torch.float16)
    lists = torch.tensor([[0, -1], [1, 3], [0, 1], [3, 0]])[None, None]
    mask = headway.Mask.from_blocks(lists, 4 * size, 4 * size, block_size=size)
    trace = headway.trace(q, q, q, mask=mask, causal=True, pass_name=pass_name, tile=tile)
    steps = [step for program in trace.programs for step in program.tiles]
    assert {(step.q[0] // size, step.k[0] // size) for step in steps} == {
        (0, 0),
        (1, 1),
        (2, 0),
        (2, 1),
        (3, 0),
        (3, 3),
    }
    assert trace.totals.full + trace.totals.masked == len(steps) and str(trace)
    assert all(x.error < 0.01 for x in trace.values(0).errors.values())
