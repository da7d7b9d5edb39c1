"""`--plans`: every candidate tiling is timed beside the planner's choice."""

import functools
from collections.abc import Sequence

import torch

from headway.bench.dense.contenders import HEADWAY, Contender, plan_of
from headway.bench.dense.inputs import Inputs
from headway.bench.dense.models import Packed
from headway.bench.dense.row import Row
from headway.bench.dense.workloads import BOTH, FORWARD, Workload
from headway.bench.run import OURS, Run
from headway.dense.kernels import kernel_in
from headway.dense.tilings import OUT
from headway.testing.tables import factor, geometric_mean, new_table, over

_PREFIX = f"{OURS} "


def _pass_of(tiling: str) -> str:
    return FORWARD if kernel_in(tiling).gives == OUT else BOTH


@functools.cache
def _tilings(workload: Workload, device: torch.device) -> tuple[list[str], list[str]]:
    """Those that the planner takes, and the others. `explain` cannot tell them for packed sequences."""
    if isinstance(workload, Packed):
        return [], []
    try:
        plan = plan_of(Inputs(workload, device))
    except (ValueError, TypeError):  # the row itself will fail, and say why
        return [], []
    chosen = plan.name.split("+")
    return chosen, [name for name in plan.candidates if name not in chosen]


def candidates(workload: Workload, device: torch.device) -> list[Contender]:
    """Each pins one kernel, and leaves the others to the planner."""
    return [
        HEADWAY._replace(name=_PREFIX + x, set_up=functools.partial(HEADWAY.set_up, plan=x), only_pass=_pass_of(x))
        for x in _tilings(workload, device)[1]
    ]


def show_plans(rows: Sequence[Row], run: Run) -> None:
    table = new_table("Plans", ("row", "pass", "plan", "ms", "/ best"), words=["pass", "plan"])
    costs: dict[str, list[float | None]] = {}
    for row in rows:
        if isinstance(row.workload, Packed):
            table.add_row(row.workload.name, row.pass_name, "none listed for packed sequences", end_section=True)
            continue
        chosen = "+".join(x for x in _tilings(row.workload, run.device)[0] if _pass_of(x) == row.pass_name)
        times = {impl: row.ms(impl) for impl in row.results if impl == OURS or impl.startswith(_PREFIX)}
        best = min(filter(None, times.values()), default=None)
        for impl, ms in sorted(times.items(), key=lambda pair: pair[1] or torch.inf):
            cost = over(ms, best)
            cells = f"{chosen} *" if impl == OURS else impl.removeprefix(_PREFIX), f"{ms:.4f}" if ms else "failed"
            table.add_row(row.workload.name, row.pass_name, *cells, factor(cost))
            if impl == OURS:
                costs.setdefault(row.pass_name, []).append(cost)
        table.add_section()
    for pass_name, each in costs.items():
        table.add_row("geometric mean", pass_name, "*", "", factor(geometric_mean(each)), style="bold")
    run.show(table)
    run.say("*: the planner's choice. Any other plan is what `plan=` takes, and pins that kernel alone.")
