"""`headway check`."""

import contextlib
import functools
import itertools
import re
from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from headway.cli.flags import AsCard, blaming, once, one_of, option
from headway.runtime.card import refusal

if TYPE_CHECKING:
    from headway.check.jobs import Job

# What a worker may hold on the GPU at the default `--longest`. Most of it is the definition in float64.
_GPU_LONGEST, _WORKER_BYTES = 2048, 3 << 30


def _names(text: str, known: Collection[str], flag: str) -> list[str]:
    return [one_of(name, known, flag) for name in dict.fromkeys(name.strip() for name in text.split(","))]


def _check_backends(operators: list[str], backends: list[str], device: torch.device, flag: str) -> None:
    from headway.check import jobs

    for backend in backends:
        if reason := refusal(backend, device):
            raise typer.BadParameter(f"{backend} cannot run here: {reason}.", param_hint=flag)
        if not any(jobs.serves(operator, backend) for operator in operators):
            raise typer.BadParameter(f"{backend} has no kernel for {' or '.join(operators)}.", param_hint=flag)


def _job_named(name: str, device: torch.device) -> "Job":
    from headway.check import jobs

    found = re.fullmatch(rf"({'|'.join(jobs.OPERATORS)})\.({'|'.join(jobs.BACKENDS)})\.(\d{{1,9}})\.(\d{{1,9}})", name)
    if not found:
        raise typer.BadParameter(f"{name!r} is not a problem's name, such as dense.triton.3.12.", param_hint="--only")
    _check_backends([found[1]], [found[2]], device, "--only")
    return jobs.Job(found[1], found[2], int(found[3]), range(int(found[4]), int(found[4]) + 1))


def _drawn_jobs(
    device: torch.device, operator: str | None, backend: str | None, variants: int | None, problems: int | None
) -> tuple[list["Job"], list[str]]:
    """The jobs, and remarks on what was asked for and has none."""
    from headway.check import jobs

    operators = list(jobs.OPERATORS) if operator is None else _names(operator, jobs.OPERATORS, "--operator")
    backends = [name for name in jobs.BACKENDS if not refusal(name, device)]
    on_gpu, kernels = device.type == "cuda", len(backends) > 1
    if backend is not None:
        backends = _names(backend, jobs.BACKENDS, "--backend")
        _check_backends(operators, backends, device, "--backend")
    elif on_gpu and kernels:
        backends.remove("reference")
    usual, each = (60, 20) if on_gpu else (16, 1) if "triton" in backends else (18, 3)
    variants = variants or min(usual, problems or usual)
    if problems is not None and problems < variants:
        raise typer.BadParameter(f"{variants} variants need at least as many problems.", param_hint="--problems")
    chosen = jobs.jobs_for(operators, backends, variants, problems or variants * each)
    pairs = [pair for pair in itertools.product(operators, backends) if jobs.serves(*pair)]
    drawn, served = {job[:2] for job in chosen}, {name for name, _ in pairs}
    remarks = []
    if missed := [" on ".join(pair) for pair in pairs if pair not in drawn]:
        remarks.append(f"Not checked: {', '.join(missed)}. It takes {len(pairs)} variants to reach them all.")
    if unserved := [name for name in operators if name not in served]:
        remarks.append(f"Not checked: {', '.join(unserved)}, for which {' or '.join(backends)} has no kernel.")
    return chosen, remarks


def check(
    variants: Annotated[
        int | None, option(help="How many sets of kernels to compile. On a GPU, 60 by default.", min=1, max=10**6)
    ] = None,
    problems: Annotated[
        int | None, option(help="How many problems in all. On a GPU, 20 for each variant by default.", min=1, max=10**9)
    ] = None,
    operator: Annotated[
        list[str] | None,
        option(
            help="Only these, with commas: dense, packed, paged, latent, sparse, depth, append, merge.", metavar="NAMES"
        ),
    ] = None,
    backend: Annotated[
        list[str] | None, option(help="Only these of hopper, triton and reference, with commas.", metavar="NAMES")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seed of all that is drawn.")] = 0,
    longest: Annotated[
        int | None, option(help="The scale of the lengths: 2048 on a GPU by default, and else 150.", min=16, max=8192)
    ] = None,
    only: Annotated[
        list[str] | None, option(help="Just this problem, as a failure names it. It may be repeated.", metavar="NAME")
    ] = None,
    workers: Annotated[
        int | None,
        option(help="Processes: by default one for each core. 0 is this one, with no timeout.", min=0, max=1024),
    ] = None,
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, metavar="SECONDS", help="For one problem, compiling included.")
    ] = 180,
    as_card: AsCard = None,
) -> None:
    """Test every operator on this machine, on random problems against float64."""
    from headway.check import jobs, report
    from headway.testing.environment import default_device, stand_in_for
    from headway.testing.pool import workers_for

    device = default_device()
    if as_card is not None:
        with blaming("--as-card", ValueError):
            stand_in_for(as_card.lower())
    drawing = {"--operator": operator, "--backend": backend, "--variants": variants, "--problems": problems}
    if only and (flag := next((flag for flag, value in drawing.items() if value is not None), None)):
        raise typer.BadParameter("--only names each problem whole.", param_hint=flag)
    chosen, remarks = [_job_named(name, device) for name in only or ()], list[str]()
    if not chosen:
        chosen, remarks = _drawn_jobs(
            device, once(operator, "--operator"), once(backend, "--backend"), variants, problems
        )
    setting = jobs.Setting(device, seed, longest or (_GPU_LONGEST if device.type == "cuda" else 150))
    if workers is None:
        workers = workers_for(device, int(_WORKER_BYTES * (setting.longest / _GPU_LONGEST) ** 2))
    workers = min(workers, len(chosen))

    report.show_versions(device)
    total = sum(len(job.problems) for job in chosen)
    print(f"Seed {seed}. Variants: {len(chosen)}. Problems: {total}. Workers: {workers}.", flush=True)
    results = jobs.run_jobs(functools.partial(jobs.check_job, setting=setting), chosen, workers, timeout)
    with contextlib.closing(results):
        passed = report.show_run(results, len(chosen), setting)
    for remark in remarks:
        print(remark)
    if not passed:
        raise typer.Exit(1)
