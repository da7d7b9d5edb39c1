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


_SHORT_FORWARD, _HUGE = "dense/kernels/hopper_short_forward.py", "dense/test_huge_bias.py"
_SHORT_Q = "dense/kernels/hopper_short_q_backward.py"
FAULTS = {
    "diagonal": Fault("dense/kernels/tiles.py", "rows + work.high + 1,", "rows + work.high,"),
    "window": Fault(
        "dense/kernels/tiles.py", "work.low - first_row + 1", "work.low - first_row", "dense/test_options.py"
    ),
    "full-tile": Fault(
        "dense/kernels/tiles.py", "first + high + 1, 0,", "first + high + 2, 0,", "dense/test_options.py"
    ),
    "full-tile-left": Fault("dense/kernels/tiles.py", "last + low, 0", "last + low - 1, 0", "dense/test_options.py"),
    "rescale": Fault("dense/kernels/portable_forward.py", "times(acc, shrink[:, None])", "acc"),
    "hopper-rescale": Fault("dense/kernels/hopper_attend.py", "acc *= by_row(shrink, acc)", "pass"),
    "anchor-overflow": Fault("dense/kernels/hopper_attend.py", "peak > TOO_LARGE", "peak < 0", "dense/test_splits.py"),
    "barrier": Fault("dense/kernels/hopper_attend.py", "release(shared.v_ring, last)", "pass"),
    "last-dq": Fault("dense/kernels/hopper_gradients.py", "shared, m, end - 1, ME", "shared, m, start, ME"),
    "early-store": Fault(
        "dense/kernels/hopper_gradients.py", "wait_for(shared.ring.empty, end - 1)", "pass", "dense/test_scores.py"
    ),
    "32-bit-offset": Fault("dense/kernels/views.py", "entry * view.entry", "(entry * view.entry).to(tl.int32)"),
    "hidden-nan": Fault("dense/kernels/portable_forward.py", "keys < work.kv.length if", "keys < work.kv.size if"),
    "lse-gradient": Fault("dense/kernels/delta.py", " - dlse, live", ", live", "dense/test_options.py"),
    "dropout": Fault("dense/kernels/terms.py", "terms.boost, 0.0)", "1.0, 0.0)", "dense/test_dropout.py"),
    "split-remainder": Fault("dense/kernels/parts.py", "(part < spare)", "(part < 0)", "dense/test_splits.py"),
    "split-rounds": Fault("dense/kernels/parts.py", "left - (left >> 1)", "left >> 1", "dense/test_splits.py"),
    "split-heads": Fault("dense/kernels/parts.py", "work.part % order.split.teams * count", "0", "dense/test_short.py"),
    "unseen-keys": Fault(_SHORT_Q, "tile < band.start", "tile < 0", "dense/test_short.py"),
    "unseen-parts": Fault(_SHORT_Q, "i < band.start", "i < 0", "dense/test_splits.py"),
    "stale-statistics": Fault(
        "dense/kernels/hopper_short_kv_backward.py",
        "shared.statistics, n + 1,",
        "shared.statistics, n,",
        "dense/test_short.py",
    ),
    "no-anchor": Fault("dense/kernels/one_loop.py", "total > _TOO_SMALL", "total >= 0", "dense/test_short.py"),
    "early-strip": Fault(_SHORT_FORWARD, "overflowed |= sums", "overflowed = sums", "dense/test_short.py"),
    "repeat-phase": Fault(_SHORT_FORWARD, "strips if AGAIN else 0", "0", "dense/test_short.py"),
    "lean-stage": Fault("dense/kernels/hopper_lean.py", "(n & 1) * P.strips", "0", "dense/test_lean.py"),
    "lean-release": Fault("dense/kernels/hopper_lean.py", "step == span.end - 1", "step == 0", "dense/test_lean.py"),
    "lean-repeat": Fault("dense/kernels/hopper_lean.py", "item.mode == EXACT", "item.mode < 0", "dense/test_lean.py"),
    "folded-pieces": Fault("dense/kernels/statistics.py", "x - first - second", "0.0", "dense/test_short.py"),
    "trailing-dq": Fault("dense/kernels/hopper_narrow_walk.py", "gl.maximum(m - 1, 0)", "m", "dense/test_short.py"),
    "huge-sum": Fault("dense/kernels/levels.py", "tl.where(huge, total, 1.0)", "divisor", _HUGE),
    "huge-merged": Fault("dense/kernels/levels.py", "* 2.0**-23", "* 1.0", _HUGE),
    "huge-parts": Fault("dense/kernels/parts.py", "0.0, total)", "0.0, 1.0)", _HUGE),
    "huge-sink": Fault("dense/kernels/rows.py", "if F.bias:  # which", "if False:  # which", _HUGE),
    "paged-window": Fault("dense/paged/kernels/decode.py", ">= low[:, None]", "> low[:, None]", "paged"),
    "fp8-scale": Fault("latent/kernels/portable.py", "(total) * cache_scale", "(total)", "latent"),
    "mxfp4-nibbles": Fault("latent/kernels/portable.py", "codes & 15, codes >> 4", "codes >> 4, codes & 15", "latent"),
    "latent-merge": Fault("latent/kernels/portable_merge.py", "total * shrink +", "total +", "latent"),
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
