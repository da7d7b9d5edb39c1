"""What `headway check` prints."""

import time
from collections.abc import Iterable, Sequence

import torch
from rich.console import Console

from headway.check.dice import words
from headway.check.jobs import BACKENDS, Job, Outcome, Setting
from headway.runtime.card import interpreting, refusal
from headway.runtime.stand_in import older_card
from headway.testing.environment import environment, stand_in_notice
from headway.testing.tables import new_table, show_whole

Ended = tuple[Job, list[Outcome]]


def show_versions(device: torch.device) -> None:
    env = environment(device)
    gpu = f"{env['gpu']} (sm_{env['sm'].replace('.', '')}, CUDA {env['cuda']})" if env["gpu"] else "the CPU"
    print(f"headway {env['headway']} on {gpu}, torch {env['torch']}, Triton {env['triton']}, Python {env['py']}")
    for backend in BACKENDS:
        where = "in Triton's interpreter" if backend == "triton" and interpreting() else "available"
        print(f"  {backend}: {refusal(backend, device) or where}")
    if device.type != "cuda":
        print("No GPU: checking small problems on the CPU. This says nothing about the kernels on a GPU.")


def command_for(job: Job, problem: int, setting: Setting) -> str:
    flags = f"--seed {setting.seed} --longest {setting.longest} --only {job.name(problem)}"
    flags += f" --as-card {name}" if (name := older_card()) else ""
    return f"{'TRITON_INTERPRET=1 ' * interpreting()}headway check {flags}"


def _show_job(job: Job, outcomes: list[Outcome], setting: Setting, place: str) -> None:
    """At once, so that a run that is killed has shown what it found."""
    failed = [outcome for outcome in outcomes if outcome.failure]
    state = f"{len(failed)} of {len(outcomes)} FAILED" if failed else f"{len(outcomes)} passed"
    print(f"{place} {job.name()}: {state} ({words(job.draw(setting)._asdict())})", flush=True)
    for outcome in failed:
        command = command_for(job, outcome.problem, setting)
        print(f"    {outcome.failure}\n      on {outcome.facts}\n      {command}", flush=True)


def _show_totals(ended: Sequence[Ended]) -> None:
    columns = ("operator", "back end", "variants", "passed", "failed", "not run", "error / allowed")
    table = new_table("", columns, words=["back end"])
    for pair in sorted({job[:2] for job, _ in ended}):
        own = [(job, outcomes) for job, outcomes in ended if job[:2] == pair]
        outcomes = [outcome for _, each in own for outcome in each]
        failed, asked = sum(x.failure is not None for x in outcomes), sum(len(job.problems) for job, _ in own)
        counts = (len(own), len(outcomes) - failed, failed, asked - len(outcomes))
        table.add_row(
            *pair, *map(str, counts), f"{max(x.share for x in outcomes):.2f}", style="red" if failed else None
        )
    show_whole(Console(markup=False, highlight=False), table)
    if notice := stand_in_notice():
        print(notice)


def show_run(results: Iterable[Ended], count: int, setting: Setting) -> bool:
    """Whether all of the `count` jobs passed."""
    start, ended = time.monotonic(), list[Ended]()
    try:
        for job, outcomes in results:
            ended.append((job, outcomes))
            _show_job(job, outcomes, setting, f"[{len(ended)}/{count}, {time.monotonic() - start:.0f} s]")
    finally:  # an interrupted run still shows what it finished
        if ended:
            _show_totals(ended)
    failures = [(job, outcome) for job, outcomes in ended for outcome in outcomes if outcome.failure]
    total = sum(len(outcomes) for _, outcomes in ended)
    print(
        f"FAILED: {len(failures)} of {total} problems. To repeat each:" if failures else f"Passed: {total} of {total}."
    )
    for job, outcome in failures:
        print(f"  {command_for(job, outcome.problem, setting)}")
    return not failures
