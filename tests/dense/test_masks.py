"""Masks of every kind give the results of their bools, and kernels skip what they hide."""

import io
import itertools

import pytest
import torch
from torch.utils import _pytree

import headway
from headway import Mask
from headway.call import mask_tables
from tests.dense.harness import DEVICE, assert_accurate, check, draw, every_backend, every_kernel, ints, run


def bools(*shape, rate=0.7):
    return torch.rand(shape, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(1)) < rate


def blocky(q_len=260, kv_len=400):
    """For two heads, with full, hidden and partial blocks, and a row that sees nothing."""
    mask = bools(1, 2, q_len, kv_len)
    mask[0, 0, :128, :128] = mask[0, 1, :128, 256:] = mask[0, 0, 128:, 256:] = True
    mask[0, 0, :, 128:256] = mask[0, 1, 128:256] = mask[0, 1, :, :128] = mask[0, :, 5] = False
    return mask


def documents(*lengths, ids=None):
    return ints(*(ids or range(len(lengths)))).repeat_interleave(ints(*lengths))[None]


def of_ranges(start, end, kv_len):
    keys = torch.arange(kv_len, device=DEVICE)
    return ((start[..., None] <= keys) & (keys < end[..., None]))[:, None]


def prepared(kind):
    """A `Mask` for 260 rows and 400 keys, and its bools."""
    rows = torch.arange(260, device=DEVICE)[None]
    if kind == "dense":
        return Mask.from_dense(blocky()), blocky()
    if kind == "ranges":  # a prefix, then a window, then nothing
        start, end = (rows - 10).where(rows >= 128, -3), (rows * 2).clamp(min=257).where(rows < 250, 0)
        return Mask.from_ranges(start, end), of_ranges(start, end, 400)
    q_ids, kv_ids = documents(129, 120, 11, ids=(7, -1, 3)), documents(20, 270, 100, 10, ids=(-1, 7, 5, -1))
    return Mask.from_segments(q_ids, kv_ids), (q_ids[..., None] == kv_ids[:, None])[:, None]


@every_backend
@pytest.mark.parametrize(
    ("kind", "options"),
    [("dense", {"causal": True}), ("ranges", {}), ("segments", {"window": (200, 30)})],
    ids=["dense", "ranges", "segments"],
)
def test_prepared(backend, kind, options):
    (mask, truth), problem = prepared(kind), draw(1, 260, 400, kv_heads=1, dim=16)
    assert torch.equal(mask.to_dense(400), truth)
    assert_accurate(run(backend, *problem, mask=mask, **options), *problem, mask=truth, **options)


@every_backend
@pytest.mark.parametrize("shape", [(), (140,), (2, 1, 30, 1), (2, 2, 30, 140)], ids=str)
def test_bools_broadcast(backend, shape):
    mask = bools(*shape) if len(shape) < 4 else bools(*shape[::-1]).permute(3, 2, 1, 0)
    results = check(backend, *(problem := draw(2, 30, 140, dim=16)), mask=mask)
    if backend == "reference":
        for same in (Mask.from_dense(mask), mask.expand(2, 2, 30, 140)):
            assert torch.equal(run(backend, *problem, mask=same)["out"], results["out"])


@every_kernel
@pytest.mark.parametrize("kind", ["bools", "segments"])
def test_hidden_tiles_are_never_read(backend, kind):
    """NaN that only a mask hides spoils any tile that is visited."""
    ids, (q, k, v, dout) = documents(128, 128, 10), draw(1, 266, heads=1, dim=16)
    for x in (q, k, v, dout):
        x[:, 128:256] = torch.nan
    mask = ids[0, :, None] == ids[0] if kind == "bools" else Mask.from_segments(ids, ids)
    for name, x in run(backend, q, k, v, dout, mask=mask).items():
        x = x.mT if name == "lse" else x
        assert x[:, :128].isfinite().all() and x[:, 256:].isfinite().all(), name


def test_a_function_in_pieces_keeps_only_its_partial_tiles(monkeypatch):
    monkeypatch.setattr(mask_tables, "_PIECE", 2 * 128**2)
    reach = ints(0, 128, 700).view(3, 1).expand(3, 2) * ints(1, 2)
    mask = Mask.from_function(lambda b, h, q, kv: kv <= q + reach[b][h], 3, 2, 384, 385, DEVICE)
    rows, keys = torch.arange(384, device=DEVICE)[:, None], torch.arange(385, device=DEVICE)
    assert mask.shape == (3, 2, 384, 385) and torch.equal(mask.to_dense(), keys <= rows + reach[..., None, None])
    square = Mask.from_function(lambda b, h, q, kv: kv <= q, None, None, 512, 512, DEVICE)
    assert len(square._tables.bits) == 4 + 1


@pytest.mark.parametrize("seed", range(4))
def test_spans_hold_all_that_is_seen_and_call_full_only_what_is(monkeypatch, seed):
    monkeypatch.setattr(mask_tables, "_PIECE", 512)
    generator = torch.Generator(DEVICE).manual_seed(seed)
    runs = torch.randint(4 if seed % 2 else 1200, (2, 2, 6), device=DEVICE, generator=generator)
    a, b = runs.repeat_interleave(ints(300, 30, 260, 50, 270, 114), -1)
    mask = Mask.from_segments(a, b) if seed % 2 else Mask.from_ranges(a - 300, b)
    tiles, tables = mask.to_dense(1024).view(2, 1, 8, 128, 8, 128), mask._for_keys(1024)
    some, every, at = tiles.any((3, 5)), tiles.all((3, 5)), torch.arange(8, device=DEVICE)
    for spans, turn in ((tables.by_rows, lambda x: x), (tables.by_keys, lambda x: x.mT)):
        start, full_start, full_end, end = spans[..., :-1, :4, None].unbind(-2)
        assert not (turn(some) & ((at < start) | (at >= end))).any()
        full = (full_start <= at) & (at < full_end)
        assert not (full & ~turn(every)).any() and torch.equal(full.any(-1), turn(every).any(-1))


def test_documents_take_linear_memory_and_skip_each_other_whatever_their_ids():
    ids = documents(*[4096] * 31, 4000, 96, ids=(*range(1, 33), 0))
    tables = Mask.from_segments(ids, ids)._tables
    assert sum(x.nbytes for x in tables if x is not None) < 13 * ids.numel()
    for spans in (tables.by_rows, tables.by_keys):
        assert (spans[..., 3] - spans[..., 0]).max() == 32


def test_ranges_serve_any_number_of_keys_and_outlive_inference_mode():
    start, end = ints(0, 1, 2)[None], ints(2, 9, 2**31 - 1)[None]
    mask = Mask.from_ranges(start, end).to(DEVICE)
    assert mask.shape == (1, 1, 3, None) and "Mask(shape=" in repr(mask)
    for kv_len in (5, 12):
        problem = draw(2, 3, kv_len, dim=16)
        with torch.inference_mode():
            headway.attention(*problem[:3], mask=mask, backend="reference")
        assert_accurate(run("reference", *problem, mask=mask), *problem, mask=of_ranges(start, end, kv_len))


@every_backend
@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 5), (5, 0)])
def test_nothing_to_mask(backend, q_len, kv_len):
    rows, keys = (torch.zeros(1, n, dtype=torch.int64, device=DEVICE) for n in (q_len, kv_len))
    empty = bools(q_len, kv_len)
    for mask in (empty, Mask.from_dense(empty), Mask.from_segments(rows, keys), Mask.from_ranges(rows, rows + 3)):
        results = run(backend, *draw(1, q_len, kv_len, dim=16), mask=mask)
        assert not any(results[name].any() for name in ("out", "dq", "dk", "dv"))


def of_every_kind(kind):
    if kind == "runs":
        q_ids, kv_ids = documents(129, 131), documents(270, 130)
        return Mask.from_segments(q_ids, kv_ids), (q_ids[..., None] == kv_ids[:, None])[:, None]
    if kind == "other ranges":
        start = torch.arange(520, device=DEVICE).view(2, 260) // 3
        return Mask.from_ranges(start, start + 150), of_ranges(start, start + 150, 400)
    if kind == "padding":
        return Mask.from_dense(bools(2, 1, 1, 400)), bools(2, 1, 1, 400)
    return prepared(kind)


KINDS = ["dense", "ranges", "segments", "runs", "other ranges", "padding"]


@pytest.mark.parametrize("kinds", list(itertools.combinations_with_replacement(KINDS, 2)), ids=" & ".join)
def test_two_masks_combine(kinds):
    (a, a_truth), (b, b_truth) = map(of_every_kind, kinds)
    for both in (a & b, b & a):
        assert torch.equal(both.to_dense(400), a_truth & b_truth)
        assert both._tables.bools is None or kinds == ("padding", "padding")
        assert (both._tables.ranges is not None) == (set(kinds) <= {"ranges", "runs", "other ranges"})
        assert (both.shape[3] is None) == all("ranges" in kind for kind in kinds)


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("kinds", [("runs", "ranges"), ("segments", "ranges")], ids=" & ".join)
def test_attention_under_combined_masks(backend, kinds):
    (a, a_truth), (b, b_truth), problem = *map(of_every_kind, kinds), draw(1, 260, 400, heads=1, dim=16)
    assert_accurate(run(backend, *problem, mask=a & b), *problem, mask=a_truth & b_truth)


def test_masks_combine_in_a_graph_and_under_vmap():
    def both(ids):
        return (Mask.from_segments(ids, ids) & Mask.from_ranges(ids, ids + 4)).to_dense()

    ids = torch.stack([documents(3, 5), documents(6, 2)])
    truth = torch.stack([(x[..., None] == x[:, None])[:, None] & of_ranges(x, x + 4, 8) for x in ids])
    assert torch.equal(torch.vmap(both)(ids), truth)
    assert torch.equal(torch.compile(both, fullgraph=True, backend="aot_eager")(ids[0]), truth[0])


@pytest.mark.parametrize("kind", KINDS)
def test_a_mask_is_a_pytree_of_tensors(kind):
    mask, truth = of_every_kind(kind)
    leaves, spec = _pytree.tree_flatten(mask)
    assert _pytree.treespec_loads(_pytree.treespec_dumps(spec)) == spec
    copy = _pytree.tree_unflatten([x.clone() for x in leaves], spec)
    assert copy.shape == mask.shape and torch.equal(copy.to_dense(400), truth)


@pytest.mark.parametrize("strict", [False, True])
def test_a_mask_is_an_input_of_an_exported_program(strict):
    class Model(torch.nn.Module):
        def forward(self, q, k, v, mask):
            return headway.attention(q, k, v, mask=mask, backend="reference")

    problem, (mask, truth), file = draw(1, 260, 400, dim=16), of_every_kind("segments"), io.BytesIO()
    program = torch.export.export(Model(), (*problem[:3], of_every_kind("runs")[0]), strict=strict)
    program.example_inputs = None
    torch.export.save(program, file)
    assert_accurate({"out": torch.export.load(file).module()(*problem[:3], mask)}, *problem, mask=truth)


IDS = torch.zeros(2, 5, dtype=torch.int64)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Mask.from_dense(IDS.float()), TypeError, "bools must be a bool tensor.* as bias"),
        (lambda: Mask.from_dense(IDS.bool()[None, None, None]), ValueError, "bools must have at most 4 axes"),
        (lambda: Mask.from_ranges(IDS.float(), IDS), TypeError, "start must be an int tensor"),
        (lambda: Mask.from_ranges(IDS, IDS[0]), ValueError, "end must have 2 axes"),
        (lambda: Mask.from_ranges(IDS, IDS[:, 1:]), ValueError, "start and end must have one length"),
        (lambda: Mask.from_ranges(IDS, IDS).to_dense(), TypeError, "kv_len must be an int"),
        (lambda: Mask.from_segments(IDS, IDS.T), ValueError, "q_ids and kv_ids must have one batch size"),
        (lambda: Mask.from_segments(IDS, IDS.to("meta")), ValueError, "kv_ids must be on device cpu"),
        (lambda: Mask.from_ranges(IDS, IDS) & IDS.bool(), TypeError, "unsupported operand"),
        (lambda: Mask.from_ranges(IDS, IDS) & Mask.from_ranges(IDS.T, IDS.T), ValueError, "cannot be combined"),
        (lambda: Mask.from_segments(IDS, IDS) & Mask.from_segments(IDS, IDS[:, :1]), ValueError, "cannot be combined"),
        (lambda: Mask.from_ranges(IDS, IDS) & Mask.from_dense(IDS.bool()[0, 0]), ValueError, "count of keys"),
        (lambda: Mask.from_ranges(IDS, IDS) & Mask.from_ranges(IDS, IDS).to("meta"), ValueError, "on one device"),
        (lambda: torch.vmap(Mask.to_dense)(Mask.from_segments(IDS, IDS)), ValueError, "no axis to map over"),
        (lambda: Mask(torch.ones(6, 6, dtype=torch.bool)), TypeError, "from_ method"),
        (lambda: Mask.from_function(None, 1, 1, 5, 5), TypeError, "fn must be a function"),
        (lambda: Mask.from_function(lambda b, h, q, kv: q - kv, 1, 1, 5, 5), TypeError, "fn must return one bool"),
        (lambda: Mask.from_function(lambda b, h, q, kv: q > kv, 1, 1, -5, 5), ValueError, "q_len must be 0 or more"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        make()
