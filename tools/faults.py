"""Plant faults in the kernels, one at a time and in a copy of the checkout, and see that the tests catch each.

./run python tools/faults.py [NAME...]
"""

import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]


class Fault(NamedTuple):
    """`file` is under `src/headway`. `tests` is the part of the suite to try: that is quicker than all of it."""

    file: str
    right: str
    wrong: str
    tests: str = "dense/test_hard_inputs.py"


_SHORT_FORWARD, _HUGE = "dense/hopper/short/forward.py", "dense/test_huge_bias.py"
_SHORT_Q, _WEIGHTS = "dense/hopper/short/q_backward.py", "dense/test_weights.py"
_MIXED, _INVARIANT = "paged/test_mixed.py", "paged/test_invariance.py"
_PAIRS, _AMPERE, _SLABS = "dense/test_pairs.py", "dense/test_ampere.py", "dense/portable/slabs.py"
_CUSTOM, _WIDE = "custom/test_attention.py", "latent/test_wide.py"
_LATENT, _SPARSE, _PACKED = "decode/latent/kernels/", "latent/test_sparse.py", "latent/test_mixed.py"
FAULTS = {
    "diagonal": Fault("blocks/tiles.py", "rows + work.high + 1,", "rows + work.high,"),
    "window": Fault("blocks/tiles.py", "work.low - first_row + 1", "work.low - first_row", "dense/test_options.py"),
    "full-tile": Fault("blocks/tiles.py", "first + high + 1, 0,", "first + high + 2, 0,", "dense/test_options.py"),
    "full-tile-left": Fault("blocks/tiles.py", "last + low, 0", "last + low - 1, 0", "dense/test_options.py"),
    "stacked-band": Fault("blocks/tiles.py", "score_args.period - 1, -1", "0, -1", "dense/test_stacking.py"),
    "stacked-rows": Fault("blocks/tiles.py", "rows % score_args.period", "rows", "dense/test_stacking.py"),
    "rescale": Fault("dense/portable/forward.py", "times(acc, rescale[:, None])", "acc"),
    "moving-mean": Fault(
        "dense/portable/tangents.py", " + (mean - moved)[:, None] * acc[0]", "", "dense/test_forward_mode.py"
    ),
    "hopper-rescale": Fault("dense/hopper/forward/mainloop.py", "acc = times_rows(acc, rescale)", "pass"),
    "anchor-overflow": Fault("dense/hopper/forward/mainloop.py", "row_sum < TOO_LARGE", "row_sum >= 0", _WEIGHTS),
    "anchor-ties": Fault("blocks/anchors.py", "row_sum * per_pair", "tile * per_pair", _WEIGHTS),
    "anchor-level": Fault("dense/hopper/forward/mainloop.py", " | too_high)", ")", _WEIGHTS),
    "raised-anchor": Fault("blocks/anchors.py", "times_rows(acc, factor)", "acc", "dense/test_anchors.py"),
    "saved-split": Fault(
        "decode/paged/kernels/ampere.py", "left, left - saved)", "left, left)", "paged/test_ampere.py"
    ),
    "wide-rescale": Fault(_LATENT + "wide_values.py", "x * factors for", "x for", "latent/test_hopper.py"),
    "wide-place": Fault(_LATENT + "wide_values.py", "(words, 1)", "(words, 0)", "latent/test_fp8_queries.py"),
    "wide-divisor": Fault(_LATENT + "wide_scores.py", "== results.out.dtype.element_ty", "== gl.int32", _WIDE),
    "wide-level": Fault(_LATENT + "wide_softmax.py", "gl.where(outgrown, ", "gl.where(largest == largest, ", _WIDE),
    "merge-remainder": Fault(_LATENT + "merge.py", "size >= _COARSE", "size < 0", "latent/test_hopper.py"),
    "box-marks": Fault(_LATENT + "wide_loader.py", "0, MISSING)", "0, 0)", "latent/test_boxes.py"),
    "box-end": Fault(_LATENT + "wide_loader.py", "(row + count) * steps", "count * steps", "latent/test_boxes.py"),
    "packed-scale": Fault(_LATENT + "wide_packed.py", "for_scales, i, packed", "for_scales, 0, packed", _WIDE),
    "packed-early": Fault(_LATENT + "wide_packed.py", "wait_until_free(packed.ring, PIECES * n + i)", "pass", _WIDE),
    "packed-ropes": Fault(
        _LATENT + "wide_packed.py", "index(0))\n        wait_until_summed(stages, n)", "index(0))", _WIDE
    ),
    "narrow-release": Fault(_LATENT + "narrow_values.py", "release(scored.ring, n)", "pass", "latent/test_hopper.py"),
    "sticky-repeat": Fault("dense/hopper/forward/repeats.py", "newest, usual", "newest, mode", _WEIGHTS),
    "swallowed-nan": Fault("blocks/rows.py", " | (row_sum != row_sum)", "", _WEIGHTS),
    "fp8-tail": Fault("dense/hopper/forward/fp8.py", "row_max - deepest", "row_max", _WEIGHTS),
    "barrier": Fault("dense/hopper/forward/mainloop.py", "release(shared.v_ring, last)", "pass"),
    "last-dq": Fault("dense/hopper/backward/mainloop.py", "shared, m, end - 1, ME", "shared, m, start, ME"),
    "early-store": Fault(
        "dense/hopper/backward/wide.py",
        "wait_for(shared.handover.ring.empty, steps[1] - 1)",
        "pass",
        "dense/test_chunks.py",
    ),
    "32-bit-offset": Fault("blocks/views.py", "entry * view.entry", "(entry * view.entry).to(tl.int32)"),
    "hidden-nan": Fault("dense/portable/forward.py", "keys < work.kv.length if", "keys < work.kv.size if"),
    "lse-gradient": Fault("dense/common/preprocess.py", " - dlse, live", ", live", "dense/test_options.py"),
    "dropout": Fault("blocks/dropout.py", "score_args.boost, 0.0)", "1.0, 0.0)", "dense/test_dropout.py"),
    "split-remainder": Fault(
        "dense/common/splits.py", "(split_index < spare)", "(split_index < 0)", "dense/test_splits.py"
    ),
    "split-rounds": Fault("dense/common/splits.py", "left - (left >> 1)", "left >> 1", "dense/test_splits.py"),
    "split-heads": Fault(
        "dense/common/splits.py", "work.split_index % order.split.teams * count", "0", "dense/test_short.py"
    ),
    "bias-splits": Fault("dense/portable/dbias.py", "tl.minimum(split + 1, spare)", "0", "dense/test_scores.py"),
    "stacked-heads": Fault(
        "call/stacking.py", "problem.heads // problem.kv_heads * head)", "head)", "dense/test_stacking.py"
    ),
    "unseen-keys": Fault(_SHORT_Q, "tile < band.start", "tile < 0", "dense/test_short.py"),
    "unseen-parts": Fault(_SHORT_Q, "i < band.start", "i < 0", "dense/test_splits.py"),
    "stale-statistics": Fault(
        "dense/hopper/short/kv_backward.py",
        "shared.statistics, n + 1,",
        "shared.statistics, n,",
        "dense/test_short.py",
    ),
    "no-anchor": Fault("blocks/anchors.py", "row_sum > LEAST", "row_sum >= 0", "dense/test_short.py"),
    "early-strip": Fault(_SHORT_FORWARD, "overflowed |= sums", "overflowed = sums", "dense/test_short.py"),
    "repeat-phase": Fault(_SHORT_FORWARD, "strips if AGAIN else 0", "0", "dense/test_short.py"),
    "lean-stage": Fault("dense/hopper/forward/lean.py", "(n & 1) * P.strips", "0", "dense/test_lean.py"),
    "lean-release": Fault("dense/hopper/forward/lean.py", "step == span.end - 1", "step == 0", "dense/test_lean.py"),
    "lean-repeat": Fault(
        "dense/hopper/forward/lean.py", "work_tile.mode == EXACT", "work_tile.mode < 0", "dense/test_lean.py"
    ),
    "folded-pieces": Fault("dense/hopper/backward/statistics.py", "x - first - second", "0.0", "dense/test_short.py"),
    "trailing-dq": Fault("dense/hopper/short/narrow.py", "gl.maximum(m - 1, 0)", "m", "dense/test_short.py"),
    "huge-sum": Fault("dense/portable/large_bias.py", "tl.where(huge, row_sum, 1.0)", "divisor", _HUGE),
    "huge-merged": Fault("dense/portable/large_bias.py", "* 2.0**-23", "* 1.0", _HUGE),
    "huge-parts": Fault("dense/common/splits.py", "0.0, row_sum)", "0.0, 1.0)", _HUGE),
    "huge-sink": Fault("blocks/rows.py", "(level, tl.where(live, row_sum, 1.0),", "(lse, 1.0,", _HUGE),
    "paired-walk": Fault("dense/hopper/backward/order.py", "step + walk.count, step)", "step, step)", _PAIRS),
    "paired-partner": Fault("dense/hopper/backward/order.py", "2 * before_middle - 1", "before_middle", _PAIRS),
    "float32-delta": Fault("dense/hopper/float32/steps.py", "== 1, delta,", "== 1, -delta,", "dense/test_float32.py"),
    "third-piece": Fault("blocks/products.py", "rest.to(_PIECE)", "(rest * 0).to(_PIECE)", "dense/test_float32.py"),
    "slab-carry": Fault(_SLABS, "live & (slab.first > 0)", "live & (slab.first < 0)", "dense/test_slabs.py"),
    "slab-hidden": Fault(_SLABS, "tl.store(slab.ds + at, 0.0)", "pass", "dense/test_slabs.py"),
    "ampere-repeat": Fault("dense/ampere/forward.py", "gl.int32), 0) != 0", "gl.int32), 0) < 0", _AMPERE),
    "ampere-overhang": Fault("dense/ampere/backward.py", "if live_rows < P.rows", "if live_rows < 0", _AMPERE),
    "piece-bounds": Fault(
        "decode/paged/kernels/pieces.py", "(i + 1) * tiles", "(i + 2) * tiles", "paged/test_hopper.py"
    ),
    "custom-gain": Fault("blocks/score_mod.py", "tl.where(x == 0, 0.0, x * gain)", "x * gain", _CUSTOM),
    "custom-rows": Fault("blocks/custom.py", "at.rows < at.work.q.length", "at.rows >= 0", _CUSTOM),
    "custom-bias": Fault("blocks/custom.py", "F.bias or not FOLLOWS_S", "not FOLLOWS_S", _CUSTOM),
    "custom-index": Fault(
        "blocks/custom.py", "_unsigned(index + size,", "_unsigned(index * 0,", "custom/test_functions.py"
    ),
    "custom-edge": Fault("call/custom/bounds.py", "ranges[i][1] < problem", "ranges[i][1] <= problem", _CUSTOM),
    "custom-wrap": Fault("call/custom/bounds.py", "ranges[i][0] >= 0", "ranges[i][0] >= -9", _CUSTOM),
    "short-raise": Fault(
        "dense/hopper/forward/one_loop.py",
        "peaks, acc, p, row_sum = raise",
        "peaks, _, p, row_sum = raise",
        "dense/test_anchors.py",
    ),
    "paged-sign": Fault("decode/paged/kernels/hopper.py", "if scale < 0:", "if scale < -1e30:", "paged/test_hopper.py"),
    "paged-window": Fault("decode/paged/kernels/decode.py", ">= low[:, None]", "> low[:, None]", "paged"),
    "mixed-bounds": Fault("decode/paged/kernels/items.py", "_larger), reached)", "_larger), 0)", _MIXED),
    "mixed-count": Fault("decode/paged/kernels/items.py", "passed + total", "total", _MIXED),
    "mixed-deal": Fault(
        "decode/paged/kernels/pieces.py", "- lights, lights", "- lights, lights + 1", "paged/test_hopper.py"
    ),
    "mixed-even": Fault("decode/paged/kernels/items.py", "batch.group <= ROWS", "batch.group <= 2 * ROWS", _MIXED),
    "mixed-room": Fault("decode/paged/plan.py", "problem.sequences + 2)", "problem.sequences)", _MIXED),
    "draft-reach": Fault("decode/paged/kernels/schedule.py", "tl.maximum(end, last)", "end", "paged/test_drafts.py"),
    "invariant-tiles": Fault("decode/paged/kernels/schedule.py", "start & -CUT.keys", "start", _INVARIANT),
    "invariant-sums": Fault("decode/paged/kernels/decode.py", "sums[1], 0.0)", "sums[1], sums[1])", _INVARIANT),
    "append-slot": Fault("decode/paged/kernels/append.py", "(slot >= 0) &", "(slot > 0) &", "paged/test_append.py"),
    "merge-empty": Fault(
        "dense/common/merge_parts.py", "None], 0.0, part)", "None], part, part)", "dense/test_merge.py"
    ),
    "fp8-scale": Fault("decode/latent/kernels/portable.py", "q.dtype) * unit", "q.dtype)", "latent"),
    "mxfp4-nibbles": Fault(
        "decode/latent/kernels/portable_keys.py", "codes & 15, codes >> 4", "codes >> 4, codes & 15", "latent"
    ),
    "latent-merge": Fault("decode/latent/kernels/portable_merge.py", "row_sum * rescale +", "row_sum +", "latent"),
    "sparse-gap": Fault(_LATENT + "portable.py", "keys[None, :] >= 0", "keys[None, :] >= 2", _SPARSE),
    "sparse-beyond": Fault(_LATENT + "portable.py", 's, float("nan"))', "s, 0.0)", _SPARSE),
    "sparse-extra": Fault(_LATENT + "portable.py", "segment.first - edge, 0)", "segment.first, 0)", _SPARSE),
    "sparse-units": Fault(_LATENT + "portable.py", "acc * (cache_scale / unit)", "acc", _SPARSE),
    "split-sink": Fault(_LATENT + "tokens.py", "tl.where(slot < 0, share, 1.0)", "share", _SPARSE),
    "v4-tail": Fault(_LATENT + "portable_keys.py", "columns < 448", "columns <= 448", _SPARSE),
    "item-reach": Fault(_LATENT + "schedule.py", "count - first - batch.tokens, 0)", "count - first, 0)", _PACKED),
    "short-item": Fault(_LATENT + "tokens.py", "hidden - (queries.count - tokens.count)", "hidden", _PACKED),
    "block-scale": Fault(_LATENT + "append_blocks.py", "0x1FFFFF", "0x200000", "latent/test_token_formats.py"),
    "depth-norm": Fault("depth/kernels/backward_single.py", " - (slope * z * rstd / D) * v", "", "depth"),
    "depth-carry": Fault("depth/kernels/merge_backward.py", "dp += later.to(tl.float32)", "pass", "depth"),
}


def catcher(fault: Fault) -> str | None:
    """The first test that fails with the fault, and why."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "headway")
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        file = copy / "src/headway" / fault.file
        file.write_text(file.read_text().replace(fault.right, fault.wrong))
        command = [sys.executable, "-m", "pytest", "-xqq", "--tb=line", "-k", "not _fit", f"tests/{fault.tests}"]
        done = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    if done.returncode < 0:
        return f"the tests crashed ({signal.strsignal(-done.returncode)})"
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    return next((line for line in done.stdout.splitlines() if line.startswith("FAILED")), None)


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in FAULTS]:
        sys.exit(f"{unknown[0]!r} is not one of {', '.join(FAULTS)}")
    missed = 0
    for name in names or FAULTS:
        caught = catcher(FAULTS[name])
        missed += caught is None
        print(f"{name}: {caught or 'NOT CAUGHT'}", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
