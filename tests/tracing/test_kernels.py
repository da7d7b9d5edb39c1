"""The real kernels visit just the tiles that the trace lists, in its order."""

import pytest
import torch

import headway
from headway.call.arguments import Extras
from headway.dense.common import scores
from headway.runtime.card import INTERPRETER, interpreting
from headway.tracing import trace_decode, trace_depth
from tests.dense.harness import HOPPER
from tests.tracing.spy import Spy

needs_interpreter = pytest.mark.skipif(not interpreting(), reason="loads can be watched only in Triton's interpreter")

SPLIT = "portable_forward:64x64/2+portable_dkdv:32x32/2+portable_dq:64x64/3"
DOCUMENTS = (torch.arange(300)[None] >= 128).int()
BLOCKS = torch.tensor([[[1, 0, 1], [0, 1, 1]], [[0, 1, 0], [1, 1, 0]]]).bool()
BLOCKS = BLOCKS.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :200, :260]


def randn(*shape, device="cpu"):
    return torch.randn(shape, device=device).half()


def moved(programs, but=()):
    return sum(event.bytes for events in programs for event in events if event.name not in but)


@needs_interpreter
@pytest.mark.parametrize(
    ("shape", "kv_shape", "options"),
    [
        ((1, 2, 130, 16), (1, 1, 150, 16), {"causal": True, "layout": "bhsd"}),
        ((2, 200, 1, 16), (2, 200, 1, 16), {"window": (140, 3), "kv_lengths": torch.tensor([190, 0])}),
        ((1, 390, 1, 16), (1, 390, 1, 16), {"window": (140, 0), "q_lengths": torch.tensor([192])}),
        ((1, 300, 1, 16), (1, 300, 1, 16), {"mask": headway.Mask.from_segments(DOCUMENTS, DOCUMENTS)}),
        ((1, 200, 2, 16), (1, 260, 1, 16), {"mask": BLOCKS, "causal": True, "q_offset": 100}),
        ((1, 200, 1, 16), (1, 200, 1, 16), {"causal": True, "plan": SPLIT}),
    ],
    ids=["grouped", "window", "hidden rows", "documents", "blocks", "split"],
)
def test_dense(shape, kv_shape, options, monkeypatch):
    q, k, v = (randn(*size).requires_grad_() for size in (shape, kv_shape, kv_shape))
    spy = Spy(monkeypatch)
    for name in ("mask_keys", "mask_rows"):
        spy.note_calls(scores, name)
    headway.attention(q, k, v, backend="triton", **options).backward(randn(*shape))

    for pass_name, streamed, written in (("forward", "k", "out"), ("dq", "k", "dq"), ("dkdv", "q", "dk")):
        trace = headway.trace(q, k, v, pass_name=pass_name, card=INTERPRETER, **options)
        programs = spy.programs(f"portable_{pass_name}")
        assert trace.totals.full and trace.totals.masked and trace.totals.skipped
        for program, events in zip(trace.programs, programs, strict=True):
            expected = []
            for tile in program.tiles:
                expected += [tile.offsets[streamed]] + ["mask"] * tile.masked
            masking = ("mask_keys", "mask_rows", "mask_bits")
            seen = ["mask" if e.name in masking else e.first for e in events if e.name in (streamed, *masking)]
            assert [x for x, before in zip(seen, [None, *seen], strict=False) if not x == before == "mask"] == expected
            stores = [event.first for event in events if event.name == written]
            assert stores == ([] if "part" in program.details else [program.offsets[written]])
        assert trace.totals.bytes == moved(programs, but=Extras._fields)

    delta = headway.trace(q, k, v, pass_name="delta", card=INTERPRETER, **options)
    for program, events in zip(delta.programs, spy.programs("delta_rows"), strict=True):
        (stored,) = (event for event in events if event.name == "delta")
        (tile,) = program.tiles
        assert stored[1:] == (program.offsets["delta"], stored.last, 4 * (tile.q[1] - tile.q[0]), not tile.masked)
    assert delta.totals.bytes == moved(spy.programs("delta_rows"))


@pytest.mark.parametrize("backend", ["triton", pytest.param("hopper", marks=pytest.mark.gpu)])
def test_nan_reaches_just_the_listed_tiles(backend):
    """A masked score's weight is 0, and 0 times NaN is NaN. So a tile of NaN shows who visits it."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if backend == "hopper" and not HOPPER:
        pytest.skip("needs sm_90")
    length, window = (1000, (300, 10)) if device == "cuda" else (200, (70, 10))
    q, k, v, dout = (randn(1, length, 1, 64, device=device) for _ in range(4))
    options = {"window": window, "backend": backend}
    out, lse = headway.functional.forward(q, k, v, **options)
    for pass_name, clean in (("forward", v), ("dkdv", dout)):
        trace = headway.trace(q, k, v, pass_name=pass_name, card=INTERPRETER if interpreting() else None, **options)
        visits = [(t.q, t.k) if pass_name == "forward" else (t.k, t.q) for p in trace.programs for t in p.tiles]
        tiles = sorted({other for _, other in visits})
        expected = torch.zeros(len(tiles), length, dtype=torch.bool)
        for own, other in visits:
            expected[tiles.index(other), slice(*own)] = True
        for tile, visitors in zip(tiles, expected, strict=True):
            x = clean.clone()
            x[0, slice(*tile)] = torch.nan
            if pass_name == "forward":
                result = headway.attention(q, k, x, **options)
            else:
                result = headway.functional.backward(x, q, k, v, out, lse, **options)[2]
            assert torch.equal(result[0, :, 0].isnan().cpu(), visitors[:, None].expand(-1, 64))
        assert not expected.all()


@needs_interpreter
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_latent(batch_invariant, monkeypatch):
    lengths = torch.tensor([530, 0] if batch_invariant else [33, 0, 280, 90], dtype=torch.int32)
    pages = 9 * len(lengths)
    q, cache = randn(len(lengths), *((1, 1) if batch_invariant else (2, 10)), 32), randn(pages, 64, 32)
    table = torch.randperm(pages).int().view(len(lengths), -1)
    options = {"scale": 0.2, "v_dim": 16, "block_table": table, "backend": "triton", "batch_invariant": batch_invariant}
    spy = Spy(monkeypatch)
    headway.mla_decode(q, cache, lengths, **options)

    trace, rows = trace_decode(q, cache, lengths, card=INTERPRETER, **options), q.shape[1] * q.shape[2]
    for program, events in zip(trace.programs, spy.programs("decode_portable"), strict=True):
        latents = [(e.first, e.bytes // 32) for e in events if e.name == "cache" and e.first % 32 == 0]
        assert latents == [(t.offsets["cache"], t.k[1] - t.k[0]) for t in program.tiles if t.k[1] > t.k[0]]
        slots = [e.first // (16 * rows) for e in events if e.name == "parts"]
        slots = [slot for slot in slots if slot < trace._plan.slots]  # the rest of the scratch holds no outputs
        assert slots == list(program.details["parts"].values())
        for tile in program.tiles:
            least_seen = int(lengths[tile.place["batch"]]) - (q.shape[1] - 1 - tile.q[0] // q.shape[2])
            assert tile.masked == (tile.k[0] + trace.sheet(0).cell[1] > least_seen)
    assert trace.totals.masked == sum(tile.masked for program in trace.programs for tile in program.tiles)

    merge, merged = trace_decode(q, cache, lengths, card=INTERPRETER, pass_name="merge", **options), 0
    for program, events in zip(merge.programs, spy.programs("merge_portable"), strict=True):
        stores = [event.first for event in events if event.name == "out"]
        mine = range(program.details["worker"], rows, program.details["workers"]) if program.tiles else []
        assert stores == [program.offsets["out"] + 16 * row for row in mine]
        if stores:
            loaded, starts = next(e for e in events if e.name == "parts"), [t.offsets["parts"] for t in program.tiles]
            assert (loaded.first, loaded.bytes) == (min(starts) + 16 * mine[0], 32 * len(starts))
            assert [t.k[0] for t in program.tiles] == [0] + [t.k[1] for t in program.tiles[:-1]]
            assert program.tiles[-1].k[1] == lengths[program.batch]
            merged += 1
    assert merged


@needs_interpreter
@pytest.mark.parametrize(("count", "queries", "tokens", "dim"), [(3, 1, 11, 96), (3, 2, 2, 64), (9, 2, 2, 600)])
def test_depth(count, queries, tokens, dim, monkeypatch):
    sources, w = [randn(tokens, dim) for _ in range(count)], randn(queries, dim)
    spy = Spy(monkeypatch)
    headway.depth_attention(sources, w, backend="triton")
    for kernel, pass_name in zip(reversed(spy.grids), ("forward", "logits"), strict=False):
        trace = trace_depth(sources, w, pass_name=pass_name, card=INTERPRETER)
        assert trace.kernel == kernel
        for program, events in zip(trace.programs, spy.programs(kernel), strict=True):
            assert [(e.name, e.first, e.last, e.whole) for e in events if e.name.startswith("source")] == [
                (f"source{s}", t.offsets["source"], (t.q[1] - 1) * dim + t.place["columns"][1] - 1, not t.masked)
                for t in program.tiles
                for s in range(*t.k)
            ]
        assert trace.totals.bytes == moved(spy.programs(kernel))
        assert trace.totals.masked == sum(tile.masked for program in trace.programs for tile in program.tiles)
        drawn = sum((y[1] - y[0]) * (x[1] - x[0]) for y, x, *_ in trace.sheet(0).patches)
        assert drawn == count * tokens * dim
